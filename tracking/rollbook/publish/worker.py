"""The publisher's process: one JSON request a line in, one answer a line out."""

import gc
import json
import os
import sys
import time
from contextlib import suppress
from typing import TYPE_CHECKING

from rollbook.errors import first_line
from rollbook.publish.messages import UNANSWERED, Destination
from rollbook.publish.watchdog import LIMIT_S, LIMIT_SETTING, Watchdog

if TYPE_CHECKING:
    from rollbook.publish.client import Experiment

_NO_TIME_OUT = "86400"
_CREATION_S = 180
"""How long to wait for another process that is creating MLflow's tables."""


def main() -> None:
    # MLflow prints links and hints, so answers get a descriptor of their own.
    answers = os.fdopen(os.dup(1), "w")
    os.dup2(2, 1)
    limit = LIMIT_S
    with suppress(KeyError, ValueError):
        limit = max(float(os.environ[LIMIT_SETTING]), 1)
    os.environ[LIMIT_SETTING] = _NO_TIME_OUT  # the watchdog knows a large upload from a hang
    # Importing MLflow makes a million objects and no garbage; collecting would only slow it.
    gc.disable()
    if not (uri := os.environ.get("MLFLOW_TRACKING_URI")):
        # MLflow loads these for its datasets if it can, which takes a second, and does without
        # them as mlflow-skinny. Another server's plug-ins might not, so only for our own.
        sys.modules.update(dict.fromkeys(["pandas", "scipy"]))  # type: ignore[arg-type]
    from rollbook.publish.client import is_server

    watchdog = Watchdog(limit, is_server(uri))
    experiment: Experiment | None = None
    destination: Destination
    for line in sys.stdin:
        call, arguments = json.loads(line)
        if call == "connect":
            [destination] = arguments
        try:
            if experiment is None:  # also after a failure, which may be hours ago
                experiment = _open_experiment(destination, watchdog)
                gc.freeze()
            with watchdog.watching():
                answer = {"result": call != "connect" and getattr(experiment, call)(*arguments)}
        except Exception as error:
            answer = {"error": first_line(error)}
        gc.enable()
        if call not in UNANSWERED:
            print(json.dumps(answer), file=answers, flush=True)
    os._exit(0)  # unloading MLflow takes time, and nothing is left to save


def _open_experiment(destination: Destination, watchdog: Watchdog) -> "Experiment":
    from rollbook.publish.client import Experiment
    from rollbook.publish.database import DatabaseBusyError

    deadline = time.monotonic() + _CREATION_S
    while True:
        try:
            with watchdog.watching():
                return Experiment(destination, watchdog)
        except DatabaseBusyError:
            if time.monotonic() > deadline:
                raise
            time.sleep(0.25)


if __name__ == "__main__":
    main()
