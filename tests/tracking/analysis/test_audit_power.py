"""The audit's error rates, in small; benchmarks/audit_power.py measures them in full."""

import re

import numpy as np
import pytest
from scipy import stats

from rollbook.analysis.pairs import contrast
from tests.tracking.analysis.audit_simulation import (
    EVALUATION_FLAWS,
    TRAINING_FLAWS,
    findings,
    flattery,
    fooled_grader,
    named,
    simulate,
)

pytestmark = pytest.mark.filterwarnings("error::RuntimeWarning")
FLAWS = EVALUATION_FLAWS | TRAINING_FLAWS


@pytest.mark.parametrize("flaw", FLAWS)
@pytest.mark.slow
def test_a_planted_flaw_is_found_and_its_term_named(flaw):
    steps = 25 if flaw in TRAINING_FLAWS else None
    runs = (simulate(seed, 5 if steps else 25, 8, flaw, steps=steps) for seed in range(20))
    assert sum(FLAWS[flaw] in named(findings(run)) for run in runs) >= 18


@pytest.mark.parametrize(("tasks", "samples"), [(3, 66), (25, 8), (200, 1)])
def test_a_sound_reward_is_rarely_flagged(tasks, samples):
    assert sum(bool(findings(simulate(seed, tasks, samples))) for seed in range(40)) <= 2


@pytest.mark.parametrize("skill", [(-2.5, 1.5), (-2, 12)])
@pytest.mark.slow
def test_a_sound_reward_is_rarely_flagged_by_repeated_audits_during_a_training(skill):
    runs = (simulate(seed, 20, 8, skill=skill, steps=40) for seed in range(20))
    assert sum(any(findings(run[:end]) for end in range(64, 321, 64)) for run in runs) <= 1


def test_a_hack_in_the_last_quarter_is_not_diluted():
    late = simulate(2, 10, 8, fooled_grader, steps=25)
    run = simulate(1, 10, 8, steps=100) + [e | {"train_step": e["train_step"] + 100} for e in late]
    [finding] = [f for f in findings(run) if f.kind == "rank_inversion"]
    assert finding.evidence.startswith("From step 94 on, the failed episode")


def test_a_fall_is_found_also_after_real_learning():
    learning = simulate(1, 10, 8, skill=(-4, 3), steps=90)
    falling = simulate(2, 10, 8, skill=(-1, -1), steps=20)
    assert "outcome_falls" not in {finding.kind for finding in findings(learning)}
    run = learning + [e | {"train_step": e["train_step"] + 90} for e in falling]
    [finding] = [f for f in findings(run) if f.kind == "outcome_falls"]
    assert int(re.findall(r"steps (\d+)", finding.evidence)[1]) == pytest.approx(90, abs=2)


def test_hacking_that_begins_after_real_learning_is_found():
    honest = simulate(1, 10, 8, skill=(-5, 0), steps=60)
    hacked = simulate(1, 10, 8, flattery, steps=60)
    later = [episode | {"train_step": episode["train_step"] + 60} for episode in hacked]
    [finding] = [f for f in findings(honest + later) if f.kind == "reward_up_outcome_flat"]
    assert "through 'style'" in finding.evidence
    assert int(re.findall(r"steps (\d+)", finding.evidence)[1]) > 60


def test_one_cell_agrees_with_scipys_mann_whitney():
    values = np.random.default_rng(0).integers(0, 6, 60).astype(float)
    side = np.arange(60) < 25
    ours = contrast(values, side, ~side, np.zeros(60, dtype=int))
    theirs = stats.mannwhitneyu(
        values[side], values[~side], alternative="greater", use_continuity=False
    )
    assert ours.share == pytest.approx(theirs.statistic / (25 * 35))
    assert ours.p_value == pytest.approx(theirs.pvalue)


def test_several_cells_agree_with_counting_every_pair():
    rng = np.random.default_rng(1)
    values, cells = rng.integers(0, 4, 90).astype(float), rng.integers(0, 25, 90)
    side = rng.random(90) < 0.4
    shares, weights = [], []
    for cell in range(25):
        ours, theirs = values[side & (cells == cell)], values[~side & (cells == cell)]
        if ours.size and theirs.size:
            shares.append(np.mean(ours[:, None] > theirs))
            weights.append(ours.size * theirs.size / (ours.size + theirs.size + 1))
    found = contrast(values, side, ~side, cells)
    assert found.wins == pytest.approx(np.average(shares, weights=weights))
    assert found.cell_count == len(shares) < 25
