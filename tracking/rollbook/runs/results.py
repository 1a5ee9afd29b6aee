"""`RunResult`, which the API returns for a run, and resolving the names that users give for
runs."""

import logging
from collections.abc import Iterable, Iterator, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Any

from rollbook.analysis.slices import SliceSummary
from rollbook.analysis.summary import Summary, summarize
from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.records.run import BEST, CHECKPOINTS, TRAINING, Run
from rollbook.reports.terminal import run_heading, summary_text
from rollbook.results.slices import summarize_slices
from rollbook.results.training import Progress, read_best_checkpoint, read_progress
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes, read_frame, read_page
from rollbook.store.runs import list_runs, resolve_run
from rollbook.store.selection import Page, Selection

if TYPE_CHECKING:
    from pandas import DataFrame

    from rollbook.runs.reporting import Comparison

log = logging.getLogger("rollbook")


def summarize_run(store: Store, run: Run) -> Summary:
    """Summarise a run, and log a warning if its task ids are mixed up."""
    summary = summarize(read_frame(store, Selection.for_metrics(run.run_id)), run.env_traits)
    if summary.several_prompts and summary.several_prompts.is_mixed_up:
        log.warning("%s: %s", run.name, summary.several_prompts.describe())
    return summary


def resolve_runs(store: Store, references: Sequence[str]) -> tuple[list[Run], list[str]]:
    """Resolve labels or ids to runs, with a warning for each that is ambiguous."""
    found = [_resolve(store, reference) for reference in references]
    warnings = dict.fromkeys(warning for _, own in found for warning in own)
    return [run for run, _ in found], list(warnings)


def named_run(store: Store, reference: str) -> Run:
    """Resolve one label or id to a run, and log any warning."""
    [run], warnings = resolve_runs(store, [reference])
    for warning in warnings:
        log.warning("%s", warning)
    return run


def _resolve(store: Store, reference: str) -> tuple[Run, list[str]]:
    if not means_best(store, reference):
        return resolve_run(store, reference)
    named, warnings = resolve_run(store, reference.removesuffix(BEST))
    parent, _ = resolve_run(store, named.parent_run_id or named.run_id)
    best = read_best_checkpoint(store, parent)
    if best.tied or best.weights_gone or best.held_out is False:
        warnings.append(f"{parent.label}: {best}")
    else:
        log.info("%s: %s", parent.label, best)
    return resolve_run(store, best.run_id)[0], warnings


def expand_best(store: Store, reference: str) -> list[str]:
    """Expand `LABEL@best` to the best checkpoint of each run that has that label."""
    if not means_best(store, reference):
        return [reference]
    name = reference.removesuffix(BEST)
    parents = [run for run in list_runs(store) if run.label == name and not run.parent_run_id]
    found = [
        (one, named_run(store, one.run_id + BEST)) for one in parents or [named_run(store, name)]
    ]
    # A series has a run at that step for each seed, and the step's name stands for them all.
    return [best.name if parent.kind == CHECKPOINTS else best.run_id for parent, best in found]


def means_best(store: Store, reference: str) -> bool:
    """Whether a reference ends in `@best`, and is not itself the label of a run."""
    return reference.endswith(BEST) and all(run.label != reference for run in list_runs(store))


@dataclass(frozen=True, repr=False)
class RunResult:
    """A stored run with its summary."""

    run: Run
    summary: Summary
    home: Home
    file: Path | None = None
    """The command's JSON file."""
    comparison: "Comparison | None" = None
    """The comparison with the baseline, if the run was evaluated `against` one."""

    @property
    def run_id(self) -> str:
        return self.run.run_id

    @property
    def metrics(self) -> dict[str, float | None]:
        """The summary's metrics, by their names in MLflow and in the `metrics` view."""
        return self.summary.metrics

    def episodes(self) -> Iterator[Episode]:
        """Read the episodes back from the store, in the order of their seeds."""
        return (episode for _, episode in self.numbered_episodes())

    def numbered_episodes(self) -> Iterator[tuple[int, Episode]]:
        """Like `episodes`, but as (`episode_id`, episode) pairs."""
        with Store(self.home) as store:
            for episode_id, episode in read_episodes(store, Selection.of_run(self.run_id)):
                yield episode_id, episode.mark_derived()

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return self.run.as_dict() | {
            "summary": self.metrics,
            "intervals": self.summary.intervals,
            "unknown": self.summary.unknown,
            **({"file": str(self.file)} if self.file else {}),
            **(self.comparison.as_dict() if self.comparison else {}),
        }

    def slices(self, by: str) -> list[SliceSummary]:
        """The summary of each value of a dataset column, scenario, difficulty or annotation."""
        with Store(self.home) as store:
            columns = read_frame(store, Selection.for_metrics(self.run_id))
            return summarize_slices(store, self.run, columns, by)

    def to_pandas(self) -> "DataFrame":
        """A row for each episode: its results, terms, text, annotations and dataset columns."""
        from rollbook.formats.table import data_frame

        with Store(self.home) as store:
            return data_frame(store, Selection.of_run(self.run_id), [self.run])

    def _repr_html_(self) -> str:
        from rollbook.reports.pages.saved import comparison_html, run_html

        with Store(self.home) as store:
            verdict = comparison_html(store, self.comparison) if self.comparison else ""
            return verdict + run_html(store, self.run, self.summary)

    def __repr__(self) -> str:
        has_episodes = self.summary.count("episode_count") > 0
        return run_heading(self.run) + (
            f"\n{summary_text(self.run, self.summary)}" if has_episodes else ""
        )


def list_progress(runs: Iterable[Run], home: StrPath | None) -> dict[str, Progress]:
    """The progress of each training among these runs, by its id."""
    if not (trainings := [run for run in runs if run.kind == TRAINING]):
        return {}
    with Store(Home.locate(home)) as store:
        return {run.run_id: read_progress(store, run) for run in trainings}


def page_of_episodes(result: RunResult, page: Page) -> list[tuple[int, Episode]]:
    with Store(result.home) as store:
        ids = [
            one.episode_id for one in read_page(store, Selection.for_metrics(result.run_id), page)
        ]
        found = dict(read_episodes(store, Selection.of_ids(ids)))
    return [(at, found[at]) for at in ids if at in found]


def locate_runs(given: Sequence[str | RunResult], home: StrPath | None) -> tuple[Home, list[str]]:
    """The home and the references of runs given as names or results. A result knows its own
    home."""
    for item in given:
        if not isinstance(item, str | RunResult):
            raise InputError(
                f"a {type(item).__name__} is not a run: give labels, ids or results, one by one"
            )
    homes = [item.home for item in given if isinstance(item, RunResult)]
    references = [item if isinstance(item, str) else item.run_id for item in given]
    return homes[0] if homes and home is None else Home.locate(home), references
