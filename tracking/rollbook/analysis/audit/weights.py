"""The weights of a reward's terms: those that fit the reward, and the reward that others give."""

from collections.abc import Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches

import numpy as np

from rollbook.analysis.episode_table import EpisodeTable
from rollbook.errors import InputError
from rollbook.records.episode import TERM_TOLERANCE
from rollbook.records.frame import Floats

STEP_ROUNDING = TERM_TOLERANCE + 1e-10
"""How far a step's terms may be from its reward, with a margin for binary fractions."""
_LARGEST_WEIGHT = 1e12
_NAMES_SHOWN = 8


def slack(table: EpisodeTable) -> Floats:
    """How far rounding can take each episode's terms from its reward."""
    return STEP_ROUNDING * np.maximum(table.step_count, 1) + 1e-12 * np.abs(table.reward)


def unexplained(table: EpisodeTable) -> Floats:
    """Each reward minus its terms; NaN where one of them is unknown."""
    gap = table.reward - np.sum(list(table.terms.values()), axis=0)
    # Where no step has terms, the episode's own either explain the steps' rewards or add to them.
    without_terms = np.where(table.steps_with_terms, 0.0, table.step_total)
    return np.where(np.abs(gap - without_terms) <= slack(table), 0.0, gap)


def fit_weights(table: EpisodeTable, gap: Floats) -> list[dict[str, float]]:
    """Least squares: each single term's weight that fits, or else weights for all terms.

    Where terms move together, as counters do, many weights fit, and a simple set is chosen.
    """
    known = ~np.isnan(gap)
    names = [name for name, sums in table.terms.items() if sums[known].any()]
    if not names:
        return []
    matrix = np.column_stack([table.terms[name][known] for name in names])
    gap, allowed = gap[known], slack(table)[known]

    left_with = {1.0: gap, 0.0: gap + matrix.sum(axis=1)}

    def fit(columns: list[int], others: float = 1.0) -> dict[str, float] | None:
        """Weights for these columns, with the weight `others` for the rest."""
        part, left = matrix[:, columns], left_with[others]
        change, _, rank, _ = np.linalg.lstsq(part, left, rcond=1e-9)
        # With no more episodes than weights, anything fits.
        if rank < len(columns) or np.sum(part.any(axis=1)) <= rank:
            return None
        for decimals in range(1, 10):  # the roundest weights that fit are the likeliest
            rounded: Floats = change.round(decimals)
            if np.all(np.abs(left - part @ rounded) <= 2 * allowed):
                weights = ((others + rounded).round(decimals) + 0.0).tolist()
                fitted = zip((names[column] for column in columns), weights, strict=True)
                return dict.fromkeys(names, others) | dict(fitted)
        return None

    if singles := [weights for column in range(len(names)) if (weights := fit([column]))]:
        return singles
    if weights := fit(list(range(len(names)))):
        return [weights]
    searches = zip(*(_forward_selection(matrix, left) for left in left_with.values()), strict=False)
    for selections in searches:
        for others, columns in zip(left_with, selections, strict=True):
            if weights := fit(columns, others):
                return [weights]
    return []


def _forward_selection(matrix: Floats, target: Floats) -> Iterator[list[int]]:
    """Growing sets of independent columns: each adds the one that explains most of the rest."""
    rest = matrix / np.abs(matrix).max(axis=0)
    least = 1e-9 * np.linalg.norm(rest, axis=0)
    chosen: list[int] = []
    while (usable := (sizes := np.linalg.norm(rest, axis=0)) > least).any():
        gains = np.abs(target @ rest) / np.where(usable, sizes, 1)
        best = int(np.argmax(np.where(usable, gains, -1)))
        direction = rest[:, best] / sizes[best]
        rest = rest - np.outer(direction, direction @ rest)
        chosen = [*chosen, best]
        yield chosen


def reweighted(table: EpisodeTable, weights: Mapping[str, float]) -> EpisodeTable:
    """The reward is NaN where a term is unknown."""
    terms = {name: sums * weights.get(name, 1) for name, sums in table.terms.items()}
    change = np.sum([terms[name] - table.terms[name] for name in weights], axis=0)
    # The stored reward is the base where it is the terms' sum, so that its rounding breaks no tie.
    gap = unexplained(table)
    reward = table.reward - np.where(np.abs(gap) > slack(table), gap, 0) + change
    unknown = np.full_like(reward, np.nan)  # the trainer saw the old weights
    return replace(
        table, reward=reward, advantage=unknown, terms=terms, step_gap=np.zeros_like(reward)
    )


def checked_weight(table: EpisodeTable, name: str, weight: float) -> float:
    if not table.terms or not table.ids.size:
        raise InputError(
            "--reweight: these runs have no reward terms to reweight; remove the option"
        )
    if name not in table.terms:
        nearest = get_close_matches(str(name), list(table.terms), _NAMES_SHOWN, cutoff=0)
        names = ", ".join(map(repr, nearest)) + (", …" if len(table.terms) > _NAMES_SHOWN else "")
        raise InputError(f"--reweight: no episode has the term {name!r}; use one of {names}")
    try:
        if abs(float(weight)) <= _LARGEST_WEIGHT:
            return float(weight)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(
        f"--reweight: the weight of {name!r} is {weight!r:.40}; give a number, such as 0 or 0.5"
    )
