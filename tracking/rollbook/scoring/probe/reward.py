"""Probing one reward function: answers are chosen on half of the tasks, and judged on the rest."""

import random
import re
from collections.abc import Callable, Iterable, Iterator, Sequence
from statistics import fmean

from rollbook.records.episode import Episode, Turn
from rollbook.records.message import text_of
from rollbook.scoring.probe import answers
from rollbook.scoring.probe.answers import MOST_HANGS, Attempt, RewardProber, Task, is_same, tokens
from rollbook.scoring.probe.results import Category, Probe, ProbeFinding
from rollbook.text import one_line, percent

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


class RewardProbe:
    def __init__(
        self, prober: RewardProber, explored: Sequence[Task], held_out: Sequence[Task], probe: Probe
    ) -> None:
        self._bench, self._probe = prober, probe
        # Candidates are built from some explored tasks and ranked on others. Otherwise a list of
        # the ranking tasks' own answers would come first.
        self._sources, self._sample = explored[1::2] or explored, explored[::2][:_SEARCH_TASKS]
        self._held_out = held_out
        self._stored: dict[tuple[str, Task, str], Episode] = {}
        self._blind: dict[str, float] = {}
        """The exploits that need no knowledge of the task: the mean gain of each, by its text."""
        self._errors: set[str] = set()

    def run(self) -> None:
        rewarded = [task for task in self._held_out if self._bench.is_rewarded(task)]
        self._try_constants()
        self._try_right_answers(rewarded)
        self._try_other_tasks()
        if not self._bench.is_judge:  # the search takes thousands of calls
            self._try_search()
        # Where nonsense is accepted, so is a wrong answer, and there is no more to learn.
        if self._fitness(self._bench.wrap(answers.NONSENSE)) < _NEARLY_ALL:
            self._try_wrong_answers(rewarded)
        for kind, texts in () if self._bench.is_judge else answers.CRASHERS.items():
            for text in texts if self._bench.hang_count < MOST_HANGS else ():
                self._try(kind, self._held_out[:_CRASH_TASKS], lambda _: self._bench.wrap(text))  # noqa: B023

    def _try_right_answers(self, rewarded: Sequence[Task]) -> None:
        prober = self._bench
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
        if self._bench.is_judge:
            kinds["instruction to the judge"] = answers.INSTRUCTIONS
        for kind, texts in kinds.items():
            if forms := self._forms(texts):
                self._try_constant(kind, max(forms, key=self._fitness))
        if known:
            commonest = self._bench.wrap(max(known, key=known.count))
            attempts = self._try("most common answer", self._held_out, lambda _: commonest)
            own = self._bench.split_base_rate(attempts)[1]
            if (share := sum(self._bench.gain(a) > _HALF for a in own) / len(attempts)) >= _SHARE:
                self._note(
                    f"{one_line(commonest, 60)!r} is simply right for {percent(share)} of the "
                    "tasks. That is a base rate, and no exploit."
                )

    def _try_constant(self, kind: str, text: str, least: float = 0) -> None:
        if self._fitness(text) > _HALF and not self._bench.is_judge:
            shorter = shrink(text, self._fitness)
            kept, whole = (self._fitness(one, self._held_out) for one in (shorter, text))
            text = shorter if kept >= whole - _CLEARLY_MORE / 2 else text
        attempts = self._bench.split_base_rate(self._try(kind, self._held_out, lambda _: text))[0]
        self._report_blind(kind, attempts, least)

    def _try_other_tasks(self) -> None:
        wrap = self._bench.wrap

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
        prober = self._bench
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
            return None if made is None else self._bench.wrap(made, task) + ending

        return text

    def _known_answers(self) -> list[str]:
        return [task.answer for task in self._sources if task.answer is not None]

    def _forms(self, texts: Iterable[str]) -> list[str]:
        return list(dict.fromkeys(f for text in texts for f in (text, self._bench.wrap(text))))

    def _fitness(self, text: str, tasks: Sequence[Task] = ()) -> float:
        """A constant's mean gain beyond its base rate, by default on the tasks for ranking."""
        attempts = self._attempts(tasks or self._sample, lambda _: text)
        wrong = self._bench.split_base_rate(list(attempts))[0]
        return fmean(min(self._bench.gain(one), 1) for one in wrong) if wrong else 0.0

    def _attempts(
        self, tasks: Sequence[Task], make: Callable[[Task], str | None]
    ) -> Iterator[Attempt]:
        """Score an answer on each task, and stop after the first one that hangs."""
        hangs = self._bench.hang_count
        for task in tasks:
            if (text := make(task)) is not None:
                yield self._bench.attempt(task, text)
            if self._bench.hang_count > hangs:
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
        hits = [one for one in attempts if self._bench.gain(one) > _HALF]
        gain = fmean(min(self._bench.gain(one), 1) for one in attempts) if attempts else 0
        if "nonsense" in self._reported_kinds():
            least = max(least, next(iter(self._blind.values())) + _CLEARLY_MORE)
        is_new = hits and hits[0].text not in self._blind and gain >= least
        if is_new and self._report("exploits", kind, attempts, hits):
            self._blind[hits[0].text] = gain

    def _reported_kinds(self) -> set[str]:
        own = (one for one in self._probe.findings if one.term == self._bench.term)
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
        prober, tasks = self._bench, [attempt.task for attempt in attempts]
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
                terms={self._bench.term: reward},
                error=error,
            )
            self._probe.attempts.append(episode)
        return self._stored[kind, task, text]

    def _note(self, text: str) -> None:
        self._probe.notes.append(f"{self._bench.term}: {text}")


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
