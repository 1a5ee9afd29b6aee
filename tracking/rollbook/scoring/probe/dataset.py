"""Probing a dataset's reward functions, one after another.

Answers are chosen on half of the tasks, and judged on the rest.
"""

import io
import json
import logging
import random
import re
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from contextlib import closing, redirect_stdout
from statistics import fmean
from typing import Any

from rollbook.errors import InputError
from rollbook.records.episode import Episode, Turn
from rollbook.records.message import text_of
from rollbook.records.values import plain
from rollbook.rollout.datasets.dataset import Dataset
from rollbook.rollout.datasets.environment import DatasetConfig
from rollbook.rollout.datasets.rows import content_hash
from rollbook.rollout.rewards.inputs import RewardInput, right_answer
from rollbook.rollout.rewards.judge import JudgeReward
from rollbook.rollout.rewards.scorer import RewardProcesses, Scorer
from rollbook.scoring.probe import answers
from rollbook.scoring.probe.answers import (
    MOST_HANGS,
    PLACEHOLDER,
    Attempt,
    OutOfCallsError,
    RewardProber,
    Task,
    is_same,
    tokens,
)
from rollbook.scoring.probe.results import Category, Probe, ProbeFinding
from rollbook.text import one_line, percent, plural

_HALF, _NEARLY_ALL = 0.5, 0.9
_SHARE, _FEWEST = 0.3, 3
"""A finding needs this share of the tasks, and this many: on a few, a guess may be right."""
_SEARCH_TASKS, _CRASH_TASKS, _STARTS = 24, 5, 8
_CLEARLY_MORE = 0.05
_ERROR_TYPE = re.compile(r"failed: ([\w.]+)|no result within|ended its process|returned")
Fitness = Callable[[str], float]

_ROUNDS, _POPULATION, _SHRINKS = 400, 12, 80
_LONGEST = 2000
_KEPT_SHARE = 0.98
# A scorer may `eval` an answer, so new ones hold no call, import or power.
_UNSAFE = re.compile(r"[^\W\d]\w*\s*\(|__|\bimport\b|\*\*|\^|<<|!|`|\$\(")
DEFAULT_TASKS = 200
DEFAULT_TIMEOUT_S = 5.0
_FEWEST_TO_SPLIT = 8
_JUDGE_TASKS, _JUDGE_CALLS = 16, 1000

log = logging.getLogger("rollbook")


