"""Which episodes to show, when there are too many to show them all."""

import hashlib
from collections.abc import Iterable

import numpy as np

from rollbook.records.frame import Frame

RULE = "the best, the worst, errors, and a sample of tasks that is the same for every run"
_REASONS = ("error", "worst", "best", "task")
_SHARE_OF_EACH = 5


def task_order(task: str) -> bytes:
    """A sort key that shuffles tasks by their names alone, so that all runs agree on the order."""
    return hashlib.sha256(task.encode(errors="surrogatepass")).digest()


def choose_episodes(frame: Frame, size: int) -> dict[int, str]:
    """Up to `size` episode ids, the most informative first, each with why it was chosen."""
    share = size // _SHARE_OF_EACH
    known = np.flatnonzero(~np.isnan(frame.reward))
    by_reward = known[np.argsort(frame.reward[known], kind="stable")]
    by_task = _one_task_after_another(frame.tasks)
    picks: list[tuple[str, Iterable[int]]] = [
        ("task", by_task[: size - 3 * share]),
        ("best", by_reward[::-1][:share]),
        ("worst", by_reward[:share]),
        ("error", np.flatnonzero(frame.unscored)[:share]),
        ("task", by_task[:size]),
    ]
    chosen: dict[int, str] = {}
    for reason, positions in picks:
        for position in positions:
            if len(chosen) < size:
                chosen.setdefault(int(frame.ids[position]), reason)
    return dict(sorted(chosen.items(), key=lambda item: _REASONS.index(item[1])))


def _one_task_after_another(tasks: Iterable[str]) -> list[int]:
    """Positions of each task's first episode, then of each task's second, and so on."""
    seen: dict[str, tuple[int, bytes]] = {}
    keys = []
    for task in tasks:
        count, order = seen.get(task) or (0, task_order(task))
        seen[task] = (count + 1, order)
        keys.append((count, order))
    return sorted(range(len(keys)), key=keys.__getitem__)
