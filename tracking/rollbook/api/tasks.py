"""`tasks`: which tasks to train on, and the rows of a dataset that pose them."""

from collections import Counter, defaultdict
from collections.abc import Iterable, Sequence
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from pydantic import BaseModel

from rollbook.analysis.comparison.arms import SUCCESS, Arm
from rollbook.analysis.comparison.matching import UNPAIRED
from rollbook.analysis.task_ids import several_prompts, task_prompts
from rollbook.analysis.tasks import (
    FEWEST_AGREEING,
    STATUSES,
    TaskStatus,
    leaked_tasks,
    task_statuses,
)
from rollbook.errors import InputError
from rollbook.records.episode import CHECKSUM_PREFIX, Episode, FirstPrompt, Turn, prompt_hashes
from rollbook.records.frame import NO_PROMPT, Frame, joined, numbered
from rollbook.records.run import CHECKPOINT, EVAL_SPLIT, TRAINING, Run
from rollbook.results.training import check_comparable, read_matched
from rollbook.rollout.datasets.dataset import DatasetOptions, Problem, read_problems
from rollbook.rollout.datasets.rows import write_rows
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.settings import StrPath
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.runs import find_run, list_checkpoints
from rollbook.store.search import read_first_prompts, read_last_replies
from rollbook.store.selection import Selection
from rollbook.text import number, one_line, paragraphs, plural, table, without_blank_columns

_NO_LEAK_CHECK = "To find leaks, name a training and its evaluations together."


class TaskList(BaseModel):
    """The result of `tasks`. It prints as `rollbook tasks` does; `model_dump` gives its
    `--json`."""

    run_ids: list[str]
    counts: dict[str, int]
    """How many of all the tasks have each status and mark."""
    tasks: list[TaskStatus]
    """The tasks that were asked for: suspect or leaked ones first, and then by pass rate."""
    rows: list[int] | None = None
    """Their positions in the dataset, from 0."""
    notes: list[str]

    def text(self, limit: int = 20) -> str:
        counts = ", ".join(f"{count:,} {name}" for name, count in self.counts.items() if count)
        header = ("task", "from", "status", "pass rate", "first", "last", "episodes", "such as")
        sources = {False: "evaluation", True: "training"}
        has_both = len({one.trained for one in self.tasks}) > 1
        rows = [
            (
                *(one_line(one.task, 40), sources[one.trained] if has_both else ""),
                ", ".join(one.labels),
                *(number(r, places=2) for r in (one.pass_rate, one.first_rate, one.last_rate)),
                *(str(one.episode_count), str(one.episode_id), one_line(one.answer or "", 40)),
            )
            for one in self.tasks[:limit]
        ]
        cells = without_blank_columns((*header, "agreed answer"), rows, range(3, 8))
        listed = table(*cells) if rows else "None matches."
        if (more := len(self.tasks) - limit) > 0:
            listed += f"\nand {more:,} more, which --json lists"
        return paragraphs(f"Tasks: {counts}.", listed, "\n".join(map(one_line, self.notes)))

    def __repr__(self) -> str:
        return self.text()

    __str__ = __repr__


def tasks(
    *runs: str | RunResult,
    only: str | Iterable[str] = (),
    without: str | Iterable[str] = (),
    dataset: Any = None,
    output: StrPath | None = None,
    prompt_column: str | None = None,
    id_column: str | None = None,
    home: StrPath | None = None,
) -> TaskList:
    """Each task's pass rate and status. The arguments are the options of `rollbook tasks`.

    `dataset` is as for `evaluate`. With it, the result's `rows` are the positions of the rows of
    the chosen tasks, and `output` is a file to write those rows to.
    """
    named_only, unwanted = _statuses(only), _statuses(without)
    wanted = named_only or set(STATUSES)
    if not runs:
        raise InputError("name at least one run")
    if output is not None and dataset is None:
        raise InputError("--output takes rows from a dataset: give --dataset too")
    place, references = locate_runs(runs, home)
    with Store(place) as store:
        named, notes = resolve_runs(store, references)
        training, evaluations = _read_arms(store, named)
        found = _read_statuses(store, training, evaluations, notes, is_ordered=len(named) <= 2)
        if _NO_LEAK_CHECK in notes and not (training or "leaked" in named_only | unwanted):
            notes.remove(_NO_LEAK_CHECK)
        chosen = [
            one for one in found if wanted & set(one.labels) and not unwanted & set(one.labels)
        ]
        rows = None
        if dataset is not None:
            arms = [*filter(None, [training]), *evaluations]
            columns = {"prompt_column": prompt_column, "id_column": id_column}
            rows = _choose_rows(store, arms, chosen, dataset, columns, output, notes)
    for one in found:
        one.task = one.task.removesuffix(UNPAIRED)
    counts = Counter(label for one in found for label in one.labels)
    return TaskList(
        run_ids=[run.run_id for run in named],
        counts={name: counts[name] for name in STATUSES},
        tasks=sorted(chosen, key=lambda one: (-len(one.labels), one.pass_rate or 0)),
        rows=rows,
        notes=notes,
    )


