"""The explorer on a port of its own, for the rows that time its pages."""

import statistics
import subprocess
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from urllib.parse import urljoin
from urllib.request import urlopen

from benchmarks.common import ROLLBOOK, neutral_environment
from benchmarks.speed.cost import of_call
from benchmarks.speed.table import require
from rollbook.settings import Home


@contextmanager
def serving(home: Home) -> Iterator[Callable[[str], str]]:
    """Gives a function from an address to its page, which must link to an episode."""
    command = [ROLLBOOK, "ui", "--port", "0", "--home", home.path]
    with subprocess.Popen(
        command, env=neutral_environment(), stdout=subprocess.PIPE, text=True
    ) as server:
        try:
            root = urljoin(server.stdout.readline(), "/rollbook/")

            def get(path: str) -> str:
                with urlopen(root + path) as answer:
                    page = answer.read().decode()
                require("/rollbook/episodes/" in page, f"{path} shows no episode")
                return page

            get("episodes")  # start-up is left aside
            yield get
        finally:
            server.terminate()


def percentile_95(calls: Iterable[Callable[[], object]]) -> float:
    """In milliseconds."""
    return statistics.quantiles([of_call(call).seconds for call in calls], n=20)[-1] * 1000
