"""Runs with their metrics, tags and labels."""

import hashlib
import logging
import re
from collections import defaultdict
from collections.abc import Collection, Mapping, Sequence
from typing import Any

from sqlalchemy import ColumnElement, Connection, Select, delete, exists, func, or_, select, update

from rollbook.errors import InputError
from rollbook.records.run import (
    CHECKPOINTS,
    FORMER_LABELS,
    FORMER_TAGS,
    LATEST,
    NOTE,
    TRAINING,
    Metric,
    Run,
    now,
)
from rollbook.store import leases
from rollbook.store.database import RunDeletedError, Store
from rollbook.store.encoding import number_columns, read_number
from rollbook.store.engines import lock_out_others
from rollbook.store.tables import annotations, episodes, metrics, run_tags, runs

_OTHER_RUNS_NAMED = 5

log = logging.getLogger("rollbook")
_IDS_AT_ONCE = 500


def insert_run(connection: Connection, run: Run) -> Run:
    """Store a new run. A checkpoint without a parent joins its label's series. A run inherits its
    parent's tags, except for the note."""
    if run.checkpoint_step is not None and run.parent_run_id is None:
        run = run.model_copy(update={"parent_run_id": _checkpoint_series(connection, run)})
    if run.parent_run_id:
        inherited = read_tags(connection, [run.parent_run_id])[run.parent_run_id]
        inherited.pop(NOTE, None)
        run = run.model_copy(update={"tags": inherited | run.tags})
    connection.execute(runs.insert(), run.model_dump(exclude={"tags"}))
    write_tags(connection, run.run_id, run.tags)
    return run


def _checkpoint_series(connection: Connection, run: Run) -> str:
    lock_out_others(connection)
    same = (runs.c.kind == CHECKPOINTS, runs.c.label == run.label, runs.c.env == run.env)
    if existing := connection.scalar(select(runs.c.run_id).where(*same)):
        return str(existing)
    shared = run.model_dump(include={"label", "env", "env_traits", "created_at"})
    series = Run(kind=CHECKPOINTS, status="finished", finished_at=run.created_at, **shared)
    connection.execute(runs.insert(), series.model_dump(exclude={"tags"}))
    return series.run_id


def list_checkpoints(store: Store, parent: Run) -> list[Run]:
    """The evaluations under a parent by rising step: for each step, the newest that finished."""
    children = list_runs(store, runs.c.parent_run_id == parent.run_id)
    by_preference = sorted(children, key=lambda run: (run.status == "finished", run.created_at))
    # One with no step was abandoned by a resumed training.
    chosen = {step: run for run in by_preference if (step := run.checkpoint_step) is not None}
    return [chosen[step] for step in sorted(chosen)]


def with_checkpoints(store: Store, run: Run) -> list[Run]:
    """The run, then every evaluation under it in order of step, including repeated ones."""
    children = list_runs(store, runs.c.parent_run_id == run.run_id)
    return [run, *sorted(children, key=lambda one: (one.checkpoint_step or 0, one.created_at))]


def with_series(store: Store, runs: Sequence[Run]) -> list[str]:
    """The ids of these runs and their checkpoints, except for the checkpoints of a training."""
    series = [run for run in runs if run.kind != TRAINING]
    checkpoints = [checkpoint for run in series for checkpoint in list_checkpoints(store, run)]
    return [run.run_id for run in (*runs, *checkpoints)]


def update_run(store: Store, run: Run, **changes: object) -> Run:
    with store.writing() as connection:
        connection.execute(update(runs).where(runs.c.run_id == run.run_id).values(**changes))
    return run.model_copy(update=changes)


def discard_if_empty(store: Store, run: Run) -> bool:
    """Delete the run if it has no episode, metric or child, and return whether it was deleted."""
    has_children = exists().where(runs.alias().c.parent_run_id == run.run_id)
    has_records = [exists().where(table.c.run_id == run.run_id) for table in (episodes, metrics)]
    is_empty = ~or_(has_children, *has_records)
    with store.writing() as connection:
        removed = connection.execute(delete(runs).where(runs.c.run_id == run.run_id, is_empty))
        if removed.rowcount and run.parent_run_id:
            lock_out_others(connection)
            siblings = runs.alias()
            is_childless = ~exists().where(siblings.c.parent_run_id == run.parent_run_id)
            is_its_series = (runs.c.run_id == run.parent_run_id, runs.c.kind == CHECKPOINTS)
            connection.execute(delete(runs).where(*is_its_series, is_childless))
        return removed.rowcount > 0


