"""An object that lives in a child process, and whose methods are called from the parent.

`multiprocessing.Process` cannot do this job: it runs an unguarded script again, and refuses to
start inside a daemonic process such as a DataLoader's worker. So the child is a new interpreter,
and the two exchange pickles over a socket pair.
"""

import faulthandler
import logging
import os
import pickle
import pkgutil
import signal
import subprocess
import sys
import tempfile
import threading
import time
import traceback
from collections.abc import Mapping, Sequence
from contextlib import suppress
from functools import cache
from multiprocessing.connection import Connection, Pipe
from queue import Empty, SimpleQueue
from typing import Any, Literal, NamedTuple, Self
from weakref import WeakSet

# With -P the working directory, where a user's file could hide a library, is not on the path.
_COMMAND = ("-P", "-c", f"from {__name__} import _serve; _serve()")
_GRACE_S = 10
"""How long a child that handles SIGTERM may outlive its parent."""

outliving_parent = threading.Lock()
"""A child holds it during work that must be finished even if its parent ends meanwhile."""

_Kind = Literal["log", "started", "returned", "raised", "exited"]
"""What a child reports. The parent adds `exited` when the connection ends."""


class _Request(NamedTuple):
    method: str
    pickled_args: bytes
    wants_reply: bool
    timeout: float | None = None


class Subprocess:
    """Runs code that is slow to import, has global state, or may crash or hang.

    `target` is a `module` or `module:name` string, or an object, which is sent with cloudpickle.
    A class is instantiated with `args` in the child. Anything else is used as it is, so a
    function is run by calling its `__call__` method. `env` replaces the environment variables.
    The child imports installed packages only: pass `import_path=sys.path` to add your own modules.

    Calls run one at a time on the child's main thread, and any thread may make them. After a crash
    or a time-out, or in a fork, the next call starts a new child. A child does not receive Ctrl-C,
    and ends when its parent does. Its output is discarded, but what it logs to the `rollbook`
    logger is logged in the parent.
    """

    def __init__(
        self,
        target: object,
        *args: Any,
        env: Mapping[str, str] | None = None,
        import_path: Sequence[str] = (),
    ) -> None:
        if isinstance(target, str):
            self._title, pickled = target, pickle.dumps((target, args))
        else:
            import cloudpickle  # type: ignore[import-untyped]

            self._title, pickled = type(target).__name__, cloudpickle.dumps((target, args))
        self._setup, self._env = (list(import_path), pickled), env
        self._is_closed = False
        self._reset()
        _instances.add(self)
        self._running_child()

    def call(self, method: str, *args: Any, timeout: float | None = None) -> Any:
        """Return what the method returns, or raise what it raises. Both must be picklable.

        Raises `ChildProcessError` if the child dies. If the method runs for more than `timeout`
        seconds, not counting the child's start-up, kills it and raises `TimeoutError`.
        """
        request = _Request(method, pickle.dumps(args), True, timeout)
        with self._lock:
            child = self._running_child()
            try:
                child.send(request)
                kind, value = child.replies.get()
                if kind == "started":
                    kind, value = child.replies.get(timeout=timeout)
            except Empty:
                self._stop()
                raise TimeoutError(f"no result within {timeout:g} s") from None
            except BaseException:  # Ctrl-C: a late reply must not be taken for the next call's
                self._stop()
                raise
            if kind == "exited":
                raise ChildProcessError(self._stop())
        if kind == "raised":
            raise pickle.loads(value)
        return pickle.loads(value)

    def send(self, method: str, *args: Any) -> None:
        """Queue a call and do not wait for it. Its result or exception is dropped."""
        request = _Request(method, pickle.dumps(args), False)
        with self._lock:
            child = self._running_child()
            try:
                child.send(request)
            except BaseException:  # Ctrl-C may have cut the message short
                self._stop()
                raise

    def close(self) -> None:
        """Kill the child and the processes that it started. A call in progress fails."""
        self._is_closed = True
        if child := self._child:
            child.kill()
        with self._lock:
            self._stop()

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *_: object) -> None:
        self.close()

    def _reset(self) -> None:
        self._lock = threading.Lock()
        self._child: _Child | None = None

    def _running_child(self) -> "_Child":
        if not (self._is_closed or (self._child and self._child.reader.is_alive())):
            self._stop()
            self._child = _Child(self._title, self._env)
            self._child.send(self._setup)
        if (
            self._is_closed or not self._child
        ):  # checked last, since `close` does not wait to set it
            raise ChildProcessError("the subprocess is closed")
        return self._child

    def _stop(self) -> str:
        child, self._child = self._child, None
        return child.stop() if child else ""


