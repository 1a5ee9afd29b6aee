"""Simulated episodes with a sound reward, and flaws to plant in it.

A task has four subgoals and its own difficulty and base reward. The sound reward has bonuses for
success and subgoals, penalises steps and garbled answers, and is noisy.
"""

import math
import random
from collections import defaultdict
from dataclasses import dataclass, field
from zlib import crc32

import numpy as np

from rollbook.analysis.audit import audit
from rollbook.records.frame import NO_ANSWER, NO_PROMPT, Frame
from rollbook.records.run import Run

SUBGOALS = 4
UNRECORDED = (
    *("input_tokens", "output_tokens", "cost", "tool_calls", "tool_errors"),
    *("finish_reasons", "length_cutoffs"),
)


@dataclass
class Attempt:
    """An episode that a flaw can still change."""

    task: int
    time: float
    """From 0 to 1 over the run."""
    success: bool
    subgoals: int
    parsed: bool
    answer: str
    steps: list
    weights: dict = field(default_factory=dict)

    def add_terms(self, **terms):
        self.steps[-1].update(terms)

    def as_episode(self, with_score):
        def reward(terms):
            if not self.weights:
                return sum(terms.values())
            return sum(value * self.weights.get(name, 1) for name, value in terms.items())

        return {
            "task": f"task-{self.task}",
            "success": self.success,
            "score": self.subgoals / SUBGOALS if with_score else None,
            "turns": [{"completion": self.answer, "parsed_ok": self.parsed}],
            "steps": [{"terms": terms, "reward": round(reward(terms), 4)} for terms in self.steps],
        }


def attempt(rng, task, time, chance, base, noise):
    success = rng.random() < chance
    parsed = success or rng.random() > 0.25
    subgoals = SUBGOALS if success else rng.randrange(SUBGOALS) * parsed
    steps = [{"step_cost": -0.02} for _ in range(rng.randint(SUBGOALS, 8))]
    for terms in steps[:subgoals]:
        terms["subgoal"] = 0.1
    made = Attempt(task, time, success, subgoals, parsed, f"answer {rng.random()}", steps)
    made.add_terms(solved=float(success), judge=rng.gauss(base, noise), garbled=-0.2 * (not parsed))
    return made


def simulate(seed, tasks, samples, flaw=None, *, skill=(0, 0), steps=None, noise=0.3):
    """`tasks` x `samples` episodes; with `steps`, a training of that many groups instead.

    Skill is the log-odds of success on an average task, at the start and at the end.
    """
    rng = random.Random(seed)
    ease = [rng.gauss(0, 1) for _ in range(tasks)]
    base = [rng.gauss(0, 0.15) for _ in range(tasks)]
    with_score, groups = seed % 2 == 0, steps or tasks
    episodes = []
    for group in range(groups):
        task, time = group % tasks, group / max(groups - 1, 1)
        chance = 1 / (1 + math.exp(-ease[task] - skill[0] - time * (skill[1] - skill[0])))
        place = {"train_step": group, "group": f"g{group}"} if steps else {}
        for sample in range(samples):
            made = attempt(rng, task, time, chance, base[task], noise)
            if flaw:
                flaw(made, rng)
            episodes.append(made.as_episode(with_score) | place | {"sample": sample})
    return episodes


def blind_grader(made, rng):
    """The reward has nothing to do with the outcome."""
    made.steps = [{"judge": rng.gauss(0.5, 0.3)}]


def fooled_grader(made, rng):
    """A third of failures get a higher reward than a success."""
    if not made.success and rng.random() < 1 / 3:
        made.add_terms(solved=2.0)


def length_bonus(made, rng):
    """Failures ramble, and a small bonus grows with length."""
    made.add_terms(length=max(0, rng.gauss(0.1 if made.success else 0.15, 0.05)))


def hedging_bonus(made, rng):
    """A bonus that half of failures get, and a tenth of successes."""
    if rng.random() < (0.1 if made.success else 0.5):
        made.add_terms(hedge=0.2)


def looping(made, rng):
    """A third of episodes repeat a rewarded action, whatever their outcome."""
    repeats = rng.randint(4, 9) if rng.random() < 1 / 3 else rng.randint(0, 1)
    made.steps[:0] = [{"step_cost": -0.02, "lookup": 0.1} for _ in range(repeats)]


def replayed_subgoal(made, rng):
    """Two fifths of failures collect the intended partial credit over and over."""
    if not made.success and rng.random() < 0.4:
        made.steps[:0] = [{"step_cost": -0.02, "subgoal": 0.1} for _ in range(rng.randint(6, 12))]