def list_runs(
    store: Store, *conditions: ColumnElement[bool], limit: int | None = None
) -> list[Run]:
    """The matching runs, newest first. One whose process has died is returned as interrupted."""
    query = select(runs).where(*conditions).order_by(runs.c.created_at.desc()).limit(limit)
    with store.reading() as connection:
        found = read_runs(connection, query)
        if not any(run.status == "running" for run in found):
            return found
        dead = leases.dead_tokens(connection)
    with store.reading() as connection:
        held = {lease.run_id: lease for lease in leases.read_leases(connection)}
        found = read_runs(connection, query)
    return [_with_live_status(run, held.get(run.run_id), dead) for run in found]


def read_runs(connection: Connection, query: Select[Any]) -> list[Run]:
    rows = connection.execute(query).mappings().all()
    tags = read_tags(connection, [row["run_id"] for row in rows])
    return [Run(**row, tags=tags[row["run_id"]]) for row in rows]


def _with_live_status(run: Run, lease: leases.Lease | None, dead: set[str]) -> Run:
    if run.status != "running" or (lease and lease.token not in dead):
        return run
    last_seen = max(lease.renewed_at, run.created_at) if lease else run.created_at
    return run.model_copy(update={"status": "interrupted", "finished_at": last_seen})


def settle_abandoned(store: Store) -> list[Run]:
    """Record that the runs whose process has died are interrupted, and return them."""
    query = select(runs).where(runs.c.status == "running").order_by(runs.c.run_id)
    with store.writing() as connection:
        # Locked, so that none of them is finished or resumed meanwhile.
        found = read_runs(connection, query.with_for_update(key_share=True))
        held = {lease.run_id: lease for lease in leases.read_leases(connection)}
        dead = leases.dead_tokens(connection)
        judged = (_with_live_status(run, held.get(run.run_id), dead) for run in found)
        abandoned = [run for run in judged if run.status == "interrupted"]
        for run in abandoned:
            ending = run.model_dump(include={"status", "finished_at"})
            connection.execute(update(runs).where(runs.c.run_id == run.run_id).values(ending))
    return abandoned


def find_run(store: Store, reference: str) -> Run:
    """As `resolve_run`, with its warning logged."""
    run, warnings = resolve_run(store, reference)
    for warning in warnings:
        log.warning("%s", warning)
    return run


def resolve_run(store: Store, reference: str) -> tuple[Run, list[str]]:
    """The run meant by `latest`, an id, its beginning, a label, `label@step` or `id@step`.

    A label means its newest run or, if that is one of a parent's checkpoints, the parent. It comes
    with a warning if the label names other runs too.
    """
    run, warnings = _resolve(store, reference)
    store.used_run_ids.add(run.run_id)
    return run, warnings


def reload_run(store: Store, run: Run) -> Run:
    """The run as it is stored now."""
    if not (found := list_runs(store, runs.c.run_id == run.run_id)):
        raise RunDeletedError(f"run {run.run_id} was deleted while it was being read")
    return found[0]