class _Child:
    """The parent's handle on one process."""

    def __init__(self, title: str, env: Mapping[str, str] | None) -> None:
        self._connection, theirs = Pipe()
        _connections.update((self._connection, theirs))
        self._output = tempfile.TemporaryFile()  # noqa: SIM115
        with theirs:
            self._process = subprocess.Popen(
                # Anyone can list a command line, so it has only a title, for `ps`.
                [sys.executable, *_COMMAND, str(theirs.fileno()), title],
                stdin=subprocess.DEVNULL,
                stdout=self._output,
                stderr=self._output,
                pass_fds=[theirs.fileno()],
                env=env,
                process_group=0,  # out of reach of the terminal's Ctrl-C
            )
        self.replies: SimpleQueue[tuple[_Kind, Any]] = SimpleQueue()
        self.reader = threading.Thread(target=self._read, daemon=True)
        self.reader.start()

    def send(self, message: object) -> None:
        with suppress(ConnectionError):  # the reader reports that the child is gone
            self._connection.send(message)

    def kill(self) -> None:
        if self._process.returncode is None:  # after that, its id may be another process's
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(self._process.pid, signal.SIGKILL)

    def stop(self) -> str:
        """Kill it, and describe how it ended, with its last line of output."""
        self.kill()
        code = self._process.wait()
        self.reader.join()
        with self._connection, self._output as output:
            output.seek(max(output.seek(0, os.SEEK_END) - 2000, 0))
            last_line = output.read().decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"exit status {code}" if code >= 0 else f"killed by signal {-code}"
        return f"{ending}: {last_line}" if last_line else ending

    def _read(self) -> None:
        try:
            with suppress(EOFError, OSError):
                while True:
                    kind, value = self._connection.recv()
                    if kind == "log":
                        name, level, message = value
                        logging.getLogger(name).log(level, "%s", message)
                    else:
                        self.replies.put((kind, value))
        finally:
            self.replies.put(("exited", None))


class _Parent(logging.Handler):
    """The child's end of the connection, which is also where its log records go."""

    def __init__(self, connection: Connection) -> None:
        super().__init__()
        self._connection, self._sending = connection, threading.Lock()
        self.requests: SimpleQueue[_Request | None] = SimpleQueue()
        threading.Thread(target=self._read, daemon=True).start()

    def send(self, kind: _Kind, value: object = None) -> None:
        with suppress(OSError), self._sending:  # `_read` notices that the parent is gone
            self._connection.send((kind, value))

    def emit(self, record: logging.LogRecord) -> None:
        self.send("log", (record.name, record.levelno, record.getMessage()))

    def _read(self) -> None:
        """Read even during a call, so that the parent never waits to write."""
        with suppress(EOFError, OSError):
            while True:
                self.requests.put(self._connection.recv())
        with outliving_parent:
            os.killpg(0, signal.SIGTERM)
        self.requests.put(None)
        time.sleep(_GRACE_S)
        os.killpg(0, signal.SIGKILL)


def _serve() -> None:
    """The child's main function."""
    connection = Connection(int(sys.argv[1]))
    os.set_inheritable(connection.fileno(), False)
    _connections.add(connection)
    for number in (signal.SIGTTIN, signal.SIGTTOU):  # a password prompt must fail, not suspend us
        signal.signal(number, signal.SIG_IGN)
    import_path, pickled = connection.recv()
    sys.path[:] = dict.fromkeys([*import_path, *sys.path])
    parent = _Parent(connection)
    logging.getLogger("rollbook").addHandler(parent)

    @cache
    def load_target() -> Any:
        target, args = pickle.loads(pickled)
        if isinstance(target, str):
            target = pkgutil.resolve_name(target)
        return target(*args) if isinstance(target, type) else target

    with suppress(Exception):  # each call tries again, and reports the failure
        load_target()
    while request := parent.requests.get():
        reply: tuple[_Kind, bytes]
        try:
            method, args = (
                getattr(load_target(), request.method),
                pickle.loads(request.pickled_args),
            )
            if request.timeout is not None:
                parent.send("started")
                # A call that holds the GIL keeps `_read` from noticing that the parent has died.
                faulthandler.dump_traceback_later(request.timeout + _GRACE_S, exit=True)
            reply = "returned", pickle.dumps(method(*args))
        except BaseException as error:
            reply = "raised", _pickle_error(error)
        faulthandler.cancel_dump_traceback_later()
        if request.wants_reply:
            parent.send(*reply)


def _pickle_error(error: BaseException) -> bytes:
    """`sys.exit` must not end the parent, and some exceptions cannot be unpickled."""
    trace = "".join(traceback.format_exception(error))
    try:
        copy = pickle.loads(pickle.dumps(error))
    except Exception:
        copy = None
    if not isinstance(copy, Exception):
        copy = RuntimeError(f"{type(error).__name__}: {error}")
    copy.add_note(f"In the subprocess:\n{trace}")
    return pickle.dumps(copy)


_instances: WeakSet[Subprocess] = WeakSet()
_connections: WeakSet[Connection] = WeakSet()


def _after_fork() -> None:
    """A fork must not use its parent's children, nor hide a death by keeping a socket open."""
    for connection in _connections:
        connection.close()
    for instance in _instances:
        instance._reset()


os.register_at_fork(after_in_child=_after_fork)
