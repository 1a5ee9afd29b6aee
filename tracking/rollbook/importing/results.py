"""The result of an import."""

from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.summary import Summary
from rollbook.errors import InputError
from rollbook.formats.source import Source
from rollbook.records.run import TRAINING, Metric, Run
from rollbook.runs.results import summarize_run
from rollbook.store.database import Store
from rollbook.store.runs import read_metrics
from rollbook.text import MISSING, number, one_line, plural, table

_MAX_PASSED_OVER_SHOWN = 5


def logged_rewards(metrics: Sequence[Metric]) -> tuple[int, float | None]:
    """How many steps have metrics, and the mean of their `reward`."""
    rewards = np.array([m.value for m in metrics if m.name == "reward"], dtype=np.float64)
    steps = {metric.step for metric in metrics if metric.step is not None}
    return len(steps), estimates.mean(rewards[np.isfinite(rewards)])


@dataclass(frozen=True)
class ImportedRun:
    run: Run
    summary: Summary
    path: Path
    format: str
    is_new: bool
    """False if it was already in the store."""
    logged_steps: int
    """How many training steps have logged metrics."""
    mean_logged_reward: float | None
    """The mean of the logged `reward` over those steps."""
    skipped: int
    """How many invalid records of its source were skipped."""
    warnings: list[str]

    @classmethod
    def of_stored(cls, store: Store, run: Run, source: Source, form: str, is_new: bool) -> Self:
        logged = logged_rewards(read_metrics(store, run.run_id) if run.kind == TRAINING else [])
        summary = summarize_run(store, run)
        return cls(
            run, summary, source.path, form, is_new, *logged, source.skipped, source.warnings
        )

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @property
    def metrics(self) -> dict[str, float | None]:
        return self.summary.metrics

    def as_dict(self) -> dict[str, Any]:
        own = ("format", "is_new", "logged_steps", "mean_logged_reward", "skipped", "warnings")
        facts = {name: getattr(self, name) for name in own}
        return self.run.as_dict() | {"summary": self.metrics, "path": str(self.path)} | facts


@dataclass(frozen=True, repr=False)
class ImportResult:
    runs: list[ImportedRun]
    """Each parent comes before its checkpoints."""
    failures: list[str]
    """An error message for each file that could not be imported."""
    passed_over: list[Path]
    """Data files in a folder that were ignored because their format is not supported."""
    dry_run: bool

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {
            "runs": [one.as_dict() for one in self.runs],
            "failures": self.failures,
            "passed_over": [str(path) for path in self.passed_over],
            "dry_run": self.dry_run,
        }

    def __repr__(self) -> str:
        header = ("run", "label", "format", "episodes", "steps", "mean reward", "", "from")
        lines = [table(header, map(self._row, self.runs), right=(3, 4, 5)), ""] if self.runs else []
        new = [one for one in self.runs if one.is_new]
        episodes = sum(one.summary.count("episode_count") for one in new)
        known = len(self.runs) - len(new)
        lines.append(
            f"{'Would import' if self.dry_run else 'Imported'} {plural(len(new), 'run')}"
            + (f" with {plural(episodes, 'episode')}" if episodes else "")
            + (f"; {known:,} {'was' if known == 1 else 'were'} already stored." if known else ".")
        )
        if skipped := sum({one.path: one.skipped for one in self.runs}.values()):
            lines.append(f"Skipped {plural(skipped, 'invalid record')}.")
        if files := self.passed_over:
            names = ", ".join(str(path) for path in files[:_MAX_PASSED_OVER_SHOWN])
            more = ", ..." if len(files) > _MAX_PASSED_OVER_SHOWN else ""
            count = plural(len(files), "file")
            lines.append(one_line(f"Ignored {count} of unknown format: {names}{more}"))
        return "\n".join(lines)

    @staticmethod
    def _row(one: ImportedRun) -> list[str]:
        logged = one.mean_logged_reward
        return [
            one.run_id,
            one_line(one.run.name, 60),
            one.format,
            str(one.summary.count("episode_count") or MISSING),
            str(one.logged_steps or MISSING),
            number(one.metrics["mean_total_reward"] if logged is None else logged),
            "new" if one.is_new else "existing",
            str(one.path),
        ]


class ImportFailedError(InputError):
    """Some files could not be imported. `result` has the runs of the others."""

    def __init__(self, result: ImportResult) -> None:
        super().__init__("; ".join(result.failures))
        self.result = result