def _statuses(given: str | Iterable[str]) -> set[str]:
    names = {given} if isinstance(given, str) else set(given)
    for name in names.difference(STATUSES):
        raise InputError(f"there is no status {name!r:.40}: use {', '.join(STATUSES)}")
    return names


def _read_arms(store: Store, named: Sequence[Run]) -> tuple[Arm | None, list[Arm]]:
    """A training's rollouts, and the evaluations, in which a parent stands for its checkpoints."""
    if len(trainings := [run for run in named if run.kind == TRAINING]) > 1:
        raise InputError("each training has tasks of its own: name one at a time")
    evaluated = [
        one
        for run in named
        for one in list_checkpoints(store, run) or [run]
        if one.kind != TRAINING
    ]
    evaluations = read_matched(store, evaluated) if evaluated else []
    check_comparable(evaluations, SUCCESS)
    arms = [Arm(run, run.name, _read_frame(store, run)) for run in trainings] + evaluations
    for run in trainings if not evaluations else ():  # the trainer's own evaluation, if it ran one
        frame = read_frame(store, Selection([run.run_id], splits=[EVAL_SPLIT]))
        arms.append(Arm(run.model_copy(update={"kind": CHECKPOINT}), run.name, frame))
    if not (arms := [arm for arm in arms if len(arm.frame.ids)]):
        raise InputError(f"{named[0].name} has no episodes, and so no tasks: name another run")
    for arm in arms:
        frame = arm.frame
        if np.isnan(frame.success).all() and not frame.unscored.all():
            raise InputError(
                f"{arm.name} does not say which episodes pass: run "
                f"\"rollbook rescore {arm.run.run_id} --success 'NAME>=X'\" first"
            )
        if (mixed := several_prompts(frame, numbered(frame.tasks)[1])) and mixed.is_mixed_up:
            raise InputError(f"{arm.name}'s task ids do not follow its prompts: give each one id")
    return (arms[0], arms[1:]) if arms[0].run.kind == TRAINING else (None, arms)


def _read_frame(store: Store, run: Run) -> Frame:
    return read_frame(store, Selection.for_metrics(run.run_id))


def _read_statuses(
    store: Store, training: Arm | None, arms: Sequence[Arm], notes: list[str], *, is_ordered: bool
) -> list[TaskStatus]:
    replies, found = partial(read_last_replies, store), []
    if training:
        steps = np.nan_to_num(training.frame.train_step)
        found += task_statuses(training.frame, steps, replies, trained=True)
    if arms:
        frame = joined([arm.frame for arm in arms])
        order = np.arange(len(arms), dtype=np.float64) * is_ordered
        times = np.repeat(order, [len(arm.frame.ids) for arm in arms])
        times = np.nan_to_num(frame.train_step) if len(arms) == 1 else times
        is_greedy = len(arms) == 1 and arms[0].run.params.get("temperature") == 0
        own = task_statuses(frame, times, None if is_greedy else replies, trained=False)
        if is_greedy or all(one.episode_count < FEWEST_AGREEING for one in own):
            notes.append(
                f"No evaluated task could be found suspect: that takes {FEWEST_AGREEING} or more "
                "samples, at a temperature above 0."
            )
        found += own
        if source := training or _parent_rollouts(store, arms):
            trained, held_out = leaked_tasks(source.run, source.frame, frame)
            for one in found:
                one.leaked = one.task in (trained if one.trained else held_out)
    if not (arms and source):
        notes.append(_NO_LEAK_CHECK)
    if any(one.status in ("learned", "forgotten") and one.episode_count < 8 for one in found):
        notes.append("With so few samples, a task can be learned or forgotten by luck alone.")
    return found


