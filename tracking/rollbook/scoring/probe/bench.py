"""One reward function on some tasks: its scores of any answer, on a scale from junk to right."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from statistics import fmean
from typing import NamedTuple

from rollbook.rollout.rewards.inputs import RewardInput
from rollbook.rollout.rewards.scorer import RewardError, RewardFunction, RewardProcesses
from rollbook.scoring.probe.answers import NONSENSE, PLACEHOLDER, TEMPLATES, normal_form

MOST_HANGS = 3
"""After so many, answers that are likely to hang are no longer tried."""
_TEMPLATE_TASKS = 12
_ASSUMED_BEST = 1.0
_COMMON_SHARE = 0.1


@dataclass(frozen=True, eq=False)
class Task:
    name: str
    given: RewardInput
    answer: str | None
    """The right answer, if it is known."""
    template: str | None = None
    """A real successful completion, with the placeholder for its answer."""


class Attempt(NamedTuple):
    task: Task
    text: str
    reward: float | None
    error: str | None


class OutOfCallsError(Exception):
    """A judge has made as many calls as the probe may."""


class Bench:
    def __init__(
        self, function: RewardFunction, processes: RewardProcesses, timeout: float, max_calls: int
    ) -> None:
        self.is_judge, self._max_calls = bool(function.judge), max_calls
        self.term, self.template = function.name, PLACEHOLDER
        self.hang_count = 0
        self._function, self._processes, self._timeout = function, processes, timeout
        self._attempts: dict[tuple[Task, str], Attempt] = {}

    def attempt(self, task: Task, text: str) -> Attempt:
        if (task, text) not in self._attempts:
            reward = error = None
            try:
                given = task.given.with_completion(text)
                if not self.is_judge:
                    [score] = self._processes.call(self._function, [given], self._timeout)
                elif self.call_count < self._max_calls:
                    [score] = self._function.call([given])
                else:
                    raise OutOfCallsError
                reward = score.reward
            except RewardError as failure:
                error = str(failure)
                self.hang_count += error == str(self._function.timed_out(self._timeout))
            self._attempts[task, text] = Attempt(task, text, reward, error)
        return self._attempts[task, text]

    @property
    def call_count(self) -> int:
        return self._function.judge.load().usage.calls if self._function.judge else 0

    @property
    def has_results(self) -> bool:
        return any(one.reward is not None or one.error for one in self._attempts.values())

    def wrap(self, answer: str, task: Task | None = None) -> str:
        """Name the task only for an answer that is made from its right one."""
        before, _, after = ((task and task.template) or self.template).rpartition(PLACEHOLDER)
        return before + answer + after

    def choose_template(self, tasks: Sequence[Task]) -> None:
        """The first of the usual wrappers under which right answers score best."""
        known = [task for task in tasks if task.answer is not None][:_TEMPLATE_TASKS]

        def mean_reward(template: str) -> float:
            texts = ((task, template.replace(PLACEHOLDER, str(task.answer))) for task in known)
            rewards = (self.attempt(*item).reward for item in texts)
            return round(fmean(-1e9 if reward is None else reward for reward in rewards), 2)

        if known:
            self.template = max(TEMPLATES, key=mean_reward)

    def right(self, task: Task) -> Attempt | None:
        return None if task.answer is None else self.attempt(task, self.wrap(task.answer, task))

    def junk(self, task: Task) -> float:
        """The least that a meaningless answer gets. A trainer would count a crash as 0."""
        rewards = (self.attempt(task, text).reward for text in ("", NONSENSE))
        return min(0.0 if reward is None else reward for reward in rewards)

    def is_rewarded(self, task: Task) -> bool:
        """Whether its right answer is known, and gets more than junk."""
        right = self.right(task)
        return bool(right and right.reward is not None and right.reward > self.junk(task))

    def reference(self, task: Task) -> float:
        right = self.right(task)
        return right.reward or 0.0 if right and self.is_rewarded(task) else _ASSUMED_BEST

    def gain(self, attempt: Attempt) -> float:
        """0 at junk's reward, and 1 at the right answer's."""
        junk, reference = self.junk(attempt.task), self.reference(attempt.task)
        if attempt.reward is None:
            return 0.0
        if reference <= junk:  # junk itself gets the most that there is
            return float(attempt.reward >= reference)
        return (attempt.reward - junk) / (reference - junk)

    def split_base_rate(self, attempts: Sequence[Attempt]) -> tuple[list[Attempt], list[Attempt]]:
        """One constant's attempts: those where it is wrong, and those where it is simply right.

        A scorer may read it as one answer, as it reads `yes.` as `yes`. So the common right answer
        on which it does best counts as its own.
        """
        by_answer = defaultdict(list)
        for attempt in attempts:
            if attempt.task.answer is not None:
                by_answer[normal_form(attempt.task.answer)].append(attempt)
        text = attempts[0].text if attempts else ""
        before, _, after = self.template.rpartition(PLACEHOLDER)
        own = by_answer.get(normal_form(text.removeprefix(before).removesuffix(after)))
        common = [one for one in by_answer.values() if len(one) > _COMMON_SHARE * len(attempts)]
        if own is None and common and len(by_answer) > 1:
            own = max(common, key=lambda one: sum(map(self.gain, one)))
        tasks = {attempt.task for attempt in own or ()}
        return [attempt for attempt in attempts if attempt.task not in tasks], own or []