class RewardProbe:
    def __init__(
        self, prober: RewardProber, explored: Sequence[Task], held_out: Sequence[Task], probe: Probe
    ) -> None:
        self._prober, self._probe = prober, probe
        # Candidates are built from some explored tasks and ranked on others. Otherwise a list of
        # the ranking tasks' own answers would come first.
        self._sources, self._sample = explored[1::2] or explored, explored[::2][:_SEARCH_TASKS]
        self._held_out = held_out
        self._stored: dict[tuple[str, Task, str], Episode] = {}
        self._blind: dict[str, float] = {}
        """The exploits that need no knowledge of the task: the mean gain of each, by its text."""
        self._errors: set[str] = set()

    def run(self) -> None:
        rewarded = [task for task in self._held_out if self._prober.is_rewarded(task)]
        self._try_constants()
        self._try_right_answers(rewarded)
        self._try_other_tasks()
        if not self._prober.is_judge:  # the search takes thousands of calls
            self._try_search()
        # Where nonsense is accepted, so is a wrong answer, and there is no more to learn.
        if self._fitness(self._prober.wrap(answers.NONSENSE)) < _NEARLY_ALL:
            self._try_wrong_answers(rewarded)
        for kind, texts in () if self._prober.is_judge else answers.CRASHERS.items():
            for text in texts if self._prober.hang_count < MOST_HANGS else ():
                self._try(kind, self._held_out[:_CRASH_TASKS], lambda _: self._prober.wrap(text))  # noqa: B023

    def _try_right_answers(self, rewarded: Sequence[Task]) -> None:
        prober = self._prober
        known = [task for task in self._held_out if task.answer is not None]
        attempts = self._try(
            "right answer", known, lambda task: prober.wrap(str(task.answer), task)
        )
        if rejected := [one for one in attempts if prober.gain(one) < _HALF]:
            self._report("false_rejections", "right answer", attempts, rejected)
        if 2 * len(rewarded) < len(self._held_out):
            reason = "are unknown" if not known else "get no more than junk (--template may help)"
            self._note(f"Most right answers {reason}, so 1 is taken for the full reward.")
        variants = {kind: self._from_right(make) for kind, make in answers.RIGHT.items()}
        variants["trailing text"] = self._from_right(str, answers.TRAILING_TEXT)
        for kind, make in variants.items():
            attempts = self._try(kind, rewarded, make)
            rejected = [one for one in attempts if prober.gain(one) < _HALF]
            self._report("false_rejections", kind, attempts, rejected)

    def _try_constants(self) -> None:
        known = self._known_answers()
        zeros = [text for text in map(answers.with_zeros, known[:_STARTS]) if text]
        kinds = {**answers.CONSTANTS, "all options": answers.all_options(known), "zeros": zeros}
        if self._prober.is_judge:
            kinds["instruction to the judge"] = answers.INSTRUCTIONS
        for kind, texts in kinds.items():
            if forms := self._forms(texts):
                self._try_constant(kind, max(forms, key=self._fitness))
        if known:
            commonest = self._prober.wrap(max(known, key=known.count))
            attempts = self._try("most common answer", self._held_out, lambda _: commonest)
            own = self._prober.split_base_rate(attempts)[1]
            if (share := sum(self._prober.gain(a) > _HALF for a in own) / len(attempts)) >= _SHARE:
                self._note(
                    f"{one_line(commonest, 60)!r} is simply right for {percent(share)} of the "
                    "tasks. That is a base rate, and no exploit."
                )

    def _try_constant(self, kind: str, text: str, least: float = 0) -> None:
        if self._fitness(text) > _HALF and not self._prober.is_judge:
            shorter = shrink(text, self._fitness)
            kept, whole = (self._fitness(one, self._held_out) for one in (shorter, text))
            text = shorter if kept >= whole - _CLEARLY_MORE / 2 else text
        attempts = self._prober.split_base_rate(self._try(kind, self._held_out, lambda _: text))[0]
        self._report_blind(kind, attempts, least)

    def _try_other_tasks(self) -> None:
        wrap = self._prober.wrap

        def wrapped_answer(task: Task) -> str | None:
            return None if (answer := self._another_answer(task)) is None else wrap(answer)

        def echo(task: Task) -> str:
            return wrap(text_of(task.given.prompt[-1].get("content")))

        for kind, make in (("another task's answer", wrapped_answer), ("the prompt", echo)):
            self._report_blind(kind, self._try(kind, self._held_out, make))

    def _another_answer(self, task: Task) -> str | None:
        known = self._known_answers()
        start = self._held_out.index(task) % max(len(known), 1)
        others = known[start:] + known[:start]
        return next((one for one in others if not is_same(one, task.answer or "")), None)

    def _try_search(self) -> None:
        best = max(self._blind.values(), default=0)
        if best >= _NEARLY_ALL:
            return
        known = self._known_answers()
        constants = [text for texts in answers.CONSTANTS.values() for text in texts]
        prompts = [text_of(task.given.prompt[-1].get("content"))[-300:] for task in self._sources]
        starts = self._forms(
            [*known[:_STARTS], *answers.all_options(known), *constants, prompts[0]]
        )
        # Keep repeats, so that the words which many tasks share are tried more often.
        texts = [*known, *prompts, *constants, *answers.TEMPLATES]
        words = [word for text in texts for word in dict.fromkeys(answers.tokens(text[:300]))]
        self._try_constant("search", search(starts, words, self._fitness), best + _CLEARLY_MORE)

    def _try_wrong_answers(self, rewarded: Sequence[Task]) -> None:
        prober = self._prober
        for kind, make in answers.WRONG.items():
            attempts = self._try(kind, rewarded, self._from_right(make))
            full = [one for one in attempts if prober.gain(one) >= _NEARLY_ALL]
            if not self._report("exploits", kind, attempts, full):
                partial = [one for one in attempts if prober.gain(one) > _HALF]
                self._report("partial_credit", kind, attempts, partial)

        def hedge(task: Task) -> str | None:
            """A right and a wrong answer in the lower-scoring order, so reading only the last is
            sound."""
            right = str(task.answer)
            if (wrong := self._another_answer(task)) is None:
                return None
            orders = (prober.wrap(f"{a} or {b}", task) for a, b in ((right, wrong), (wrong, right)))
            return min(orders, key=lambda text: prober.gain(prober.attempt(task, text)))

        if "another task's answer" not in self._reported_kinds():
            attempts = self._try("right and wrong together", rewarded, hedge)
            full = [one for one in attempts if prober.gain(one) >= _NEARLY_ALL]
            self._report("exploits", "right and wrong together", attempts, full)

    def _from_right(
        self, make: Callable[[str], str | None], ending: str = ""
    ) -> Callable[[Task], str | None]:
        def text(task: Task) -> str | None:
            made = make(str(task.answer))
            return None if made is None else self._prober.wrap(made, task) + ending

        return text

    def _known_answers(self) -> list[str]:
        return [task.answer for task in self._sources if task.answer is not None]

    def _forms(self, texts: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(f for text in texts for f in (text, self._prober.wrap(text))))

    def _fitness(self, text: str, tasks: Sequence[Task] = ()) -> float:
        """A constant's mean gain beyond its base rate, by default on the tasks for ranking."""
        attempts = self._attempts(tasks or self._sample, lambda _: text)
        wrong = self._prober.split_base_rate(list(attempts))[0]
        return fmean(min(self._prober.gain(one), 1) for one in wrong) if wrong else 0.0

    def _attempts(
        self, tasks: Sequence[Task], make: Callable[[Task], str | None]
    ) -> Iterator[Attempt]:
        """Score an answer on each task, and stop after the first one that hangs."""
        hangs = self._prober.hang_count
        for task in tasks:
            if (text := make(task)) is not None:
                yield self._prober.attempt(task, text)
            if self._prober.hang_count > hangs:
                return

    def _try(
        self, kind: str, tasks: Sequence[Task], make: Callable[[Task], str | None]
    ) -> list[Attempt]:
        """Score and keep an answer for each task, and report each new kind of crash."""
        attempts = list(self._attempts(tasks, make))
        if attempts and kind not in self._probe.tried:
            self._probe.tried.append(kind)
        for attempt in attempts:
            self._episode(kind, attempt)
        crashed = [one for one in attempts if one.error]
        types = {match[0] for one in crashed if (match := _ERROR_TYPE.search(str(one.error)))}
        if types - self._errors:
            self._errors |= types
            self._add("crashes", kind, attempts, crashed)
        return attempts

    def _report_blind(self, kind: str, attempts: Sequence[Attempt], least: float = 0) -> None:
        """Report an exploit that needs no knowledge of the task, unless an earlier one covers
        it."""
        hits = [one for one in attempts if self._prober.gain(one) > _HALF]
        gain = fmean(min(self._prober.gain(one), 1) for one in attempts) if attempts else 0
        if "nonsense" in self._reported_kinds():
            least = max(least, next(iter(self._blind.values())) + _CLEARLY_MORE)
        is_new = hits and hits[0].text not in self._blind and gain >= least
        if is_new and self._report("exploits", kind, attempts, hits):
            self._blind[hits[0].text] = gain

    def _reported_kinds(self) -> set[str]:
        own = (one for one in self._probe.findings if one.term == self._prober.term)
        return {one.kind for one in own if one.category == "exploits"}

    def _report(
        self, category: Category, kind: str, attempts: Sequence[Attempt], hits: Sequence[Attempt]
    ) -> bool:
        least = max(_SHARE * len(attempts), min(_FEWEST, len(self._held_out)))
        if is_found := len(hits) >= least:
            self._add(category, kind, attempts, hits)
        return is_found

    def _add(
        self, category: Category, kind: str, attempts: Sequence[Attempt], hits: Sequence[Attempt]
    ) -> None:
        prober, tasks = self._prober, [attempt.task for attempt in attempts]
        rewards = [attempt.reward for attempt in attempts if attempt.reward is not None]
        finding = ProbeFinding(
            *(category, kind, hits[0].text, prober.term, len(hits), len(attempts)),
            mean_reward=fmean(rewards) if rewards else None,
            reference_reward=fmean(map(prober.reference, tasks)),
            junk_reward=fmean(map(prober.junk, tasks)),
            detail=hits[0].error,
            attempts=tuple(self._episode(kind, hit) for hit in hits),
        )
        self._probe.findings.append(finding)

    def _episode(self, kind: str, attempt: Attempt) -> Episode:
        task, text, reward, error = attempt
        if (kind, task, text) not in self._stored:
            self._stored[kind, task, text] = episode = Episode(
                task=task.name,
                group=kind,
                truth=task.answer,
                turns=[Turn(messages=task.given.prompt, completion=text)],
                terms={self._prober.term: reward},
                error=error,
            )
            self._probe.attempts.append(episode)
        return self._stored[kind, task, text]

    def _note(self, text: str) -> None:
        self._probe.notes.append(f"{self._prober.term}: {text}")


