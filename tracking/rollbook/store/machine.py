"""What this machine says of its processes and its disks."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

from rollbook.errors import InputError

# Start times are counted in hundredths of a second, and pass through rounding.
_SAME_START_S = 0.005
# On these file systems, machines share file locks but not the write-ahead log's shared memory.
_WITH_SHARED_LOCKS = {
    *("nfs", "nfs4", "cifs", "smb3", "smbfs", "lustre", "gpfs", "ceph", "wekafs", "panfs"),
    *("9p", "virtiofs", "fuse.ceph-fuse", "fuse.glusterfs", "fuse.juicefs"),
}
_WITH_LOCAL_LOCKS = {
    *("afs", "beegfs", "fuse.sshfs", "fuse.rclone", "fuse.s3fs", "fuse.gcsfuse", "fuse.goofys"),
}
_LOCAL_LOCK_OPTIONS = {
    *("nolock", "nolocks", "locallocks", "local_lock=all", "local_lock=posix"),  # NFS
    *("nobrl", "localflock", "noflock"),  # SMB and Lustre
}


def this_machine() -> str:
    """An identifier of this process id namespace. It differs in a container and after a reboot."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return f"{socket.gethostname()} {psutil.boot_time():.0f}"


def start_time(pid: int) -> float:
    """When a process started, in seconds since boot, which setting the clock does not change."""
    while True:
        boot, created = psutil.boot_time(), psutil.Process(pid).create_time()
        if boot == psutil.boot_time():
            return created - boot


def is_running(pid: int, started: float) -> bool | None:
    """Whether the process is alive, and its id not reused. None if we may not inspect it."""
    try:
        is_same = abs(start_time(pid) - started) < _SAME_START_S
        return is_same and psutil.Process(pid).status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        try:
            os.kill(pid, 0)
        except PermissionError:
            return None
        except ProcessLookupError:
            pass
        return False


def is_on_network(path: Path) -> bool:
    """Whether the path is on a network file system. One without shared locks is refused."""
    above = [m for m in psutil.disk_partitions(all=True) if path.is_relative_to(m.mountpoint)]
    if not above:
        return False
    # If two mounts have one mount point, the later hides the earlier.
    mount = max(reversed(above), key=lambda mount: len(mount.mountpoint))
    options = sorted(_LOCAL_LOCK_OPTIONS.intersection(mount.opts.split(",")))
    if mount.fstype in _WITH_LOCAL_LOCKS or (mount.fstype in _WITH_SHARED_LOCKS and options):
        raise InputError(
            f"{path} is on a network file system whose locks other machines do not see "
            f"({', '.join([mount.fstype, *options])}), where SQLite can lose episodes: put --home "
            "on a local disk, or set ROLLBOOK_DATABASE_URL to sqlite:////LOCAL/rollbook.db or to "
            "a PostgreSQL database"
        )
    return mount.fstype in _WITH_SHARED_LOCKS
