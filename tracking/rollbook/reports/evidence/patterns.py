"""The chart of what changed in a training's text, beside what else the trainer logged."""

from collections.abc import Sequence

import numpy as np
from matplotlib.figure import Figure

from rollbook.analysis import curves
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.scan import Scan
from rollbook.reports.evidence.pictures import log_curve
from rollbook.reports.figures.by_step import Curve, Panel, Point, curve_sheet
from rollbook.reports.scan_text import pattern_name
from rollbook.results.training import Training

_LOGGED = ("kl", "entropy", "reward_std", "frac_reward_zero_std", "grad_norm", "clip_ratio")


def pattern_key(index: int) -> str:
    return f"pattern-{index}"


def text_changes(training: Training, scan: Scan) -> Figure | None:
    shares = [
        _curve(scan, pattern_name(pattern, 40), pattern.rates, pattern_key(index))
        for index, pattern in enumerate(scan.top_patterns)
    ]
    wide = [Panel("share of episodes", shares, is_rate=True)] if shares else []
    small = []
    if len(scan.steps) > 1:
        small.append(Panel("characters written", [_curve(scan, "length", scan.lengths, None)]))
    for name in _LOGGED:
        if curve := log_curve(training, name):
            small.append(Panel(name, [curve], has_spikes=True))
    if not (wide or small):
        return None
    caption = "Lines pool neighbouring steps, and dots are single steps."
    return curve_sheet(
        (training.run.label, "the model's text during training", caption), wide, small
    )


def _curve(scan: Scan, name: str, values: Sequence[float], key: str | None) -> Curve:
    steps, counts = np.array(scan.steps), np.array(scan.step_counts)
    points = [
        Point(
            round(steps[part].mean()),
            Estimate(float(np.average(values[part], weights=counts[part]))),
            key,
        )
        for part in curves.split_evenly(len(steps), curves.window_size(len(steps)))
    ]
    return Curve(name, points, list(zip(scan.steps, values, strict=True)))
