"""Runs as one flat table, a row an episode, for spreadsheets and data frames."""

import math
from collections.abc import Iterator, Sequence
from typing import IO, Any

from rollbook.files.query_output import write_rows, write_typed_parquet
from rollbook.records.episode import Episode
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.families import outcome_names, term_names
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection

_IDENTITY = {
    "episode_id": int,
    "run_id": str,
    "label": str,
    "checkpoint_step": int,
    "task": str,
    "seed": int,
    "sample": int,
    "scenario": str,
    "difficulty": str,
    "train_step": int,
    "group_id": str,
    "split": str,
    "status": str,
    "error": str,
    "step_count": int,
}
_FIGURES = {
    **dict.fromkeys(("total_reward", "env_reward", "terminal_reward"), float),
    "success": int,
    "score": float,
}
_TEXTS = {"prompt": str, "completion": str}


def write_csv(store: Store, runs: Sequence[Run], output: IO[bytes]) -> int:
    table = _Table(store, runs)
    write_rows(list(table.columns), table.rows(), "csv", output)
    return table.count


def write_parquet(store: Store, runs: Sequence[Run], output: IO[bytes]) -> int:
    table = _Table(store, runs)
    write_typed_parquet(table.columns, table.rows(), output)
    return table.count


class _Table:
    def __init__(self, store: Store, runs: Sequence[Run]) -> None:
        self._store, self._runs = store, runs
        self._outcomes = {f"outcome/{name}": name for name in outcome_names(store, runs)}
        self._terms = {f"term/{name}": name for name in term_names(store, runs)}
        self._figures = _FIGURES | dict.fromkeys([*self._outcomes, *self._terms], float)
        self.columns: dict[str, type] = {**_IDENTITY, **self._figures, **_TEXTS}
        self.count = 0

    def rows(self) -> Iterator[list[Any]]:
        for run in self._runs:
            of_run = run.model_dump(include={"run_id", "label", "checkpoint_step"})
            for episode_id, episode in read_episodes(self._store, Selection.of_run(run.run_id)):
                cells = self._cells(episode) | of_run | {"episode_id": episode_id}
                self.count += 1
                yield [cells[column] for column in self.columns]

    def _cells(self, episode: Episode) -> dict[str, Any]:
        # A reward that came with no terms at all says nothing about any of them.
        has_terms = episode.terms or any(step.terms for step in episode.steps)
        is_explained = has_terms or episode.total_reward == 0
        cells: dict[str, Any] = dict(episode) | {
            "group_id": episode.group,
            "step_count": len(episode.steps),
            "prompt": episode.turns[0].prompt if episode.turns else None,
            "completion": episode.turns[-1].completion if episode.turns else None,
        }
        for column, name in self._outcomes.items():
            cells[column] = episode.outcomes.get(name)
        for column, name in self._terms.items():
            cells[column] = episode.paid_by(name) if is_explained else None
        # Empty where the views are null, so that a column's mean is the summary's.
        for column, kind in self._figures.items():
            value = cells[column]
            counts = episode.status != "error" and value is not None and math.isfinite(value)
            cells[column] = kind(value) if counts else None
        return cells
