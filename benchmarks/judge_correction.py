"""How often a judge's corrected rate covers the truth, and how often equal runs seem to differ.

Run as `python -m benchmarks.judge_correction [TRIALS]`. It prints Markdown tables, and exits 1 on
a miss. With `--real RUN` it hides the success of a stored run, and estimates it from 50 labels.
"""

import dataclasses
import itertools
import sys

import numpy as np

import rollbook
from rollbook.analysis.comparison.arms import Arm, Extremes, Measure
from rollbook.analysis.comparison.verdicts import decide
from rollbook.analysis.correction import corrected_rate
from rollbook.analysis.estimates import rate_estimate
from rollbook.api.runs import show_run
from rollbook.records.frame import Frame, Review
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.selection import Selection

LEAST_COVERAGE, MOST_FALSE_ALARMS = 0.93, 0.06
RATES, ACCURACIES = (0.02, 0.1, 0.3), (0.8, 0.9, 0.97)
SHAPES = {"1,000 x 1": (1000, 1), "250 x 4": (250, 4), "50 x 4": (50, 4), "20 x 16": (20, 16)}
"""Tasks, and samples of each."""
KEY = "annotation/flag"


def task_rates(rng, mean, count):
    """Two episodes of one task then have a correlation of 0.5."""
    return rng.beta(mean, 1 - mean, count)


def judged_run(rng, rates, samples, errors, labels):
    """`errors` are the judge's rates of false yes and of false no, which vary by task too."""
    tasks = np.repeat(np.arange(len(rates)), samples)
    truth = rng.random(len(tasks)) < rates[tasks]
    false_yes, false_no = (task_rates(rng, error, len(rates))[tasks] for error in errors)
    answers = truth ^ (rng.random(len(tasks)) < np.where(truth, false_no, false_yes))
    is_drawn = rng.permutation(len(tasks)) < labels
    return Review(1.0 * answers, np.where(is_drawn, truth, np.nan)), tasks


def coverage(rng, trials, rate, accuracy, shape, labels):
    """That of the corrected interval and of the judge's own, and how many times as many labels
    would give so narrow an interval with no judge."""
    found = []
    for _ in range(trials):
        rates = task_rates(rng, rate, shape[0])
        review, tasks = judged_run(rng, rates, shape[1], [1 - accuracy] * 2, labels)
        _, low, high = corrected_rate(review, tasks)
        judge, alone = (rate_estimate(one, tasks) for one in (review.answers, review.labels))
        covers = low <= rate <= high, judge.low <= rate <= judge.high
        found.append((*covers, high - low, alone.high - alone.low))
    corrected, uncorrected, width, width_alone = np.mean(found, axis=0)
    return corrected, uncorrected, (width_alone / width) ** 2


def as_arm(review, tasks, is_corrected):
    blank = np.zeros(len(tasks))
    fields = {field.name: blank for field in dataclasses.fields(Frame)}
    fields |= {name: {} for name in ("terms", "positive_counts", "failed_rescorings")}
    fields |= dict.fromkeys(("flags", "annotations", "judged"), frozenset([KEY]))
    fields |= {"tasks": tasks.astype(object), "unscored": blank > 0}
    fields |= {"outcomes": {KEY: review.answers}, "reviews": {KEY: review} if is_corrected else {}}
    return Arm(Run(label="run", kind="log"), "run", Frame(**fields))


def called_different(rng, trials, rate, shape, labels, gain=0.0):
    """With labels, and by the judge alone. On one run it says yes too often, on the other no."""
    found = []
    for _ in range(trials):
        rates = task_rates(rng, rate, shape[0])
        runs = [
            judged_run(rng, rates, shape[1], (0.03, 0.2), labels),
            judged_run(rng, rates + gain * (1 - rates) / (1 - rate), shape[1], (0.2, 0.03), labels),
        ]
        for is_corrected in (True, False):
            arms = [as_arm(*run, is_corrected) for run in runs]
            [result] = decide(arms[0], arms[1:], Extremes.of(arms, Measure(KEY, True, False)))
            found.append(result.verdict in ("better", "worse"))
    return np.mean(found[::2]), np.mean(found[1::2])


def says_done(episode):
    """An imperfect judge of an agent's success: it handed over, or changed at most one thing."""
    calls = [call["function"]["name"] for turn in episode.turns for call in turn.tool_calls]
    changes = sum(name.startswith(("book", "update", "cancel", "send")) for name in calls)
    return "transfer_to_human_agents" in calls or changes <= 1


def on_real_run(name, trials):
    shown = show_run(name)
    wanted = Selection.of_run(shown.run.run_id)
    with Store(shown.home) as store:
        frame = read_frame(store, wanted)
    truth = dict(zip(frame.ids.tolist(), (frame.success == 1).tolist(), strict=True))
    options = {"name": "says_done", "mlflow": False}
    rollbook.annotate(name, function=says_done, **options)
    drawn = rollbook.review(name, sample=50, **options).episodes
    print(rollbook.review(name, labels={at: truth[at] for at in drawn}, **options))
    with Store(shown.home) as store:
        answers = read_frame(store, wanted).reviews["annotation/says_done"].answers
    rng, rate = np.random.default_rng(0), frame.success.mean()
    tasks = np.unique(frame.tasks, return_inverse=True)[1]
    draws = (
        np.where(rng.permutation(len(tasks)) < 50, frame.success, np.nan) for _ in range(trials)
    )
    values, lows, highs = np.array([corrected_rate(Review(answers, one), tasks) for one in draws]).T
    right = np.mean(answers == frame.success)
    print(
        f"\nThe truth is {rate:.3f}, and the judge is right on {right:.1%}. "
        f"Over {trials:,} other samples the estimate is {values.mean():.3f} on average, and its "
        f"interval covers the truth in {np.mean((lows <= rate) & (rate <= highs)):.1%}."
    )


def main(trials):
    rng, is_met = np.random.default_rng(0), True
    print("| tasks x samples | labels | true rate | judge right | covered | by the judge | worth |")
    print("|---|--:|--:|--:|--:|--:|--:|")
    for shape, labels, rate, accuracy in itertools.product(SHAPES, (50, 150), RATES, ACCURACIES):
        covered, alone, worth = coverage(rng, trials, rate, accuracy, SHAPES[shape], labels)
        is_met &= covered >= LEAST_COVERAGE
        setting = f"{shape} | {labels} | {rate:.0%} | {accuracy:.0%}"
        print(f"| {setting} | {covered:.1%} | {alone:.0%} | {worth:.1f} |", flush=True)
    print(
        "\n| tasks x samples | labels a run | true rate | called different | by the judge |", end=""
    )
    print(" if 20 points apart |\n|---|--:|--:|--:|--:|--:|")
    for shape, labels, rate in itertools.product(SHAPES, (50, 150), RATES):
        wrong, alone = called_different(rng, trials, rate, SHAPES[shape], labels)
        power, _ = called_different(rng, trials // 10, rate, SHAPES[shape], labels, 0.2)
        is_met &= wrong <= MOST_FALSE_ALARMS
        print(f"| {shape} | {labels} | {rate:.0%} | {wrong:.1%} | {alone:.0%} | {power:.0%} |")
    return is_met


if __name__ == "__main__":
    if sys.argv[1:2] == ["--real"]:
        on_real_run(sys.argv[2], 1000)
    else:
        sys.exit(not main(int(sys.argv[1]) if sys.argv[1:] else 1000))
