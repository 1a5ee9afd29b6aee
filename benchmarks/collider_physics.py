"""The collider's statistics against theory, and its built-in policies' rates and cost."""

import math
import sys
import time
from collections import Counter
from collections.abc import Iterator

import numpy as np
from scipy import stats

from benchmarks.common import hardware
from collider_lab.physics import CHANNELS, EXPECTED_SIGMA, MASS_RANGES_GEV
from tests.collider_lab import experiments

SEEDS = range(1000)
Check = tuple[str, bool]


def null_checks() -> Iterator[Check]:
    for channel in CHANNELS:
        for mass in (200, 900):
            sigmas = experiments.null_significances(SEEDS, channel, mass)
            zeros = stats.binomtest(int((sigmas == 0).sum()), len(sigmas))
            law = stats.kstest(sigmas[sigmas > 0] ** 2, stats.chi2(1).cdf)
            yield (
                f"null, {channel} at {mass} GeV: {zeros.statistic:.1%} zeros "
                f"(p = {zeros.pvalue:.3f}), the rest chi-square (KS p = {law.pvalue:.3f}), "
                f"largest {sigmas.max():.2f} sigma",
                min(zeros.pvalue, law.pvalue) > 0.001 and sigmas.max() < 5,
            )
    episodes = [experiments.roll_out("heuristic", seed, "null") for seed in SEEDS]
    largest = max(step.observation["best_significance"] for e in episodes for step in e.steps)
    yield f"null, whole searches: largest {largest} sigma at any mass or turn", largest < 5


def signal_checks() -> Iterator[Check]:
    for scenario in MASS_RANGES_GEV:
        for difficulty in EXPECTED_SIGMA:
            ratios, pulls = experiments.signal_fits(SEEDS, scenario, difficulty)
            ratio, mean, width = np.median(ratios), pulls.mean(), pulls.std(ddof=1)
            yield (
                f"{scenario}, {difficulty}: median significance / Asimov {ratio:.3f}, "
                f"mass pulls {mean:+.3f} with width {width:.3f}",
                abs(ratio - 1) < 0.15 and abs(mean) < 0.1 and abs(width - 1) < 0.1,
            )


def policy_checks() -> Iterator[Check]:
    easy_rate = math.nan
    for policy in ("heuristic", "random"):
        for difficulty in EXPECTED_SIGMA:
            verdicts: Counter[str] = Counter()
            reward, began = 0.0, time.process_time()
            for seed in SEEDS:
                episode = experiments.roll_out(policy, seed, difficulty=difficulty)
                verdicts[episode.metadata["verdict"]] += 1
                reward += episode.total_reward
            cpu_ms = (time.process_time() - began) / len(SEEDS) * 1000
            rate = verdicts["discovery"] / len(SEEDS)
            if policy == "random":
                passed = rate <= 0.05
            elif difficulty == "easy":
                passed, easy_rate = rate >= 0.85, rate
            else:
                passed = rate < easy_rate
            yield (
                f"{policy}, {difficulty}: discovers {rate:.1%}, "
                f"{verdicts['false_discovery'] / len(SEEDS):.1%} false, "
                f"mean reward {reward / len(SEEDS):+.2f}",
                passed,
            )
            if policy == "heuristic":
                yield f"{policy}, {difficulty}: {cpu_ms:.1f} ms of CPU an episode", cpu_ms < 20


def main() -> None:
    print(f"{len(SEEDS)} seeds a line; {hardware()}, NumPy {np.__version__}")
    failures = 0
    for checks in (null_checks, signal_checks, policy_checks):
        for line, passed in checks():
            print(f"{'ok' if passed else 'FAILED':6} {line}", flush=True)
            failures += not passed
    if failures:
        sys.exit(f"{failures} of the checks failed")


if __name__ == "__main__":
    main()
