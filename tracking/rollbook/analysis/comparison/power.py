"""What several candidates cost in certainty, and how much data would settle a difference."""

import math
from bisect import bisect_left
from collections.abc import Sequence

from scipy import special

from rollbook.analysis.comparison.formulas import ALPHA

POWER = 0.8
_MOST = 10**9


def holm(p_values: Sequence[float | None]) -> list[float | None]:
    """Holm's step-down adjustment. A test that could not be made is not counted."""
    ranked = sorted((p, index) for index, p in enumerate(p_values) if p is not None)
    adjusted: list[float | None] = [None] * len(p_values)
    highest = 0.0
    for rank, (p_value, index) in enumerate(ranked):
        adjusted[index] = highest = max(highest, min(1.0, p_value * (len(ranked) - rank)))
    return adjusted


def size_needed(effect: float, alpha: float = ALPHA) -> int | None:
    """The fewest observations at which a t test has 80% power, by the noncentral t distribution.

    An infinite `effect` has no spread, and is left to the sign test. None if a billion are too few.
    """
    if math.isinf(effect):
        return math.floor(1 - math.log2(alpha)) + 1

    def is_enough(size: int) -> bool:
        critical = special.stdtrit(size - 1, 1 - alpha / 2)
        # Far out in the tail SciPy gives NaN, where the chance of a miss is nil.
        return not special.nctdtr(size - 1, effect * math.sqrt(size), critical) > 1 - POWER

    # The normal approximation falls a little short, and so bounds the search.
    root = float(special.ndtri(1 - alpha / 2) + special.ndtri(POWER))
    if effect * math.sqrt(_MOST) < root:
        return None
    start = max(2, math.floor((root / effect) ** 2))
    return start + bisect_left(range(start, start + 64), True, key=is_enough)
