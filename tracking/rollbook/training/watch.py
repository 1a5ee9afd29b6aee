"""The watcher's process: it reads a training from the store, and answers only with warnings."""

import json
import logging
import os
import sys
import threading
from pathlib import Path
from typing import IO

from rollbook.settings import Home
from rollbook.training.watcher import FINISH

_NICENESS = 10
_IDLE_S = 0.2


class _Orders:
    """What the trainer has sent. It is read at once, so that the trainer never waits to write."""

    def __init__(self) -> None:
        self.has_news, self.is_over = threading.Event(), threading.Event()
        threading.Thread(target=self._listen, daemon=True).start()

    def _listen(self) -> None:
        while (order := sys.stdin.buffer.read(1)) != FINISH:
            if not order:  # the trainer was killed
                os._exit(0)
            self.has_news.set()
        self.is_over.set()
        self.has_news.set()


class _Relay(logging.Handler):
    def __init__(self, trainer: IO[str]) -> None:
        super().__init__()
        self._trainer = trainer

    def emit(self, record: logging.LogRecord) -> None:
        print(json.dumps(record.getMessage()), file=self._trainer, flush=True)


def main() -> None:
    logging.getLogger("rollbook").addHandler(_Relay(os.fdopen(os.dup(1), "w")))
    os.dup2(2, 1)
    order = json.loads(sys.stdin.buffer.readline())
    orders = _Orders()
    os.nice(_NICENESS)
    from rollbook.training.background import Upkeep

    home = Home(**order["home"] | {"path": Path(order["home"]["path"])})
    orders.has_news.wait()
    with Upkeep(home, order["run_id"], Path(order["folder"]), order["mlflow"]) as upkeep:
        while not orders.is_over.is_set():
            if orders.has_news.is_set():
                orders.has_news.clear()
                upkeep.note_news()
            if not upkeep.do_next_chore():
                orders.is_over.wait(_IDLE_S)
        upkeep.finish()
    os._exit(0)  # the trainer is waiting, and unloading takes time


if __name__ == "__main__":
    main()
