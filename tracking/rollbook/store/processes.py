"""Naming a process so that another one can tell whether it still lives."""

import os
import socket
from contextlib import suppress
from pathlib import Path

import psutil

# Start times are counted in hundredths of a second, and pass through rounding.
_SAME_START_S = 0.005


def this_machine() -> str:
    """The same text wherever process ids mean the same: a container or a reboot changes it."""
    with suppress(OSError):
        boot = Path("/proc/sys/kernel/random/boot_id").read_text().strip()
        return f"{socket.gethostname()} {boot} {Path('/proc/self/ns/pid').readlink()}"
    return f"{socket.gethostname()} {psutil.boot_time():.0f}"


def start_time(pid: int) -> float:
    """Seconds since boot, which setting the clock does not change."""
    while True:
        boot, created = psutil.boot_time(), psutil.Process(pid).create_time()
        if boot == psutil.boot_time():
            return created - boot


def is_running(pid: int, started: float) -> bool | None:
    """Whether that very process lives, and not a later one with its id. None if it is hidden."""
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
