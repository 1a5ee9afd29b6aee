"""Each task's pass rate and status, and finding the tasks that are suspect or leaked."""

import re
from collections import Counter
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any, Literal, get_args

import numpy as np
import scipy
from pydantic import BaseModel

from rollbook.analysis.estimates import TAIL
from rollbook.analysis.task_ids import by_id, hashes_differ, task_prompts
from rollbook.records.frame import NO_PROMPT, Floats, Frame, Integers, numbered
from rollbook.records.reasoning import strip_reasoning
from rollbook.records.run import Run

Status = Literal["always", "mixed", "never", "learned", "forgotten", "unscored"]
STATUSES = (*get_args(Status), "suspect", "leaked")
"""The statuses, and the two marks that a task can have beside its status."""
ReadReplies = Callable[[Sequence[int]], Mapping[int, str]]
"""Gives the last reply of each of these episodes."""

FEWEST_AGREEING = 3
_LATEST_SAMPLES, _MANY_TASKS, _ANSWER_SHOWN, _TASKS_AT_ONCE = 16, 4, 200, 50
_REST = r"[ *]*+((?:(?!\\boxed|\. )[^\n])*+)"
# Each choice begins with a fixed character, which makes the search several times as fast.
_MARKED = re.compile(
    r"\\boxed\{((?:[^{}]|\{(?:[^{}]|\{[^{}]*+\})*+\})*+)\}|<answer>([^<]*+)</answer>"
    r"|```\w*\n([^`]*+)```"
    rf"|####(?= *\S+$){_REST}|nswer(?: is:?|:){_REST}|NSWER:{_REST}",
    re.MULTILINE,
)
_CLAUSE_END = re.compile(r"[.,;!]\s|\n")
_NUMBER = re.compile(r"(?<![\w.])-?\d++(?:[.,/]\d++)*+")


class TaskStatus(BaseModel):
    """One task, over all the episodes that the runs have of it."""

    task: str
    trained: bool
    """Whether these are a training's rollouts, and not an evaluation."""
    status: Status
    pass_rate: float | None
    """The pass rate among the scored episodes."""
    episode_count: int
    unscored_episode_count: int
    first_rate: float | None = None
    """The pass rate at the first step, checkpoint or run that has the task, if several do. For a
    learned or forgotten task, this and `last_rate` are the rates before and after the change."""
    last_rate: float | None = None
    suspect: bool = False
    """Most of its samples agree on an answer that the reward rejects."""
    answer: str | None = None
    """The rejected answer of a suspect task."""
    leaked: bool = False
    """Its prompt is both trained on and held out."""
    episode_id: int
    """The id of its latest episode or, for a suspect task, its latest with the rejected answer."""

    @property
    def labels(self) -> list[str]:
        return [self.status, *(mark for mark in ("suspect", "leaked") if getattr(self, mark))]


def task_statuses(
    frame: Frame, times: Floats, read_replies: ReadReplies | None, *, trained: bool
) -> list[TaskStatus]:
    """Each task's status. `times` orders the episodes; without `read_replies` none is suspect."""
    names, codes = numbered(frame.tasks)
    order = np.lexsort([frame.ids, times, codes])
    members = np.split(order, np.cumsum(np.bincount(codes)))[:-1]
    suspects = dict(_suspects(frame, members, read_replies)) if read_replies else {}
    return [
        TaskStatus(
            task=names[code],
            trained=trained,
            episode_count=len(own),
            unscored_episode_count=int(np.isnan(frame.success[own]).sum()),
            **_status(frame.success[own], times[own]),
            **suspects.get(code, {"episode_id": frame.ids[own[-1]]}),
        )
        for code, own in enumerate(members)
    ]