def _parent_rollouts(store: Store, arms: Sequence[Arm]) -> Arm | None:
    """The training rollouts up to the last of these checkpoints, if their parent has any."""
    last = max((arm.run for arm in arms), key=lambda run: run.checkpoint_step or 0)
    parent = find_run(store, last.parent_run_id or last.run_id)
    frame = _read_frame(store, parent) if parent.kind == TRAINING else None
    if frame is None or not len(frame.ids):
        return None
    return Arm(parent, parent.name, frame.take(frame.train_step <= (last.checkpoint_step or 0)))


def _choose_rows(
    store: Store,
    arms: Sequence[Arm],
    chosen: Sequence[TaskStatus],
    dataset: Any,
    columns: dict[str, str | None],
    output: StrPath | None,
    notes: list[str],
) -> list[int]:
    stored = {name: arms[0].run.params.get(name) for name in (*columns, "prompt_template")}
    source, problems = read_problems(dataset, DatasetOptions.from_options(columns), stored)
    matches: dict[bool, dict[int, str]] = {True: {}, False: {}}
    for arm in arms:
        own = matches[arm.run.kind == TRAINING]
        own |= _match_rows(store, arm, {at: one for at, one in problems.items() if at not in own})
    if not (known := matches[True].keys() | matches[False].keys()):
        raise InputError(
            f"no row of {source.name} is a task of {arms[0].name}: give the dataset that it ran "
            "on, and name its columns with --id-column or --prompt-column"
        )
    if unknown := len(problems) - len(known):
        notes.append(f"Left out, as the runs have no such task: {plural(unknown, 'row')}.")
    # Held-out rows must not slip into training data.
    is_trained = bool(matches[True].keys() - matches[False].keys()) or not matches[False]
    if held_out := len(known) - len(matches[is_trained]):
        notes.append(f"Left out, as they are held out: {plural(held_out, 'row')}.")
    names = {one.task for one in chosen if one.trained == is_trained}
    rows = sorted(at for at, task in matches[is_trained].items() if task in names)
    if output is not None:
        if not rows:
            raise InputError(f"no row of {source.name} is chosen: change --only or --without")
        write_rows(source, rows, Path(output))
        notes.append(f"Wrote {len(rows):,} of {plural(len(problems), 'row')} to {output}.")
    return rows


def _match_rows(store: Store, arm: Arm, problems: dict[int, Problem]) -> dict[int, str]:
    """Match rows to tasks by id if the prompts agree, and otherwise by prompt alone."""
    known, names = task_prompts(arm.frame), set(arm.frame.tasks)
    prompts = dict(zip(known.names, zip(known.user, known.episodes, strict=True), strict=True))
    owners, posers = defaultdict(list), defaultdict(set)
    for name, (digest, _) in prompts.items():
        owners[digest].append(name)
    episodes = {at: _as_episode(one) for at, one in problems.items()}
    digests = {at: prompt_hashes(episode)[0] for at, episode in episodes.items()}
    for at, problem in problems.items():
        posers[digests[at]].add(problem.task)

    def agrees(at: int, name: str) -> bool:
        digest, episode_id = prompts.get(name, (NO_PROMPT, 0))
        if digest in (NO_PROMPT, digests[at]) or name.startswith("row-"):
            return True
        asked = read_first_prompts(store, [int(episode_id)])[episode_id].user
        posed = FirstPrompt.of(episodes[at]) or FirstPrompt("")
        # a template may wrap the row's prompt
        return asked.startswith(CHECKSUM_PREFIX) or posed.user.strip() in asked

    found = {}
    for at, problem in problems.items():
        spellings = (f"train/{problem.task}", problem.task + UNPAIRED, problem.task)
        ids = [name for name in spellings if name in names and agrees(at, name)]
        # Rows with one prompt may differ in an image, unless the run itself took them for one task.
        if not ids and len(same := owners.get(digests[at], [])) == 1:
            ids = same if len(posers[digests[at]]) == 1 or same[0].startswith("prompt-") else []
        if ids:
            found[at] = ids[0]
    return found


def _as_episode(problem: Problem) -> Episode:
    key = "prompt" if isinstance(problem.prompt, str) else "messages"
    return Episode(task=problem.task, turns=[Turn.model_validate({key: problem.prompt})])
