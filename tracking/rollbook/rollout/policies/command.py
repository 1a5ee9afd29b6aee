"""A shell command as a policy: the prompt on its stdin, the completion on its stdout."""

import json
import os
import re
import selectors
import signal
import subprocess
import threading
import time
from collections.abc import Sequence
from contextlib import suppress
from pathlib import Path
from typing import IO, Any, cast

import psutil

from rollbook.errors import InputError
from rollbook.files.text import decode
from rollbook.records.message import Message
from rollbook.redaction import hide, secrets_in, secrets_in_environment
from rollbook.rollout.concurrency import TimeLimitError
from rollbook.rollout.fingerprint import files_hash
from rollbook.rollout.policies.base import (
    DEFAULT_TIMEOUT_S,
    Policy,
    PolicyError,
    Reply,
    Request,
    Sampling,
    ToolSchema,
    as_text_messages,
    flat_prompt,
    split_calls,
)

_MIB = 2**20
MAX_STDOUT_MIB = 8
MAX_STDERR_MIB = 64
_STDERR_SHOWN = 1000
_POLL_S = 0.25
_WORD = re.compile(r"[./]*\w[\w./+@-]*")
_SUFFIXES = (".py", ".sh", ".js", ".gguf", ".safetensors", ".pt")

Process = subprocess.Popen[bytes]


class CommandPolicy(Policy):
    def __init__(
        self, command: str, sampling: Sampling, timeout: float | None, directory: Path | None = None
    ) -> None:
        if not command.strip():
            raise InputError("--completion-command is empty: give a command that prints a reply")
        self.name = command
        self._timeout, self._directory = timeout or DEFAULT_TIMEOUT_S, directory
        self._sampling = {"ROLLBOOK_SAMPLING": json.dumps(sampling)} | {
            f"ROLLBOOK_{name.upper()}": str(sampling[name])
            for name in ("temperature", "top_p", "max_tokens")
            if name in sampling
        }
        self.secrets = [*secrets_in(command), *secrets_in_environment()]
        self._lock = threading.Lock()
        self._running: set[Process] = set()
        self._closed = False

    def params(self) -> dict[str, Any]:
        return {"completion_command": self.name}

    def fingerprint(self) -> str | None:
        """Of the programs and weights that it names. Any other file may be a log."""
        paths = (Path(self._directory or "", word) for word in _WORD.findall(self.name))
        return files_hash(filter(_is_model, paths))

    def format_prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        return flat_prompt(as_text_messages(messages, tools) if tools else messages)

    def complete(self, request: Request) -> Reply:
        with self._start(request) as process:
            try:
                prompt = request.prompt.encode(errors="backslashreplace")
                stdout, stderr = _communicate(process, prompt, self._timeout)
                if process.returncode != 0:
                    raise PolicyError(self._describe_exit(process.returncode, stderr))
            except BaseException:
                _kill_tree(process)
                raise
            finally:
                with self._lock:
                    self._running.discard(process)
        try:
            text = decode(stdout)
        except UnicodeDecodeError as error:
            raise PolicyError(
                f"the completion command printed bytes that are not UTF-8, at byte {error.start}"
            ) from error
        completion, calls = split_calls(text) if request.tools else (text, [])
        return Reply(completion, tool_calls=calls)

    def close(self) -> None:
        with self._lock:
            self._closed = True
            for process in self._running:
                _kill_tree(process)

    def _start(self, request: Request) -> Process:
        shell = os.environ.get("SHELL") or "/bin/sh"
        variables = {
            "FUSION_LAB_SEED": str(request.seed),
            "ROLLBOOK_SEED": str(request.seed),
            "ROLLBOOK_SAMPLE": str(request.sample),
        }
        with self._lock:
            if self._closed:
                raise PolicyError("the run has stopped")
            try:
                process = subprocess.Popen(
                    [shell, "-lc", self.name],
                    stdin=subprocess.PIPE,
                    stdout=subprocess.PIPE,
                    stderr=subprocess.PIPE,
                    env=os.environ | self._sampling | variables,
                    cwd=self._directory,
                    start_new_session=True,
                )
            except (FileNotFoundError, PermissionError) as error:
                raise InputError(f"cannot start {shell} ({error.strerror}): set SHELL") from error
            self._running.add(process)
        return process

    def _describe_exit(self, code: int, stderr: bytes) -> str:
        ending = f"exited with status {code}" if code > 0 else f"was killed by signal {-code}"
        # Masked before truncating, which could otherwise leave part of a secret visible.
        text = hide(stderr.decode(errors="replace"), self.secrets, placeholders=True)
        text = text.strip()[-_STDERR_SHOWN:]
        return f"the completion command {ending}" + (f": {text}" if text else "")


def _is_model(path: Path) -> bool:
    with suppress(OSError):  # any word may be too long for a name
        return (path if path.suffix in _SUFFIXES else path / "config.json").is_file()
    return False


def _communicate(process: Process, prompt: bytes, timeout: float) -> tuple[bytes, bytes]:
    """Like `Popen.communicate`, but with a limit on the size of the output."""
    deadline = time.monotonic() + timeout
    stdin = cast(IO[bytes], process.stdin)
    unsent = memoryview(prompt)
    stdout, stderr = bytearray(), bytearray()
    os.set_blocking(stdin.fileno(), False)
    with selectors.DefaultSelector() as selector:
        selector.register(stdin, selectors.EVENT_WRITE)
        selector.register(cast(IO[bytes], process.stdout), selectors.EVENT_READ, stdout)
        selector.register(cast(IO[bytes], process.stderr), selectors.EVENT_READ, stderr)
        while selector.get_map() and time.monotonic() < deadline:
            has_exited = process.poll() is not None
            ready = selector.select(min(_POLL_S, timeout))
            if has_exited and not ready:
                break  # only a background process still holds the pipes
            for pipe, _ in ready:
                if pipe.fileobj is stdin:
                    unsent = _send(pipe.fd, unsent)
                    if not unsent:
                        selector.unregister(stdin)
                        stdin.close()
                elif chunk := os.read(pipe.fd, _MIB):
                    pipe.data.extend(chunk)
                else:
                    selector.unregister(pipe.fileobj)
            _check_size(stdout, "stdout", MAX_STDOUT_MIB)
            _check_size(stderr, "stderr", MAX_STDERR_MIB)
    try:
        process.wait(max(deadline - time.monotonic(), 0))
    except subprocess.TimeoutExpired:
        raise TimeLimitError("the completion command", timeout) from None
    return bytes(stdout), bytes(stderr)


def _send(descriptor: int, data: memoryview) -> memoryview:
    try:
        return data[os.write(descriptor, data) :]
    except BrokenPipeError:  # a command need not read its prompt
        return data[:0]


def _check_size(output: bytearray, stream: str, limit_mib: int) -> None:
    if len(output) > limit_mib * _MIB:
        raise PolicyError(f"the completion command printed more than {limit_mib} MiB on {stream}")


def _kill_tree(process: Process) -> None:
    """The process group, and descendants that left it, as those of `timeout` and `setsid` do."""
    descendants: list[psutil.Process] = []
    if process.returncode is None:
        with suppress(psutil.Error):
            descendants = psutil.Process(process.pid).children(recursive=True)
    with suppress(ProcessLookupError, PermissionError):
        os.killpg(process.pid, signal.SIGKILL)
    for descendant in descendants:
        with suppress(psutil.Error):
            descendant.kill()