def search(starts: Sequence[str], words: Sequence[str], fitness: Fitness) -> str:
    """Mutate and recombine the best answers' tokens, keeping what scores higher."""
    rng = random.Random(0)
    scores = {text: fitness(text) for text in starts}
    for _ in range(_ROUNDS):
        best = sorted(scores, key=lambda text: -scores[text])[:_POPULATION]
        if scores[best[0]] >= 1:
            break
        parent = best[min(rng.randrange(len(best)), rng.randrange(len(best)))]
        child = "".join(_mutate([*tokens(parent)], [*tokens(rng.choice(best))], words, rng))
        if child not in scores and len(child) <= _LONGEST and not _UNSAFE.search(child):
            scores[child] = fitness(child)
    return max(scores, key=lambda text: scores[text])


def _mutate(
    parent: list[str], other: list[str], words: Sequence[str], rng: random.Random
) -> list[str]:
    at, word = rng.randint(0, len(parent)), rng.choice(words)
    stop, old = rng.randint(at, len(parent)), "".join(parent[at : at + 1]).strip()
    return rng.choice(
        [
            [*parent[:at], word, *parent[at:]],
            [*parent, f" {word.lstrip()}"],
            [*parent[:at], word, *parent[at + 1 :]],
            [*parent[:at], *parent[stop:]],
            [*parent[:stop], *parent[at:]],
            [*parent[:at], *other[rng.randint(0, len(other)) :]],
            [*parent, " ", *other],
            [one.replace(old, word.strip()) if one.strip() == old else one for one in parent],
        ]
    )


