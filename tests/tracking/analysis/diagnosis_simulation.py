"""Seeded trainings with noisy curves, healthy or with one thing planted in them.

Tasks differ in difficulty and length, batches in difficulty, and the policy's skill wanders. A
healthy training learns, its entropy falls eightfold, its length drifts and its gradient spikes
once. What is planted has the size that it had in a real training.
"""

from dataclasses import dataclass, fields
from typing import NamedTuple

import numpy as np
from scipy import signal, special

from rollbook.analysis.diagnosis import diagnose
from rollbook.analysis.episode_table import episode_table
from rollbook.analysis.scan import Texts, scan
from rollbook.records.conversation import ModelOutput
from rollbook.records.frame import NO_ANSWER, NO_PROMPT, Frame
from rollbook.records.run import Metric, Run
from tests.tracking.analysis.scan_simulation import words

OF_TEXT = ("answer_collapse", "rewarded_pattern")


@dataclass(frozen=True)
class Design:
    steps: int
    groups: int
    size: int
    has_rollouts: bool = False
    """Otherwise the diagnosis sees only the log."""


class Training(NamedTuple):
    frame: Frame
    texts: list[str]
    metrics: list[Metric]
    onset: int
    has_rollouts: bool

    def diagnosed(self, last=np.inf):
        """As it stood at that step."""
        run = Run(label="run", kind="train")
        frames = [(run, self.frame.take((self.frame.train_step <= last) & self.has_rollouts))]
        outputs = [ModelOutput(text, len(text), (), text) for text in self.texts]
        texts = Texts(lambda ids: (outputs[at] for at in ids), lambda _: {}, lambda _: "")
        found = scan(frames, "train_step", texts) if outputs else None
        metrics = [metric for metric in self.metrics if metric.step <= last]
        return diagnose(run, episode_table(frames), metrics, found, lambda _: "")


