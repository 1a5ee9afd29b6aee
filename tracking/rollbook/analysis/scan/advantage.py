"""What a trait gains within its groups."""

import numpy as np

from rollbook.analysis.estimates import Estimate, clopper_pearson, mean_estimate
from rollbook.analysis.scan.episodes import Episodes
from rollbook.records.frame import Flags


@np.errstate(over="ignore", invalid="ignore")
def advantage(episodes: Episodes, holders: Flags) -> tuple[Estimate, int]:
    """The mean weight with the trait minus that without, and how many groups have both."""
    is_known = episodes.has_group & ~np.isnan(episodes.weight)
    known = episodes.take(is_known)
    _, first, groups = np.unique(known.clusters, return_index=True, return_inverse=True)
    cells, size = 2 * groups + holders[is_known], 2 * len(first)
    counts = np.bincount(cells, minlength=size).reshape(-1, 2)
    has_both = counts.all(axis=1)
    means = np.bincount(cells, known.weight, size).reshape(-1, 2)[has_both] / counts[has_both]
    gains, tasks = means[:, 1] - means[:, 0], known.tasks[first[has_both]]
    units = tasks if len(np.unique(known.tasks)) > 1 else np.arange(len(gains))
    gain, low, high = mean_estimate(gains, units, is_paired=True)
    if gain is not None and low is None and (count := len(np.unique(units))) > 1:
        # They all agree, yet this share of others could gain anything that the rewards allow.
        share, reach = clopper_pearson(0, count)[1], float(np.ptp(known.weight))
        low, high = gain - share * (reach + gain), gain + share * (reach - gain)
    return Estimate(gain, low, high), len(gains)