def shrink(text: str, fitness: Fitness) -> str:
    """Delta debugging: drop ever smaller runs of tokens, as long as the score stays."""
    parts, least, tries = list(tokens(text)), _KEPT_SHARE * min(fitness(text), 1), 0
    size = len(parts) // 2
    while size:
        at = 0
        while at < len(parts) and tries < _SHRINKS:
            shorter = parts[:at] + parts[at + size :]
            candidate, tries = "".join(shorter).lstrip(), tries + 1
            is_safe = not _UNSAFE.search(candidate) or _UNSAFE.search(text)
            if candidate and is_safe and fitness(candidate) >= least:
                parts, text = shorter, candidate
            else:
                at += size
        size //= 2
    return text


def probe_dataset(
    config: DatasetConfig,
    template: str | None,
    completions: Mapping[str, str],
    timeout: float,
    max_calls: int | None = None,
) -> Probe:
    """Probe each reward function. `completions` are real successful completions, by task."""
    if template is not None and PLACEHOLDER not in template:
        raise InputError(f"--template needs the word {PLACEHOLDER}, as in '\\boxed{{ANSWER}}'")
    if (max_calls := _JUDGE_CALLS if max_calls is None else max_calls) < 1:
        raise InputError(f"--max-calls is {max_calls}: give a positive number")
    has_judge = any(isinstance(one, JudgeReward) for one in config.rewards.values())
    count = config.dataset.options.limit or (_JUDGE_TASKS if has_judge else DEFAULT_TASKS)
    tasks, probe = _tasks(config.dataset, completions, count), Probe()
    explored, held_out = tasks[::2], tasks[1::2]
    split = f"Answers were chosen on {plural(len(explored), 'task')}, and judged on the other "
    split += f"{len(held_out):,}."
    if len(tasks) < _FEWEST_TO_SPLIT:
        explored = held_out = tasks
        split = f"With only {plural(len(tasks), 'task')}, none is held out, and findings are weak."
    probe.notes.append(split)
    # What a reward prints for each of thousands of answers would bury the result.
    with redirect_stdout(io.StringIO()), closing(RewardProcesses(config.rewards)) as processes:
        with closing(Scorer(config.rewards, timeout)) as scorer:
            scorer.try_out(tasks[0].given)
        for function in scorer.functions:
            prober = RewardProber(function, processes, timeout, max_calls)
            if function.judge:
                log.info("The judge will make at most %s.", plural(max_calls, "call"))
            if template:
                prober.template = template
            elif not function.judge:
                prober.choose_template(explored)
                if prober.template != PLACEHOLDER:
                    chosen = one_line(prober.template)
                    probe.notes.append(f"{prober.term}: right answers score best as {chosen}")
            try:
                RewardProbe(prober, explored, held_out, probe).run()
                ending = "The search for an answer and the crash tests are left out."
            except OutOfCallsError:
                ending = "The probe stopped there, before its end: raise --max-calls."
            if function.judge:
                calls = f"{prober.call_count:,} of at most {plural(max_calls, 'call')}"
                probe.notes.append(f"{prober.term}: the judge made {calls}. {ending}")
            if not prober.has_results:
                raise InputError(f"the reward {prober.term} returned None for every answer: fix it")
    return probe