def _status(success: Floats, times: Floats) -> dict[str, Any]:
    success, times = success[~np.isnan(success)], times[~np.isnan(success)]
    if not (count := len(success)):
        return {"status": "unscored", "pass_rate": None}
    passes = success.cumsum()
    rate = passes[-1] / count
    found = {"status": {0: "never", 1: "always"}.get(rate, "mixed"), "pass_rate": rate}
    if not (splits := np.flatnonzero(times[1:] != times[:-1]) + 1).size:
        return found
    before, after = (
        passes[splits - 1] / splits,
        (passes[-1] - passes[splits - 1]) / (count - splits),
    )
    # At each point in time, the N-1 chi-squared test, with Bonferroni's correction for them all.
    error = np.sqrt(rate * (1 - rate) * count**2 / ((count - 1) * splits * (count - splits)))
    critical = -scipy.special.ndtri(TAIL / len(splits))
    is_clear = np.abs(after - before) >= np.minimum(1, critical * error)
    changes = np.flatnonzero(is_clear & ((before > 0.5) != (after > 0.5)))
    if not changes.size:
        return found | {"first_rate": before[0], "last_rate": after[-1]}
    status = "learned" if after[changes[-1]] > 0.5 else "forgotten"
    changes = changes[(after[changes] > 0.5) == (status == "learned")]
    clearest = changes[np.argmax(np.abs(after - before)[changes] / error[changes])]
    return found | {"status": status, "first_rate": before[clearest], "last_rate": after[clearest]}


def _suspects(
    frame: Frame, members: Sequence[Integers], read_replies: ReadReplies
) -> Iterator[tuple[int, dict[str, Any]]]:
    """The tasks whose majority answer never passes, unless it is also wrong on many other tasks."""
    is_cut_off = frame.length_cutoffs > 0
    is_agent = bool(np.any(frame.tool_calls > 0) or np.any(frame.step_count > 1))
    rejected, accepted = [], Counter[str]()
    samples = [own[~np.isnan(frame.success[own])][-_LATEST_SAMPLES:] for own in members]
    enough = [(code, own) for code, own in enumerate(samples) if len(own) >= FEWEST_AGREEING]
    for number, (code, latest) in enumerate(enough):
        if number % _TASKS_AT_ONCE == 0:
            batch = np.concatenate([own for _, own in enough[number : number + _TASKS_AT_ONCE]])
            replies = read_replies(frame.ids[batch].tolist())
        answers = [
            final_answer(
                replies.get(frame.ids[at], ""), is_cut_off=is_cut_off[at], is_agent=is_agent
            )
            for at in latest
        ]
        answer, count = Counter(answers).most_common(1)[0]
        if answer and count >= FEWEST_AGREEING and count >= len(latest) / 2:
            agreeing = latest[[one == answer for one in answers]]
            if frame.success[agreeing].any():
                accepted[answer] += 1
            elif count > 2 * frame.success[latest].sum():
                rejected.append((code, answer, frame.ids[agreeing[-1]]))
    counts = Counter(answer for _, answer, _ in rejected)
    for code, answer, episode_id in rejected:
        if counts[answer] < _MANY_TASKS or counts[answer] <= accepted[answer]:
            yield (
                code,
                {"suspect": True, "answer": answer[:_ANSWER_SHOWN], "episode_id": episode_id},
            )


def final_answer(reply: str, *, is_cut_off: bool = False, is_agent: bool = False) -> str:
    """What a reply last marks as its answer, or else its last number, or else its first clause.

    An agent's last words are seldom what is graded, so they count only if they are marked.
    """
    text = strip_reasoning(reply).strip()
    found = [answer for groups in _MARKED.findall(text) if (answer := "".join(groups).strip("$ "))]
    if not (found or is_agent):
        numbers = _NUMBER.findall(text)
        found = [] if numbers and is_cut_off else numbers or _CLAUSE_END.split(text, 1)[:1]
    answer = "".join(found[-1:]).replace("**", "")
    return " ".join(answer.split()).strip("$.! ").casefold()


def leaked_tasks(training: Run, trained: Frame, held_out: Frame) -> tuple[set[str], set[str]]:
    """The tasks of each that the other has too, under the same id or with the same prompt."""
    ours, theirs = task_prompts(trained), task_prompts(held_out)
    same_id = by_id(ours, theirs)
    different = same_id[0].names[hashes_differ(same_id[0].user, same_id[1].user)]
    shared = set(trained.tasks).intersection(held_out.tasks).difference(different)
    # Match only identifying prompts: not those that come with a seed, or that many tasks share.
    is_text = np.isnan(ours.seeds)
    prompts = np.intersect1d(ours.user[is_text | ("dataset_hash" in training.params)], theirs.user)
    for side in (ours, theirs):
        hashes, counts = np.unique(side.user, return_counts=True)
        prompts = np.setdiff1d(prompts, [NO_PROMPT, *hashes[counts >= _MANY_TASKS]])
    first, second = (
        shared.union(side.names[np.isin(side.user, prompts)]) for side in (ours, theirs)
    )
    return first, second
