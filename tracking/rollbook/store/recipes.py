"""Finding the evaluations that share a label: repeats with other seeds, or other benchmarks."""

from collections import defaultdict
from collections.abc import Sequence
from typing import NamedTuple

from sqlalchemy import func, select

from rollbook.errors import InputError
from rollbook.records.run import CHECKPOINTS, TRAINING, Run, RunFilter
from rollbook.store.database import Store
from rollbook.store.reader import has_only_errors
from rollbook.store.runs import list_runs, resolve_run
from rollbook.store.selection import Selection
from rollbook.store.tables import episodes

_TASK_SETTINGS = ("scenario", "difficulty", "env_args", "task_args")
_NOT_EVALUATIONS = ("demonstrations", "probe")
_RUNS_NAMED = 5


class Evaluations(NamedTuple):
    runs: list[Run]
    """Newest first."""
    warnings: list[str]
    """What was left out, and why."""


def find_evaluations(store: Store, references: Sequence[str], wanted: RunFilter) -> Evaluations:
    """The finished evaluations that these references name (or all of them) and the filter matches.

    A label means all its runs, and a training or a checkpoint series its last checkpoint.
    """
    everything = list_runs(store)
    children = defaultdict(list)
    for run in everything:
        children[run.parent_run_id].append(run)
    named = [run for name in references for run in _named(store, everything, name)]
    allowed = {run.run_id for run in wanted.apply(everything)}
    found: dict[str, Run] = {}
    left_out = defaultdict(list)
    for run in named or (run for run in children[None] if run.kind not in _NOT_EVALUATIONS):
        own = [one for one in children[run.run_id] or [run] if one.run_id in allowed]
        if run.kind in (TRAINING, CHECKPOINTS):
            if own and not (own := _last_checkpoints(run, own)):
                left_out["no checkpoint was evaluated"].append(run)
        elif own and run.status != "finished":
            left_out["it did not finish"].append(own.pop())
        for one in own:
            if has_only_errors(store, Selection.of_run(one.run_id)):
                left_out["every episode errored"].append(one)
            else:
                found[one.run_id] = one
    warnings = [f"Left out, as {why}: {_listed(runs)}." for why, runs in left_out.items()]
    if not found:
        which = f" of {', '.join(references)}" if references else ""
        reason = f" {warnings[0]}" if warnings else ""
        raise InputError(f"no finished evaluation{which} matches: see 'rollbook runs'.{reason}")
    return Evaluations(sorted(found.values(), key=lambda r: r.created_at, reverse=True), warnings)


def by_benchmark(runs: Sequence[Run]) -> dict[str, list[Run]]:
    """The runs of each dataset, or of each environment with its settings, under a name for it."""
    groups = defaultdict(list)
    for run in runs:
        settings = tuple(f"{k}={run.params[k]}" for k in _TASK_SETTINGS if run.params.get(k))
        groups[str(run.params.get("dataset_hash") or run.env), settings].append(run)
    names = [own[0].env or "unnamed" for own in groups.values()]
    named = {}
    for name, ((identity, settings), own) in zip(names, groups.items(), strict=True):
        details = [identity[:6], *settings] if "dataset_hash" in own[0].params else settings
        is_ambiguous = names.count(name) > 1 and details
        named[f"{name} ({', '.join(details)})" if is_ambiguous else name] = own
    return dict(sorted(named.items()))


def full_runs(store: Store, runs: Sequence[Run], *, across_runs: bool) -> list[Run]:
    """Keep those of a label's runs that have the most tasks, which drops smoke tests. A run in
    which most episodes errored is dropped too, except with `across_runs`, where that would inflate
    the mean."""
    if len(runs) < 2:
        return list(runs)
    errors = func.count().filter(episodes.c.status == "error")
    query = select(episodes.c.run_id, func.count(episodes.c.task.distinct()), errors, func.count())
    query = query.where(Selection([run.run_id for run in runs]).condition())
    with store.reading() as connection:
        rows = connection.execute(query.group_by(episodes.c.run_id))
        ranks = {
            run_id: (across_runs or 2 * failed <= total, tasks)
            for run_id, tasks, failed, total in rows
        }
    best = max(ranks.values(), default=None)
    return [run for run in runs if ranks.get(run.run_id) == best]


def only_one(name: str, runs: Sequence[Run], used: Run) -> str:
    which = "the newest" if used is runs[0] else "the newest full one"
    return (
        f"{name!r} has {len(runs):,} runs on {used.env or 'these tasks'}, and only {which} is "
        f"used: {used.run_id}. --across-runs uses them all."
    )


def _named(store: Store, everything: Sequence[Run], reference: str) -> list[Run]:
    tops = [run for run in everything if run.label == reference and not run.parent_run_id]
    steps = [run for run in everything if run.name == reference and run.parent_run_id]
    return tops or steps or [resolve_run(store, reference)[0]]


def _last_checkpoints(parent: Run, own: Sequence[Run]) -> list[Run]:
    """The finished evaluations of the last step. A series has one for each seed. A training's all
    evaluate the same weights, so only the first is kept."""
    done = [run for run in own if run.status == "finished" and run.checkpoint_step is not None]
    last = max((run.checkpoint_step or 0 for run in done), default=None)
    found = [run for run in done if run.checkpoint_step == last]
    return found[:1] if parent.kind == TRAINING else found


def _listed(runs: Sequence[Run]) -> str:
    more = len(runs) - _RUNS_NAMED
    listed = ", ".join(f"{run.name} ({run.run_id})" for run in runs[:_RUNS_NAMED])
    return f"{listed}, and {more:,} more" if more > 0 else listed
