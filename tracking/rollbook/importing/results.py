"""The result of an import, and the checks of each run against its source."""

from dataclasses import dataclass
from pathlib import Path
from typing import Any, Self

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.metric_names import REWARD
from rollbook.analysis.summary import (
    MEAN_REWARD,
    SCORED_REWARD,
    SCORED_SUCCESS,
    SUCCESS_RATE,
    UNSCORED_COUNT,
    Summary,
)
from rollbook.errors import InputError
from rollbook.formats.source import RunHeader, Source, disagrees
from rollbook.formats.values import abridged
from rollbook.importing.finding import StagedRun
from rollbook.records.run import TRAINING, Run
from rollbook.store.database import Store
from rollbook.store.deletion import CHECKPOINT_PREFIX
from rollbook.store.reader import read_frame
from rollbook.store.runs import read_metrics
from rollbook.store.selection import Selection
from rollbook.text import MISSING, number, one_line, plural, table, without_blank_columns

_MAX_PASSED_OVER_SHOWN, _MAX_DIFFERENCES_SHOWN = 5, 4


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
    def of_stored(
        cls, store: Store, run: Run, summary: Summary, source: Source, form: str, is_new: bool
    ) -> Self:
        metrics = read_metrics(store, run.run_id) if run.kind == TRAINING else []
        logged = [m for m in metrics if m.step is not None]
        steps = {m.step for m in logged if not m.name.startswith(CHECKPOINT_PREFIX)}
        rewards = np.array([m.value for m in logged if m.name == REWARD], dtype=np.float64)
        return cls(
            run=run,
            summary=summary,
            path=source.path,
            format=form,
            is_new=is_new,
            logged_steps=len(steps),
            mean_logged_reward=estimates.mean(rewards[np.isfinite(rewards)]),
            skipped=source.skipped,
            warnings=source.warnings,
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
        header = ("run", "label", "format", "episodes", "steps", "mean reward", "stored", "from")
        cells = without_blank_columns(header, list(map(self._row, self.runs)), right=(3, 4, 5))
        lines = [table(*cells), ""] if self.runs else []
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
            names = abridged(list(map(str, files)), _MAX_PASSED_OVER_SHOWN)
            lines.append(
                one_line(f"Ignored {plural(len(files), 'file')} of unknown format: {names}")
            )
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
            "" if one.is_new else "already",
            str(one.path),
        ]


class ImportFailedError(InputError):
    """Some files could not be imported. `result` has the runs of the others."""

    def __init__(self, result: ImportResult) -> None:
        super().__init__("; ".join(result.failures))
        self.result = result


def check_run(run: Run, summary: Summary, header: RunHeader, source: Source) -> None:
    """Warn if the file's task ids or its own summary do not fit its episodes."""
    if several := summary.several_prompts:
        # Computing the summary has already logged a warning if the ids are mixed up.
        note = source.warnings.append if several.is_mixed_up else source.warn
        note(f"{source.path}: {several.describe()}")
    # Many tools leave out the episodes that have no score.
    scored = {MEAN_REWARD: SCORED_REWARD, SUCCESS_RATE: SCORED_SUCCESS}
    scored = scored if summary.count(UNSCORED_COUNT) else {}
    differences = [
        f"{name} is {reported:.6g} in the file and {summary.metrics[name]:.6g} from the episodes"
        for name, reported in header.reported_metrics.items()
        if disagrees(reported, summary.metrics.get(name))
        and (name not in scored or disagrees(reported, summary.metrics[scored[name]]))
    ]
    if differences:
        source.warn(
            f"{source.path}: the file's summary disagrees with the episodes of {run.name}, and "
            f"Rollbook uses the episodes: {abridged(differences, _MAX_DIFFERENCES_SHOWN, '; ')}"
        )


def check_known_run(store: Store, run: Run, record: Run, staged: StagedRun, source: Source) -> None:
    """Warn if a run that was already stored is not what its source gives now."""
    columns = read_frame(store, Selection.of_run(run.run_id))
    if staged.header.origin_id:
        if len(columns.ids) != staged.episode_count:
            source.warn(
                f"{source.path} has {plural(staged.episode_count, 'episode')} of run {run.run_id}, "
                f"which is stored with {len(columns.ids):,}: give a --label to import it as "
                "another run"
            )
        return
    differences = {
        "kind": run.kind != record.kind,
        "status": run.status != record.status,
        "episodes": len(columns.ids) != staged.episode_count,
        "errors": columns.errored.sum() != staged.error_count,
        "rewards": disagrees(staged.reward_sum, float(np.nansum(columns.reward))),
    }
    if names := [name for name, differs in differences.items() if differs]:
        source.warn(
            f"{source.path} is stored as run {run.run_id}, which an earlier version of Rollbook "
            f"read differently ({', '.join(names)}). To replace it, run 'rollbook delete "
            f"{run.run_id}' and import it again; to keep both, give another --label"
        )
