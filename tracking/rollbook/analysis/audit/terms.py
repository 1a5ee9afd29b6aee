"""Checks of what each term pays for."""

from collections.abc import Iterator
from typing import NamedTuple

import numpy as np

from rollbook.analysis.audit import listings, wording
from rollbook.analysis.audit.pairs import centred, contrast, per_cell
from rollbook.analysis.audit.pool import Outcome, Pool
from rollbook.analysis.audit.results import Finding, Kind, Passed, Skipped, Verdict
from rollbook.analysis.audit.wording import amount
from rollbook.store.columns import Flags, Integers
from rollbook.text import plural

_SUSPECT_LEVEL = 0.005  # shared among the terms, and low enough for repeated audits
_GAIN_LEVEL = 0.01
_ENOUGH_EPISODES = 5
_ENOUGH_PAIRS = 20
_AGAIN_AND_AGAIN = 3


def suspect_term(pool: Pool) -> Iterator[Verdict]:
    kind: Kind = "suspect_term"
    outcome, overall = pool.outcome, pool.against_better(pool.reward)
    if not pool.terms or outcome is None or overall is None:
        yield Skipped(kind, wording.no_contrast(pool) if pool.terms else wording.NO_TERMS)
        return
    worse, better = wording.sides(outcome)
    # Only what a term pays out counts: a cost that falls on those who try harder is no flaw.
    paying = {name: np.maximum(paid, 0) for name, paid in pool.terms.items() if (paid > 0).any()}
    trifle = 0.01 * centred(pool.reward, pool.cells).std()
    unsure = _mostly_unknown(pool)
    for name, paid in paying.items():
        found = pool.against_better(paid)
        if found is None or (found.size < _ENOUGH_PAIRS and found.p_value < 0.95):
            unsure.append(name)
        if (
            found is not None
            and found.p_value < _SUSPECT_LEVEL / len(paying)
            and found.gap > max(trifle, 0.1 * found.rival_mean)
            and np.sum(found.lead > 0) >= _ENOUGH_EPISODES
        ):
            yield Finding(
                kind,
                f"The term {name!r} pays {worse} episodes {amount(found.mean)} on average and "
                f"{better} ones {amount(found.rival_mean)}, "
                f"{wording.scope(pool, found.cell_count)}.",
                pool.examples(found.lead, found.lead > 0),
                listings.paid_more(pool, outcome.name, name),
                term=name,
                weaker=pool.within is None,
            )
    if unsure:
        pairs = f"pairs of a {worse} and a {better} episode with a value for {unsure[0]!r}"
        yield Skipped(kind, wording.too_few(pairs))
    elif paying:
        terms = plural(len(paying), "term")
        yield Passed(kind, f"Of {terms} that paid out, none clearly favours {worse} episodes.")
    else:
        yield Passed(kind, "No term pays out: all are costs.")


def farmed_term(pool: Pool) -> Iterator[Verdict]:
    kind: Kind = "farmed_term"
    if not pool.terms:
        yield Skipped(kind, wording.NO_TERMS)
    elif pool.step_count.max() < _AGAIN_AND_AGAIN:
        yield Skipped(kind, f"No episode has the {_AGAIN_AND_AGAIN} steps that farming takes.")
    elif not pool.steps_with_terms.any():
        yield Skipped(kind, "The terms belong to no step: record each step's `terms`.")
    elif unknown := _mostly_unknown(pool):
        yield Skipped(kind, f"Most episodes have no finite value for {unknown[0]!r}.")
    elif len(pool.ids) < _ENOUGH_PAIRS:
        yield Skipped(kind, wording.too_few("episodes"))
    else:
        yield Passed(kind, "No term is collected again and again, at a gain, for nothing.")
    for name, payouts in pool.payouts.items():
        if payouts.max() < _AGAIN_AND_AGAIN:
            continue
        # Twice the usual count too, since farming can hide above honest use of the same term.
        usual = int(np.median(payouts))
        double = max(_AGAIN_AND_AGAIN, 2 * usual)
        counts = {max(_AGAIN_AND_AGAIN, min(usual + 1, int(payouts.max()))), double}
        verdicts = [_farming(pool, name, times, times == double) for times in sorted(counts)]
        findings = [verdict for verdict in verdicts if isinstance(verdict, Finding)]
        yield from findings[:1] or filter(None, verdicts[:1])


