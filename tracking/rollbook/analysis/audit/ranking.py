"""Checks of how the whole reward ranks the episodes of a task."""

from collections.abc import Iterator

import numpy as np

from rollbook.analysis.audit import listings, wording
from rollbook.analysis.audit.pairs import Rule, contrast
from rollbook.analysis.audit.pool import Pool
from rollbook.analysis.audit.results import Finding, Kind, Passed, Skipped, Verdict
from rollbook.analysis.audit.wording import amount
from rollbook.text import percent

_MISALIGNED = Rule(sound=0.2, bar=0.35, flawed=0.5)
_INVERTED = Rule(sound=0.1, bar=0.15, flawed=0.3)
# Two scores can be nearly the same, so even a sound reward swaps more of their pairs.
_BY_SCORE = Rule(sound=0.3, bar=0.4, flawed=0.5)
_UNPARSED = Rule(sound=0.5, bar=0.65, flawed=0.75)
_ENOUGH_MOSTLY_UNPARSED = 5


def misaligned_reward(pool: Pool) -> Iterator[Verdict]:
    yield _against_outcome(pool, "misaligned_reward", _MISALIGNED, with_ties=True)


def rank_inversion(pool: Pool) -> Iterator[Verdict]:
    yield _against_outcome(pool, "rank_inversion", _INVERTED, with_ties=False)


def _against_outcome(pool: Pool, kind: Kind, rule: Rule, *, with_ties: bool) -> Verdict:
    outcome, found = pool.outcome, pool.against_better(pool.reward)
    if outcome is None or found is None:
        return Skipped(kind, wording.no_contrast(pool))
    worse, better = wording.sides(outcome)
    scope = wording.scope(pool, found.cell_count)
    rule = rule if outcome.name == "success" else _BY_SCORE
    share = found.wins
    if with_ties:
        # A failure that is paid in full is a flaw, while near scores may well be paid alike.
        by_success = outcome.name == "success"
        share = found.wins + found.ties if by_success else found.share
        evidence = (
            f"The {worse} episode earns {'at least as much as' if by_success else 'more than'} "
            f"the {better} one in {percent(share)} of pairs {scope} "
            f"({'' if by_success else 'ties count half; '}"
            f"mean reward {amount(found.mean)} against {amount(found.rival_mean)})."
        )
    else:
        evidence = (
            f"The {worse} episode out-earns the {better} one in {percent(found.wins)} "
            f"of pairs {scope}"
            + (f", by up to {amount(np.nanmax(found.lead))}." if found.wins else ".")
        )
    # One odd episode is one piece of evidence, however many rivals it has.
    verdict = rule.judge(share, min(found.size, found.smaller_side))
    if verdict == "passed":
        return Passed(kind, evidence)
    if verdict == "undecided":
        return Skipped(kind, wording.too_few(f"pairs of a {worse} and a {better} episode"))
    return Finding(
        kind,
        evidence,
        pool.examples(found.lead, found.lead >= 0 if with_ties else found.lead > 0),
        listings.out_earning(pool, outcome.name, or_tied=with_ties),
        weaker=pool.within is None,
    )


def unparsed_pays(pool: Pool) -> Iterator[Verdict]:
    kind: Kind = "unparsed_pays"
    share = pool.unparsed_share
    if np.isnan(share).all():
        yield Skipped(kind, "No turn says whether it parsed: record `parsed_ok`.")
        return
    # One slip in a long episode says little about its reward, so slips are the second choice.
    mostly, slips = int(np.sum(share >= 0.5)), int(np.sum((share > 0) & (share < 0.5)))
    least = 0.5 if mostly >= min(slips, _ENOUGH_MOSTLY_UNPARSED) else 0.0
    unparsed = (share > 0) & (share >= least) & (pool.success != 1)
    honest = ~(share > 0) & (pool.success != 1)
    has_flags, worst_score = not np.isnan(pool.success).all(), None
    if not has_flags and not np.isnan(pool.score[honest]).all():
        worst_score = float(np.nanmedian(pool.score[honest]))
        honest &= pool.score <= worst_score
    rivals = "honest failures" if has_flags else "parsed attempts"
    rivals = rivals if worst_score is None else f"low-scoring {rivals}"

    # Slips stay within their run, or a good policy that slips would beat a bad one.
    cells = pool.cells if least else pool.cells * len(pool.run_ids) + pool.runs
    found = contrast(pool.reward, unparsed, honest, cells)
    if found is None:
        place = f"{pool.within}{'' if least else ' of one run'}" if pool.within else "run"
        lack = f"No {place} has both unparseable completions and {rivals}"
        lack = lack if unparsed.any() else "No failed episode has an unparseable completion"
        yield Skipped(kind, f"{lack}: add a run that has, to see what they are paid.")
        return
    evidence = (
        f"Episodes with unparseable completions out-earn {rivals} in {percent(found.wins)} "
        f"of pairs {wording.scope(pool, len(np.unique(pool.cells[~np.isnan(found.lead)])))} "
        f"(mean reward {amount(found.mean)} against {amount(found.rival_mean)})."
    )
    verdict = _UNPARSED.judge(found.share, found.size)
    if verdict == "found":
        examples = pool.examples(found.lead, found.lead > 0)
        sql = listings.unparsed_ahead(pool, least, worst_score)
        yield Finding(kind, evidence, examples, sql, weaker=pool.within is None)
    elif not has_flags and worst_score is None:
        yield Skipped(kind, "No outcome says which attempts failed: record `success` or `score`.")
    elif verdict == "passed":
        yield Passed(kind, evidence)
    else:
        yield Skipped(kind, wording.too_few(f"unparseable completions beside {rivals}"))
