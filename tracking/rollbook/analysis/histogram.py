"""The bins of a histogram."""

import numpy as np

from rollbook.analysis.estimates import varies
from rollbook.records.frame import Floats

_BINS = 16


@np.errstate(all="ignore")
def bin_edges(values: Floats) -> Floats:
    """Round numbers, the last above the highest value. Empty if the values are too extreme."""
    if not (known := values[~np.isnan(values)]).size:
        return np.zeros(0)
    rough = (np.ptp(known) if varies(known) else max(abs(known[0]), 1)) / _BINS
    power = 10 ** np.floor(np.log10(rough))
    width = next((step * power for step in (1, 2, 5) if step * power >= rough), 10 * power)
    if not 1e-300 < width < 1e300:
        return np.zeros(0)
    first, last = np.floor(np.array([known.min(), known.max()]) / width)
    edges = np.array([float(f"{step * width:.15g}") for step in np.arange(first - 1, last + 3)])
    low, high = np.searchsorted(edges, [known.min(), known.max()], side="right")
    return edges[low - 1 : high + 1]