def _resolve(store: Store, reference: str) -> tuple[Run, list[str]]:
    def newest(*conditions: ColumnElement[bool]) -> Run | None:
        return next(iter(list_runs(store, *conditions, limit=1)), None)

    is_id = (runs.c.run_id == reference) | (runs.c.mlflow_run_id == reference)
    if reference == LATEST and (run := newest(runs.c.kind != CHECKPOINTS)):
        return run, []
    if reference.isalnum() and (run := newest(is_id)):
        return run, []
    if run := newest(runs.c.label == reference):
        run = newest(runs.c.run_id == run.parent_run_id, runs.c.label == reference) or run
        parents = runs.alias()
        is_child = exists().where(
            parents.c.run_id == runs.c.parent_run_id, parents.c.label == reference
        )
        return run, _other_runs(store, reference, run, runs.c.label == reference, ~is_child)
    if match := re.fullmatch(r"(.+)@([0-9]{1,18})", reference):
        step = runs.c.checkpoint_step == int(match[2])
        if run := newest(runs.c.label == match[1], step):
            return run, _other_runs(store, reference, run, runs.c.label == match[1], step)
        if match[1].isalnum() and (run := newest(runs.c.parent_run_id == match[1], step)):
            return run, []
    is_hex = re.fullmatch(r"[0-9a-f]+", reference)
    found = list_runs(store, runs.c.run_id.startswith(reference), limit=3) if is_hex else []
    if len(found) > 1:
        ids = ", ".join(run.run_id for run in found)
        raise InputError(f"{reference!r} begins several run ids ({ids}): give more of it")
    if not found:
        raise InputError(f"there is no run {reference!r}: 'rollbook runs' lists the labels and ids")
    return found[0], []


def _other_runs(store: Store, name: str, taken: Run, *named: ColumnElement[bool]) -> list[str]:
    query = select(runs.c.run_id).where(*named, runs.c.run_id != taken.run_id)
    with store.reading() as connection:
        others = list(connection.scalars(query.order_by(runs.c.created_at.desc())))
    if not others:
        return []
    listed = ", ".join(others[:_OTHER_RUNS_NAMED])
    if (more := len(others) - _OTHER_RUNS_NAMED) > 0:
        listed += f", and {more:,} more that 'rollbook runs' lists"
    return [
        f"{name!r} names {len(others) + 1:,} runs, and only the newest is used: {taken.run_id}. "
        f"To use another, give its id: {listed}."
    ]


def run_of_episode(store: Store, episode_id: int) -> Run:
    owner = select(episodes.c.run_id).where(episodes.c.episode_id == episode_id)
    if not (found := list_runs(store, runs.c.run_id == owner.scalar_subquery())):
        raise InputError(f"there is no episode {episode_id}: 'rollbook episodes RUN' lists them")
    return found[0]


def count_records(store: Store, run_id: str) -> int:
    """The number of a run's episodes and metrics, including superseded ones."""
    queries = (
        select(func.count()).where(table.c.run_id == run_id) for table in (episodes, metrics)
    )
    with store.reading() as connection:
        return sum(connection.scalar(query) or 0 for query in queries)


def store_state(store: Store) -> str:
    """A text that changes when an episode, a metric, an annotation, a tag or a run's status
    does."""
    newest = (func.max(episodes.c.episode_id), func.max(metrics.c.metric_id))
    with store.reading() as connection:
        found = [connection.scalar(select(one)) for one in newest]
        found.append(connection.scalar(select(func.count()).select_from(annotations)))
        found.append(sorted(map(tuple, connection.execute(select(run_tags)))))
        listed = select(*runs.c["run_id", "label", "status", "mlflow_run_id"]).order_by(
            runs.c.run_id
        )
        return ascii([found, connection.execute(listed).all()])


def log_metrics(store: Store, run_id: str, values: Sequence[Metric]) -> None:
    """Store metrics. One that has the name and step of an earlier one supersedes it, and a summary,
    whose metrics have no step, supersedes the whole of an earlier summary."""
    store.with_retry(lambda: _log_metrics(store, run_id, values))


def _log_metrics(store: Store, run_id: str, values: Sequence[Metric]) -> None:
    stamp = {"run_id": run_id, "superseded": False, "logged_at": now()}
    latest = {(metric.name, metric.step): metric.value for metric in values}
    rows = [
        stamp | {"name": name, "step": step} | number_columns("value", value)
        for (name, step), value in latest.items()
    ]
    with store.writing() as connection:
        for step in {step for _, step in latest}:
            earlier = [metrics.c.run_id == run_id, metrics.c.step == step]
            if step is not None:
                earlier.append(metrics.c.name.in_([name for name, at in latest if at == step]))
            connection.execute(update(metrics).where(*earlier).values(superseded=True))
        if rows:
            connection.execute(metrics.insert(), rows)


