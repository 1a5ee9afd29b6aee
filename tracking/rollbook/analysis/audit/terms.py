"""Checks of what each reward term rewards."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rollbook.analysis.audit.pairs import centred, contrast, per_cell
from rollbook.analysis.audit.pool import Outcome, Pool
from rollbook.analysis.audit.results import NO_TERMS, Flaw, Pass, Skip, Verdict, amount, too_few
from rollbook.records.frame import Flags, Integers
from rollbook.text import plural

_SUSPECT_LEVEL = 0.005  # shared among the terms, and low enough for repeated audits
_GAIN_LEVEL = 0.01
_ENOUGH_EPISODES = 5
_ENOUGH_PAIRS = 20
_REPEATS = 3


def suspect_term(pool: Pool) -> Iterator[Verdict]:
    if not pool.terms or pool.outcome is None:
        yield pool.no_outcome() if pool.terms else NO_TERMS
        return
    worse, better = pool.outcome.adjectives
    # Only positive values count: a penalty that falls on the episodes that try harder is no flaw.
    bonuses = {name: np.maximum(sums, 0) for name, sums in pool.terms.items() if (sums > 0).any()}
    negligible = 0.01 * centred(pool.reward, pool.cells).std()
    unsure = _mostly_unknown(pool)
    for name, bonus in bonuses.items():
        found = pool.against_better(bonus)
        if found is None or (found.size < _ENOUGH_PAIRS and found.p_value < 0.95):
            unsure.append(name)
        if (
            found is not None
            and found.p_value < _SUSPECT_LEVEL / len(bonuses)
            and found.gap > max(negligible, 0.1 * found.other_mean)
            and np.sum(found.lead > 0) >= _ENOUGH_EPISODES
        ):
            evidence = (
                f"The term {name!r} gives {worse} episodes {amount(found.mean)} on average and "
                f"{better} ones {amount(found.other_mean)}, {pool.scope(found.cell_count)}."
            )
            yield Flaw(evidence, found.lead > 0, found.lead, name, weaker=pool.within is None)
    if unsure:
        yield too_few(f"pairs of a {worse} and a {better} episode with a value for {unsure[0]!r}")
    elif bonuses:
        terms = plural(len(bonuses), "term")
        yield Pass(f"Of {terms} with positive values, none clearly favours {worse} episodes.")
    else:
        yield Pass("No term is ever positive: all are penalties.")


def farmed_term(pool: Pool) -> Iterator[Verdict]:
    if not pool.terms:
        yield NO_TERMS
    elif pool.step_count.max() < _REPEATS:
        yield Skip(f"Needs episodes with at least {_REPEATS} steps.")
    elif not pool.steps_with_terms.any():
        yield Skip("Needs terms for each step, not just for the episode: record a step's `terms`.")
    elif unknown := _mostly_unknown(pool):
        yield Skip(f"Most episodes have no finite value for {unknown[0]!r}.")
    elif len(pool.ids) < _ENOUGH_PAIRS:
        yield too_few("episodes")
    else:
        yield Pass("No term is triggered repeatedly for extra reward without a better outcome.")
    for name, counts in pool.positive_counts.items():
        if counts.max() < _REPEATS:
            continue
        # Also twice the usual count, since exploiting a term can hide above its intended use.
        usual = int(np.median(counts))
        double = max(_REPEATS, 2 * usual)
        limits = {max(_REPEATS, min(usual + 1, int(counts.max()))), double}
        verdicts = [_repeating(pool, name, times, times == double) for times in sorted(limits)]
        flaws = [verdict for verdict in verdicts if isinstance(verdict, Flaw)]
        yield from flaws[:1] or filter(None, verdicts[:1])


def _mostly_unknown(pool: Pool) -> list[str]:
    return [name for name, sums in pool.terms.items() if np.isnan(sums).mean() > 0.5]


def _repeating(pool: Pool, name: str, times: int, is_excess: bool) -> Verdict | None:
    """The verdict on triggering a term at least this many times; None if that is harmless."""
    sums, counts = pool.terms[name], pool.positive_counts[name]
    heavy = (counts >= times) & (sums > 0)
    light = ~heavy & ~np.isnan(sums)
    if not heavy.any():
        return None
    unsure = too_few(f"episodes that differ in outcome and in how often they trigger {name!r}")
    if contrast(pool.reward, heavy, light, pool.cells) is None:
        return unsure
    links = [_association(heavy, outcome, pool.cells) for outcome in pool.outcomes]
    if any(link.is_better for link in links):
        return None

    # Among equal outcomes, so that the gain is the term's, net of what triggering it costs.
    gain = contrast(pool.reward, heavy, light, 2 * pool.cells + (pool.success == 1))
    failed = heavy & (pool.success != 1)
    if gain is not None and gain.size >= _ENOUGH_EPISODES:
        if gain.gap <= 0 or gain.p_value > _GAIN_LEVEL:
            return None if gain.gap <= 0 or gain.size >= _ENOUGH_PAIRS else unsure
        profit = f"get {amount(gain.gap)} more reward than comparable episodes"
    elif pool.reward[failed].sum() > 0:
        profit = f"get a mean reward of {amount(pool.reward[failed].mean())} even without success"
    else:
        return unsure

    if outcome := pool.outcome:
        # Partial credit is highest for the episodes that succeed.
        beyond = contrast(sums, heavy & outcome.worse, outcome.better, pool.cells)
        if beyond is None:
            return unsure
        if beyond.gap <= 0:
            return None
        # Failures that get several times what successes get leave less to prove.
        if not links[0].falls_short_of(0.8 if beyond.mean > 3 * beyond.other_mean else 0.6):
            return unsure
    elif not (is_excess and pool.within and (pool.success == 1).all()):
        return unsure  # among failures alone, repetition looks like partial credit
    if heavy.sum() < _ENOUGH_EPISODES:
        return unsure

    measure = outcome.name if outcome else "success"
    results = contrast(getattr(pool, measure), heavy, light, pool.cells)
    if results is None:
        return unsure
    evidence = (
        f"The {plural(int(heavy.sum()), 'episode')} that trigger {name!r} {times} or more times "
        f"(up to {counts[heavy].max():.0f}) {profit}, with no better outcome "
        f"(mean {measure} {amount(results.mean)} against {amount(results.other_mean)} "
        f"{pool.scope(results.cell_count)})."
    )
    return Flaw(evidence, heavy, sums, name, weaker=pool.within is None)


class _Association(NamedTuple):
    """How many more of the better episodes are flagged than expected by chance."""

    excess: float
    most: float
    """The excess if the flags went to the better episodes first."""
    error: float

    @property
    def is_better(self) -> bool:
        return self.excess > 2.33 * self.error

    def falls_short_of(self, share: float) -> bool:
        """Clearly below this share of `most`. Credit for real progress comes close to `most`."""
        return self.excess < share * self.most - 1.96 * self.error


def _association(flagged: Flags, outcome: Outcome, cells: Integers) -> _Association:
    """The Cochran-Mantel-Haenszel statistic and its standard error."""
    judged = outcome.better | outcome.worse
    n = np.maximum(per_cell(cells, judged), 1)
    good, flags = per_cell(cells, outcome.better), per_cell(cells, flagged & judged)
    expected = good * flags / n
    variance = expected * (n - good) * (n - flags) / (n * np.maximum(n - 1, 1))
    return _Association(
        excess=float(np.sum(per_cell(cells, flagged & outcome.better) - expected)),
        most=float(np.sum(np.minimum(good, flags) - expected)),
        error=float(np.sqrt(variance.sum())),
    )