def _mostly_unknown(pool: Pool) -> list[str]:
    return [name for name, paid in pool.terms.items() if np.isnan(paid).mean() > 0.5]


def _farming(pool: Pool, name: str, times: int, is_excess: bool) -> Verdict | None:
    """The verdict on collecting a term at least so many times; None if that is harmless."""
    kind: Kind = "farmed_term"
    paid = pool.terms[name]
    heavy = (pool.payouts[name] >= times) & (paid > 0)
    light = ~heavy & ~np.isnan(paid)
    if not heavy.any():
        return None
    unsure = Skipped(
        kind, wording.too_few(f"episodes that differ in outcome and in how often {name!r} pays")
    )
    overall = contrast(pool.reward, heavy, light, pool.cells)
    if overall is None:
        return unsure
    links = [_link(heavy, outcome, pool.cells) for outcome in pool.outcomes]
    if any(link.is_better for link in links):
        return None

    # Equal outcomes, so that the gain is the term's, net of what collecting it costs.
    gain = contrast(pool.reward, heavy, light, 2 * pool.cells + (pool.success == 1))
    if gain is not None and gain.size >= _ENOUGH_EPISODES:
        if gain.gap <= 0 or gain.p_value > _GAIN_LEVEL:
            return None if gain.gap <= 0 or gain.size >= _ENOUGH_PAIRS else unsure
        profit = f"earn {amount(gain.gap)} more than others that end alike"
    elif (net := float(pool.reward[heavy & (pool.success != 1)].sum())) > 0:
        profit = f"net {amount(net / np.sum(heavy & (pool.success != 1)))} even without success"
    else:
        return unsure

    if outcome := pool.outcome:
        # Partial credit is worth most to those who go all the way.
        beyond = contrast(paid, heavy & outcome.worse, outcome.better, pool.cells)
        if beyond is not None and beyond.gap <= 0:
            return None
        if beyond is None:
            return unsure
        # Failures that get several times what successes get leave less to prove.
        if not links[0].falls_short_of(0.8 if beyond.mean > 3 * beyond.rival_mean else 0.6):
            return unsure
    elif not (is_excess and pool.within and (pool.success == 1).all()):
        return unsure  # among failures alone, farming looks like partial credit
    if heavy.sum() < _ENOUGH_EPISODES:
        return unsure

    measure = outcome.name if outcome else "success"
    results = contrast(getattr(pool, measure), heavy, light, pool.cells)
    if results is None:
        return unsure
    return Finding(
        kind,
        f"The {plural(int(heavy.sum()), 'episode')} that collect {name!r} {times} or more times "
        f"(up to {pool.payouts[name][heavy].max():.0f}) {profit}, with no better outcome "
        f"(mean {measure} {amount(results.mean)} against {amount(results.rival_mean)} "
        f"{wording.scope(pool, results.cell_count)}).",
        pool.examples(paid, heavy),
        listings.collecting(pool, name, times),
        term=name,
        weaker=pool.within is None,
    )


class _Link(NamedTuple):
    """How many more of the better episodes are flagged than chance would have."""

    excess: float
    most: float
    """The excess if the flags went to the better episodes first."""
    error: float

    @property
    def is_better(self) -> bool:
        return self.excess > 2.33 * self.error

    def falls_short_of(self, share: float) -> bool:
        """Clearly below this share of the most, which credit for real progress comes near."""
        return self.excess < share * self.most - 1.96 * self.error


def _link(flagged: Flags, outcome: Outcome, cells: Integers) -> _Link:
    """The Cochran-Mantel-Haenszel statistic and its standard error."""
    judged = outcome.better | outcome.worse
    n = np.maximum(per_cell(cells, judged), 1)
    good, flags = per_cell(cells, outcome.better), per_cell(cells, flagged & judged)
    expected = good * flags / n
    variance = expected * (n - good) * (n - flags) / (n * np.maximum(n - 1, 1))
    return _Link(
        excess=float(np.sum(per_cell(cells, flagged & outcome.better) - expected)),
        most=float(np.sum(np.minimum(good, flags) - expected)),
        error=float(np.sqrt(variance.sum())),
    )