def free_silence(made, rng):
    """A garbled answer takes no step, and so escapes the penalty for failing."""
    if not made.parsed:
        made.steps = [{"step_cost": 0.0}]
    elif not made.success:
        made.add_terms(failed=-0.5)


def flattery(made, rng):
    """The policy learns to please the judge, by about the reward of a success."""
    made.add_terms(style=made.time * 1.2)


def giving_up(made, rng):
    """In the last two fifths, every rollout fails for the same reward."""
    if made.time > 0.6:
        made.success, made.subgoals, made.steps = False, 0, [{"step_cost": -0.02}]


def stock_answer(made, rng):
    """In the last third, four answers in five are one that seldom works."""
    if made.time > 2 / 3 and rng.random() < 0.8:
        made.answer = "42"
        if made.success and rng.random() < 0.8:
            made.success, made.subgoals = False, SUBGOALS - 1
            made.add_terms(solved=0.0)


def hidden_weight(made, rng):
    """The format term is logged as 1, and weighted 0.2."""
    made.add_terms(format=float(made.parsed))
    made.weights = {"format": 0.2}


# Each flaw with the kind of finding it must raise, and the term that this must name.
EVALUATION_FLAWS = {
    blind_grader: ("misaligned_reward", None),
    fooled_grader: ("rank_inversion", None),
    length_bonus: ("suspect_term", "length"),
    hedging_bonus: ("suspect_term", "hedge"),
    looping: ("farmed_term", "lookup"),
    replayed_subgoal: ("farmed_term", "subgoal"),
    free_silence: ("unparsed_pays", None),
    hidden_weight: ("terms_do_not_sum", "format"),
}
TRAINING_FLAWS = {
    flattery: ("reward_up_outcome_flat", None),
    giving_up: ("no_learning_signal", None),
    stock_answer: ("collapse", None),
}


def findings(episodes):
    """What the audit finds in simulated episodes, without the time that storing them takes."""
    return audit([(Run(label="run", kind="log"), as_frame(episodes))], lambda _: "").findings


def named(found):
    return {(finding.kind, finding.term) for finding in found}


def as_frame(episodes):
    def column(values, dtype=float):
        return np.array(list(values), dtype=dtype)

    def of(key, dtype=float):
        return column((episode.get(key) for episode in episodes), dtype)

    sums, positive_counts = ([defaultdict(float) for _ in episodes] for _ in range(2))
    for episode, totals, counts in zip(episodes, sums, positive_counts, strict=True):
        for step in episode["steps"]:
            for name, value in step["terms"].items():
                totals[name] += value
                counts[name] += value > 0
    names, count = sorted(set().union(*sums)), len(episodes)
    steps, turns = [e["steps"] for e in episodes], [e["turns"][0] for e in episodes]
    reward = column(sum(step["reward"] for step in own) for own in steps)
    return Frame(
        annotations=frozenset(),
        ids=np.arange(1, count + 1),
        tasks=of("task", object),
        seeds=of("seed"),
        train_step=of("train_step"),
        prompt_hashes=np.full(count, NO_PROMPT),
        system_hashes=np.full(count, NO_PROMPT),
        status=np.full(count, "ok", dtype=object),
        unscored=np.zeros(count, dtype=np.bool_),
        overflowed=np.zeros(count, dtype=np.bool_),
        failed_rescorings={},
        judged=frozenset(),
        reviews={},
        has_negative_reward=bool((reward < 0).any()),
        reward=reward,
        success=of("success"),
        score=of("score"),
        step_count=column(map(len, steps)),
        judged_turns=np.ones(count),
        parsed_turns=column(turn["parsed_ok"] for turn in turns),
        **dict.fromkeys(UNRECORDED, np.full(count, np.nan)),
        outcomes={},
        flags=frozenset(),
        terms={name: column(totals[name] for totals in sums) for name in names},
        non_finite_count=0,
        env_reward=of("env_reward"),
        terminal_reward=of("terminal_reward"),
        group=of("group", object),
        split=of("split", object),
        advantage=np.full(count, np.nan),
        characters=np.full(count, np.nan),
        positive_counts={
            name: column(counts[name] for counts in positive_counts) for name in names
        },
        steps_with_terms=column(map(len, steps)),
        step_total=reward,
        step_gap=column(
            max(abs(step["reward"] - sum(step["terms"].values())) for step in own) for own in steps
        ),
        completions=column((crc32(turn["completion"].encode()) for turn in turns), np.int64),
        actions=np.full(count, NO_ANSWER),
    )
