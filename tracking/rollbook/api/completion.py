"""What a shell offers for a RUN. It loads only the store, since someone is waiting on a key."""

import re

from rollbook.records.run import LATEST
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.runs import list_runs

# A shell pastes an offer unquoted, and a label can come from anyone's file.
_ONE_PLAIN_WORD = re.compile(r"\w[\w.+@/-]*")


def run_names(beginning: str, home: StrPath | None) -> list[str]:
    """The labels that begin so, newest first, and after an @ the checkpoints too."""
    with Store(Home.locate(home)) as store:
        runs = list_runs(store)
    names = [run.name if "@" in beginning else run.label for run in runs] + [LATEST]
    return [
        name
        for name in dict.fromkeys(names)
        if name.startswith(beginning) and _ONE_PLAIN_WORD.fullmatch(name)
    ]