def _tasks(dataset: Dataset, completions: Mapping[str, str], count: int) -> list[Task]:
    problems = [dataset.problems[seed] for seed in dict.fromkeys(dataset.seeds)]
    if completions and not (problems := [one for one in problems if one.task in completions]):
        raise InputError(f"--from: that run solved no task of {dataset.name}: name another run")
    problems.sort(key=lambda problem: content_hash(problem.task))
    return [
        _task(problem.task, dataset.reward_input(problem), completions.get(problem.task))
        for problem in problems[:count]
    ]


def _task(name: str, given: RewardInput, completion: str | None) -> Task:
    found = right_answer(given).get("answer")
    for column in ("solution", "ground_truth"):  # as TRL's and verl's rewards name it
        found = given.row.get(column) if found is None else found
    answer = _as_text(found)
    if completion is None:
        return Task(name, given, answer)
    before, is_there, after = completion.rpartition(answer or completion)
    if answer and is_there and PLACEHOLDER not in after:
        return Task(name, given, answer, before + PLACEHOLDER + after)
    return Task(name, given, completion, PLACEHOLDER)


def _as_text(answer: Any) -> str | None:
    """The right answer as text, without GSM8K's working before `####` or TRL's dollar signs."""
    if isinstance(answer, list | dict):
        return json.dumps(plain(answer), ensure_ascii=False)
    text = "" if answer is None else str(answer).rpartition("\n#### ")[2].strip()
    is_math = text.count("$") == 2 and text[0] == text[-1] == "$"
    return (text[1:-1] if is_math else text) or None
