"""The trainer's end of the process that keeps a training's evidence and MLflow run current.

There plots, the audit and MLflow take none of the trainer's time, and cannot fail it.
"""

import json
import logging
import subprocess
import sys
import threading
from contextlib import suppress
from dataclasses import asdict
from pathlib import Path
from typing import IO, Self, cast

from rollbook.settings import Home

NUDGE, FINISH = b".", b"!"

log = logging.getLogger("rollbook")


class Watcher:
    def __init__(self, home: Home, run_id: str, folder: Path, mlflow: bool) -> None:
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "rollbook.training.watch"],
            bufsize=0,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=subprocess.DEVNULL,
            process_group=0,  # Ctrl-C is the trainer's to answer
        )
        # Not as arguments, which anyone can list: the home's addresses may hold passwords.
        order = {"home": asdict(home), "run_id": run_id, "folder": folder, "mlflow": mlflow}
        self._send(json.dumps(order, default=str).encode() + b"\n")
        self._relay = threading.Thread(target=self._relay_warnings, daemon=True)
        self._relay.start()

    def nudge(self) -> None:
        """Say that the store has something new."""
        self._send(NUDGE)

    def __enter__(self) -> Self:
        return self

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        with suppress(BrokenPipeError), self._process as process:
            try:
                if kind is not KeyboardInterrupt:
                    self._send(FINISH)
                    if process.wait():
                        log.warning(
                            "the evidence and MLflow were not kept current. The run is stored: "
                            "'rollbook evidence' and 'rollbook sync' make up for it"
                        )
            finally:
                process.kill()
                self._relay.join()

    def _send(self, message: bytes) -> None:
        with suppress(BrokenPipeError):  # its exit code reports it
            cast(IO[bytes], self._process.stdin).write(message)

    def _relay_warnings(self) -> None:
        for line in cast(IO[bytes], self._process.stdout):
            log.warning("%s", json.loads(line))