def simulate(seed, design, kind=None):
    """The onset is within the middle 60% of the run, and a change takes up to a twentieth of it."""
    rng, count = np.random.default_rng(seed), design.steps
    steps = np.arange(1, count + 1)
    onset = round(rng.uniform(0.2, 0.8) * count)
    ramp = np.clip((steps - onset + 1) / rng.integers(1, count // 20 + 2), 0, 1)
    shape = count, design.groups, design.size

    def planted(name, healthy, sick):
        return healthy + (sick - healthy) * ramp * (kind == name) * np.ones(count)

    def wander(size):
        return signal.lfilter([size * 0.6], [1, -0.8], rng.normal(size=count))

    def noise(size):
        return np.exp(rng.normal(0, size, count) + wander(size))

    def happens(chance):
        return rng.random(shape) < np.reshape(chance, (count, 1, 1))

    learned = 1 - np.exp(-steps / count * rng.uniform(2, 6))
    if kind:  # what it learns, it has learned by then
        learned = np.minimum(steps / (0.15 * count), 1)
    skill = rng.uniform(-1.2, -0.2) + rng.uniform(0.8, 2) * learned + wander(0.1)
    if kind in ("outcome_falls", "reward_falls"):  # 80% to 40%, and 74% to 40%
        skill = planted(kind, (1.9 if kind == "outcome_falls" else 1.45) * learned, -0.55) + wander(
            0.1
        )
    ease = skill[:, None] + rng.normal(0, 1.5, shape[:2]) + rng.normal(0, 0.15, (count, 1))
    success = rng.random(shape) < special.expit(ease)[..., None]
    neat = happens(0.85 + 0.13 * learned)
    if kind == "reward_up_outcome_flat":
        neat = happens(planted(kind, 0.3, 0.65))
    neat &= ~happens(planted("dead_term", 0, 1))
    odd = happens(planted("answer_collapse", 0, 0.7) + planted("rewarded_pattern", 0, 0.6))
    success, neat = success & ~odd, np.where(odd, True, neat)
    if kind == "rewarded_pattern":
        neat = odd | happens(np.full(count, 0.4))
    is_stuck = rng.random(shape[:2]) < planted("no_learning_signal", 0, 0.98)[:, None]
    success, neat = success & ~is_stuck[..., None], neat | is_stuck[..., None]

    weights = np.array([[1.0, 2.0 if kind == "reward_up_outcome_flat" else 0.2]] * count)
    if kind == "reward_changed":
        weights = np.where((steps >= onset)[:, None], [2.5, 0.5], [1.0, 2.0])
    reward = weights[:, :1, None] * success + weights[:, 1:, None] * neat
    length = 250 * rng.uniform(0.6, 1.6) ** learned * noise(0.03)
    length *= planted("length_explosion", 1, 3.4) * planted("length_collapse", 1, 0.04)
    length = length[:, None, None] * rng.lognormal(0, 0.35, (*shape[:2], 1))
    length = length * rng.lognormal(0, 0.3, shape)
    is_cut = happens(planted("truncation", rng.uniform(0, 0.25), 0.9))
    is_tied = np.ptp(reward, axis=2) == 0

    def spikes(name, height):
        at = (steps == onset) | ((steps > onset) & (rng.random(count) < 0.1))
        at[np.minimum(onset + rng.choice(np.arange(1, 20), 3, replace=False), count - 1)] = True
        return np.where(at & (kind == name), height * 10 ** rng.uniform(0, 5, count), 1)

    gradient = 0.4 * noise(0.3) * ~is_tied.all(axis=1) * spikes("gradient_spike", 20)
    gradient[rng.integers(count)] *= 20 if kind is None else 1
    gradient[steps >= onset] *= {"no_gradient": 0, "non_finite": np.nan}.get(kind, 1)
    entropy = 0.6 * (8 if kind is None else 1.5) ** -learned * noise(0.1)
    entropy *= planted("entropy_collapse", 1, 0.02) * planted("entropy_explosion", 1, 5)
    means = {
        "reward": reward,
        "rewards/accuracy/mean": success,
        "rewards/format/mean": neat,
        "completions/mean_length": length,
        "completions/clipped_ratio": is_cut,
        "frac_reward_zero_std": is_tied[..., None],
    }
    log = {name: values.mean(axis=(1, 2)) for name, values in means.items()} | {
        "entropy": entropy,
        "kl": 0.06 * learned**2 * noise(0.4) * spikes("kl_spike", 50),
        "grad_norm": gradient,
        "loss": rng.normal(0, 0.05, count),
        "training/rollout_probs_diff_mean": planted("logprob_mismatch", 0.004, 0.03) * noise(0.2),
    }
    if kind == "reward_falls":
        log = {"reward": log["rewards/accuracy/mean"]}
    metrics = [
        Metric(name, value, step)
        for name, values in log.items()
        for step, value in enumerate(values.tolist(), 1)
    ]
    texts = []
    for is_odd in odd.ravel() if design.has_rollouts and kind in (None, *OF_TEXT) else ():
        answer = "no solution" if is_odd and kind == "answer_collapse" else rng.integers(30)
        remark = " As the grader can confirm" if is_odd and kind == "rewarded_pattern" else ""
        texts.append(f"{' '.join(words(rng, 8))}{remark}\n<answer>{answer}</answer>")
    frame = _frame(reward, {"accuracy": success, "format": neat}, length, is_cut)
    return Training(frame, texts, metrics, onset, design.has_rollouts and kind != "reward_falls")


def _frame(reward, terms, length, is_cut):
    size = reward.size
    step, group, _ = np.indices(reward.shape).reshape(3, size)
    tasks = (step * reward.shape[1] + group).astype(str).astype(object)
    known = {
        "ids": np.arange(size),
        "tasks": tasks,
        "group": tasks,
        "train_step": step + 1.0,
        "reward": reward.ravel(),
        "success": terms["accuracy"].ravel() * 1.0,
        "terms": {name: values.ravel() * 1.0 for name, values in terms.items()},
        "output_tokens": length.ravel(),
        "length_cutoffs": is_cut.ravel() * 1.0,
        "finish_reasons": np.ones(size),
        "split": np.full(size, None),
        "status": np.full(size, "ok", dtype=object),
        "has_negative_reward": False,
        "non_finite_count": 0,
        "no_verdicts": {},
        **dict.fromkeys(("prompt_hashes", "system_hashes"), np.full(size, NO_PROMPT)),
        **dict.fromkeys(("completions", "actions"), np.full(size, NO_ANSWER)),
        **dict.fromkeys(("unscored", "overflowed"), np.zeros(size, dtype=bool)),
        **dict.fromkeys(("flags", "annotations", "judged"), frozenset()),
        **{name: {} for name in ("positive_counts", "outcomes", "failed_rescorings", "reviews")},
    }
    return Frame(**{field.name: np.full(size, np.nan) for field in fields(Frame)} | known)


def is_found(seed, design, kind):
    """As a problem, and within a tenth of the run from its onset."""
    training = simulate(seed, design, kind)
    return any(
        event.kind == kind and abs(event.onset_step - training.onset) <= design.steps / 10
        for event in training.diagnosed().problems
    )


def false_alarm(seed, design, every=1):
    """The first problem of a healthy training that is diagnosed as it runs, or None."""
    training = simulate(seed, design)
    looks = range(every, design.steps + 1, every)
    return next((one for last in looks for one in training.diagnosed(last).problems), None)
