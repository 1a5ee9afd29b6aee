"""VMEC++ in a process of its own, where a crash in its C++ core costs one solve and no more."""

import json
import os
import subprocess
import sys
import tempfile
from contextlib import suppress
from typing import IO, cast

from fusion_lab.models import Design, Evaluation
from rollbook import RollbookError

# One process a core, so no library may start threads of its own.
_ONE_THREAD = {"OMP_NUM_THREADS": "1", "OPENBLAS_NUM_THREADS": "1", "JAX_PLATFORMS": "cpu"}


class SolverCrashError(RollbookError):
    """The solver died, which says nothing about the design."""


class SolverProcess:
    """It ends by itself when its input closes, so it cannot outlive us."""

    def __init__(self) -> None:
        self._log = tempfile.TemporaryFile()  # noqa: SIM115
        self._process = subprocess.Popen(
            [sys.executable, "-P", "-m", "fusion_lab.solver.vmec"],
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            stderr=self._log,
            env=os.environ | _ONE_THREAD,
            bufsize=0,
            start_new_session=True,  # or Ctrl-C would look like a crash
        )

    def solve(self, design: Design) -> Evaluation:
        with suppress(BrokenPipeError):
            cast(IO[bytes], self._process.stdin).write(json.dumps(design).encode() + b"\n")
        answer = cast(IO[bytes], self._process.stdout).readline()
        if answer.endswith(b"\n"):
            return Evaluation(**json.loads(answer))
        code = self._process.wait()
        self._log.seek(0)
        last_words = self._log.read().decode(errors="replace").strip().rpartition("\n")[2]
        ending = f"exit status {code}" if code >= 0 else f"signal {-code}"
        raise SolverCrashError(
            f"the solver crashed on {tuple(design)} with {ending}. {last_words}".strip()
        )

    def close(self) -> None:
        with self._process:
            self._process.kill()
        self._log.close()
