"""Counts and shares in a sentence."""


def plural(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'' if count == 1 else 's'}"


def percent(share: float) -> str:
    """Rounding never turns "nearly all" into all, nor "a few" into none."""
    if 0 < round(share, 9) < 0.01:
        return "under 1%"
    return "over 99%" if 0.99 < round(share, 9) < 1 else f"{abs(share):.0%}"