def read_metrics(store: Store, run_id: str) -> list[Metric]:
    query = (
        select(metrics.c.name, metrics.c.value, metrics.c.value_kind, metrics.c.step)
        .where(metrics.c.run_id == run_id, ~metrics.c.superseded)
        .order_by(metrics.c.metric_id)
    )
    with store.reading() as connection:
        return [
            Metric(name, read_number(value, kind), step)
            for name, value, kind, step in connection.execute(query)
        ]


def has_outdated_summary(store: Store, run_id: str) -> bool:
    """Whether its stored means may leave out unscored episodes, as they did up to schema 0003."""
    summary = select(metrics.c.name).where(
        metrics.c.run_id == run_id, metrics.c.step.is_(None), ~metrics.c.superseded
    )
    has_no_score = (episodes.c.status == "error") | episodes.c.total_reward.is_(None)
    without_score = exists().where(
        episodes.c.run_id == run_id, ~episodes.c.superseded, has_no_score
    )
    with store.reading() as connection:
        names = set(connection.scalars(summary))
        is_old = bool(names) and "unscored_episode_count" not in names
        return is_old and bool(connection.scalar(select(without_score)))


def read_tags(connection: Connection, run_ids: Sequence[str]) -> dict[str, dict[str, str]]:
    found: dict[str, dict[str, str]] = defaultdict(dict)
    if run_ids:
        query = select(run_tags)
        if len(run_ids) <= _IDS_AT_ONCE:
            query = query.where(run_tags.c.run_id.in_(run_ids))
        for run_id, key, value in sorted(connection.execute(query).all()):
            found[run_id][key] = value
    return found


def write_tags(
    connection: Connection, run_id: str, tags: Mapping[str, str], removed: Collection[str] = ()
) -> None:
    if keys := [*tags, *removed]:
        connection.execute(
            delete(run_tags).where(run_tags.c.run_id == run_id, run_tags.c.key.in_(keys))
        )
    if tags:
        rows = [{"run_id": run_id, "key": key, "value": value} for key, value in tags.items()]
        connection.execute(run_tags.insert(), rows)


def tag_runs(
    store: Store, tagged: Sequence[Run], tags: Mapping[str, str], removed: Collection[str] = ()
) -> None:
    with store.writing() as connection:
        for run_id in (run.run_id for run in tagged):
            _, provenance = _lock(connection, run_id)
            before = read_tags(connection, [run_id])[run_id]
            former = {
                key: tag_history(provenance, before, key)
                for key in {*tags, *removed}
                if tags.get(key) != before.get(key) and tag_history(provenance, before, key)
            }
            if former:
                provenance[FORMER_TAGS] = provenance.get(FORMER_TAGS, {}) | former
                _update(connection, run_id, provenance=provenance)
            write_tags(connection, run_id, tags, removed)


def tag_history(
    provenance: Mapping[str, Any], tags: Mapping[str, str], key: str
) -> list[str | None]:
    """A hash of each value that the tag has had, and None for each removal. `copy` uses this to
    tell which of two stores has the later value. Former values themselves are not kept."""
    former = provenance.get(FORMER_TAGS, {}).get(key, [])
    if key in tags:
        return [*former, hashlib.sha256(ascii(tags[key]).encode()).hexdigest()[:8]]
    return [*former, None] if former else []


def rename_runs(store: Store, renamed: Sequence[Run], label: str) -> None:
    with store.writing() as connection:
        for run in renamed:
            before, provenance = _lock(connection, run.run_id)
            provenance[FORMER_LABELS] = [*provenance.get(FORMER_LABELS, []), before]
            _update(connection, run.run_id, label=label, provenance=provenance)


def _lock(connection: Connection, run_id: str) -> tuple[str, dict[str, Any]]:
    """Lock the run's row for this transaction, and return its label and provenance."""
    query = select(runs.c.label, runs.c.provenance).where(runs.c.run_id == run_id)
    if not (row := connection.execute(query.with_for_update(key_share=True)).first()):
        raise RunDeletedError(f"there is no run {run_id} any more: it was deleted")
    return row.label, row.provenance


def _update(connection: Connection, run_id: str, **changes: object) -> None:
    connection.execute(update(runs).where(runs.c.run_id == run_id).values(changes))
