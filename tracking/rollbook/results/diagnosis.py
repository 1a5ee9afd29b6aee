"""Reading runs for an audit, a scan or a diagnosis."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from functools import partial

import numpy as np

from rollbook.analysis.audit import Audit, ChosenOutcome, audit, check_one_environment
from rollbook.analysis.diagnosis import Diagnosis, diagnose
from rollbook.analysis.episode_table import Axis, RunFrames, episode_table
from rollbook.analysis.scan import Scan, Texts, along_steps, scan
from rollbook.errors import InputError
from rollbook.records.frame import Frame, Integers
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.runs import list_checkpoints, read_metrics
from rollbook.store.search import feature_sql, read_first_prompts, read_model_outputs
from rollbook.store.selection import Selection


def audit_runs(
    store: Store,
    runs: Sequence[Run],
    weights: Mapping[str, float] | None = None,
    at_hand: Mapping[str, Frame] | None = None,
    outcome: ChosenOutcome | None = None,
) -> Audit:
    """A parent run includes its checkpoints. `at_hand` has any frames already read, by run id."""
    check_one_environment(runs)
    members = {one.run_id: one for run in runs for one in (run, *list_checkpoints(store, run))}
    frames = _read(store, list(members.values()), at_hand)
    return audit(frames, _episode_lister(frames), weights, outcome)


def scan_runs(store: Store, runs: Sequence[Run], max_characters: float = np.inf) -> Scan:
    """Scan along one run's steps or checkpoints, or from the first of two runs to the second."""
    if len(runs) == 1:
        frames = _read(store, [*runs, *list_checkpoints(store, runs[0])])
        return _scan(store, *along_steps(frames), max_characters)
    first, second = ((_finished_checkpoints(store, run) or [run])[-1] for run in runs)
    if first.run_id == second.run_id:
        raise InputError(f"both runs are {first.name!r}: name two, or only one training")
    return _scan(store, _read(store, [first, second]), "run", max_characters)


def diagnose_run(store: Store, run: Run, found: Scan | None) -> Diagnosis:
    """Diagnose a run from its scan, `found`. Without one, the model's text is not checked."""
    frames = _read(store, [run, *_finished_checkpoints(store, run)])
    metrics = read_metrics(store, run.run_id)
    return diagnose(run, episode_table(frames), metrics, found, _episode_lister(frames))


def _finished_checkpoints(store: Store, run: Run) -> list[Run]:
    return [one for one in list_checkpoints(store, run) if one.status == "finished"]


def _read(
    store: Store, runs: Sequence[Run], at_hand: Mapping[str, Frame] | None = None
) -> RunFrames:
    known = at_hand or {}
    return [
        (run, known.get(run.run_id) or read_frame(store, Selection.for_metrics(run.run_id)))
        for run in runs
    ]


def _scan(store: Store, frames: RunFrames, along: Axis, max_characters: float) -> Scan:
    run_ids = [run.run_id for run, _ in frames]
    selection = Selection(run_ids, without_trainer_eval=True, statuses=("ok", "truncated"))
    steps = frames[0][1].train_step
    if along == "train_step" and not np.isnan(steps).all():
        selection = replace(selection, train_steps=(int(np.nanmin(steps)), int(np.nanmax(steps))))
    texts = Texts(
        partial(read_model_outputs, store),
        partial(read_first_prompts, store),
        partial(feature_sql, selection),
    )
    return scan(frames, along, texts, max_characters)


def _episode_lister(frames: RunFrames) -> Callable[[Integers], str]:
    """A function from episode ids to their SQL, which names a range of steps where it can."""
    run, frame = frames[0]

    def list_episodes(ids: Integers) -> str:
        steps = frame.train_step[np.isin(frame.ids, ids)]
        if len(steps) == len(ids) > 0:
            first, last = steps.min(), steps.max()
            if np.sum((frame.train_step >= first) & (frame.train_step <= last)) == len(ids):
                own = Selection.for_metrics(run.run_id)
                return replace(own, train_steps=(int(first), int(last))).sql()
        return Selection([one.run_id for one, _ in frames], sorted(ids.tolist())).sql()

    return list_episodes
