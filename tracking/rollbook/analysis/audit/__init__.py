"""The reward audit: whether higher rewards go to better outcomes."""

from collections.abc import Iterator, Mapping, Sequence
from weakref import WeakKeyDictionary

import numpy as np

from rollbook.analysis import task_ids
from rollbook.analysis.audit.checks import run_checks
from rollbook.analysis.audit.outcome import ChosenOutcome
from rollbook.analysis.audit.pool import Pool, Source, pool_episodes
from rollbook.analysis.audit.results import Audit, Change, Finding, Passed, Reweighting, Skipped
from rollbook.analysis.audit.reweight import reweight
from rollbook.errors import InputError
from rollbook.records.frame import Frame, numbered
from rollbook.records.run import Run
from rollbook.store import reader
from rollbook.store.database import Store
from rollbook.store.runs import list_checkpoints
from rollbook.store.selection import Selection
from rollbook.text import plural

__all__ = ["Audit", "Change", "Finding", "Passed", "Reweighting", "Skipped", "audit_runs"]

_latest: WeakKeyDictionary[Store, tuple[object, Audit]] = WeakKeyDictionary()
"""Each open store's last audit and its input: the end of a training asks for it three times."""


def audit_runs(
    store: Store,
    runs: Sequence[Run],
    weights: Mapping[str, float] | None = None,
    at_hand: Mapping[str, Frame] | None = None,
    outcome: ChosenOutcome | None = None,
) -> Audit:
    """Audit runs together, pooled by task. A parent run includes its checkpoints.

    `at_hand` holds the columns of any runs that have just been read, by their ids.
    """
    members = {r.run_id: r for run in runs for r in (run, *list_checkpoints(store, run))}
    _check_one_environment(runs)
    if weights or at_hand or outcome:
        return _audit(store, members, weights, at_hand or {}, outcome)
    # An episode is never edited and an id never reused, so equal ids mean equal episodes.
    state = list(members.values()), reader.read_ids(store, Selection(list(members)))
    latest = _latest.get(store)
    if latest is None or latest[0] != state:
        latest = _latest[store] = state, _audit(store, members, None, {})
    return latest[1]


def _audit(
    store: Store,
    members: Mapping[str, Run],
    weights: Mapping[str, float] | None,
    at_hand: Mapping[str, Frame],
    outcome: ChosenOutcome | None = None,
) -> Audit:
    sources = [
        Source(run, at_hand.get(run_id) or reader.read_frame(store, Selection.for_metrics(run_id)))
        for run_id, run in members.items()
    ]
    pool = pool_episodes(outcome.put_in_place(sources) if outcome else sources)
    results = list(run_checks(pool))
    findings = tuple(result for result in results if isinstance(result, Finding))
    return Audit(
        runs=tuple(members.values()),
        episode_count=len(pool.ids),
        left_out_count=sum(len(source.columns.ids) for source in sources) - len(pool.ids),
        task_count=len(np.unique(pool.tasks)),
        outcome=pool.outcome and (outcome.name if outcome else pool.outcome.name),
        within=pool.within,
        findings=findings,
        passed=tuple(result for result in results if isinstance(result, Passed)),
        skipped=tuple(result for result in results if isinstance(result, Skipped)),
        warnings=(
            *([outcome.explain(pool.outcome.name)] if outcome and pool.outcome else []),
            *_warnings(list(members.values()), pool),
            *_task_warnings(sources, pool),
        ),
        reweighting=reweight(pool, weights, findings) if weights else None,
    )


def _check_one_environment(runs: Sequence[Run]) -> None:
    if not runs:
        raise InputError("no run to audit: give a RUN, such as a label or 'latest'")
    names = sorted({run.env for run in runs if run.env})
    if len(names) > 1:
        raise InputError(
            f"these runs are of different environments ({', '.join(map(repr, names))}), "
            "whose rewards cannot be pooled: audit each environment's runs separately"
        )


def _warnings(runs: Sequence[Run], pool: Pool) -> Iterator[str]:
    for what, values in (
        ("environments", {run.env for run in runs if run.env}),
        ("versions of the environment", {run.env_version for run in runs if run.env_version}),
    ):
        if len(values) > 1:
            listed = ", ".join(map(repr, sorted(values)))
            yield f"The runs are of different {what} ({listed}), whose rewards may differ."
    if pool.within is None and len(pool.ids) > 1:
        yield (
            "Most tasks have one episode, so episodes are compared across tasks and findings are "
            "weaker: evaluate with --samples 4 or more."
        )
    if name := _same_as_success(pool):
        yield (
            f"Success follows {name} in every episode. If one verifier gives both, these checks "
            "cannot see it being fooled: read what the model wrote with 'rollbook scan' and "
            "'rollbook annotate', and test the reward with 'rollbook probe'."
        )


def _same_as_success(pool: Pool) -> str | None:
    """The term, or else the total, that has one value for a success and a lower for a failure."""
    named = {f"the term {name!r}": sums for name, sums in pool.terms.items()}
    for name, values in (named | {"the reward": pool.reward}).items():
        won, lost = (np.unique(values[pool.success == flag]) for flag in (1, 0))
        if len(won) == len(lost) == 1 and won[0] > lost[0]:
            return name
    return None


def _task_warnings(sources: Sequence[Source], pool: Pool) -> Iterator[str]:
    """Episodes that are compared within a task must be attempts at the same problem."""
    for run, columns in sources:
        found = task_ids.several_prompts(columns, numbered(columns.tasks)[1])
        if found and found.is_mixed_up:
            yield f"{run.name}: {found.describe()}"
    if pool.within != "task" or len(sources) < 2:
        return
    parts = (task_ids.task_prompts(source.columns) for source in sources)
    every = task_ids.TaskPrompts(*map(np.concatenate, zip(*parts, strict=True)))
    tasks = numbered(every.names)[1]
    earliest = every.take(np.unique(tasks, return_index=True)[1][tasks])
    differs = task_ids.hashes_differ(earliest.user, every.user)
    differs &= ~task_ids.seeds_differ(earliest.seeds, every.seeds)
    if differs.any():
        count = plural(len(np.unique(tasks[differs])), "task id")
        yield (
            f"The runs are pooled by task id, but have different user prompts for {count} (for "
            f"example, episodes {earliest.episodes[differs][0]} and {every.episodes[differs][0]}). "
            "Unless only the prompt template changed, audit each run on its own."
        )
