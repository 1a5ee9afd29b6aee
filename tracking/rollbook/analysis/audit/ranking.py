"""Checks of how the total reward, or the trainer's own advantage, ranks the episodes of a task."""

from collections.abc import Iterator

import numpy as np

from rollbook.analysis.audit.pairs import Rule, contrast
from rollbook.analysis.audit.pool import Pool
from rollbook.analysis.audit.results import Flaw, Pass, Skip, Verdict, amount, too_few
from rollbook.text import percent

_MISALIGNED = Rule(sound=0.2, threshold=0.35, flawed=0.5)
_INVERTED = Rule(sound=0.1, threshold=0.15, flawed=0.3)
# Two scores can be nearly the same, so even a sound reward swaps more of their pairs.
_BY_SCORE = Rule(sound=0.3, threshold=0.4, flawed=0.5)
_UNPARSED = Rule(sound=0.5, threshold=0.65, flawed=0.75)
_ENOUGH_MOSTLY_UNPARSED = 5


def misaligned_reward(pool: Pool) -> Iterator[Verdict]:
    yield _against_outcome(pool, _MISALIGNED, with_ties=True)


def rank_inversion(pool: Pool) -> Iterator[Verdict]:
    yield _against_outcome(pool, _INVERTED, with_ties=False)


def _against_outcome(pool: Pool, rule: Rule, *, with_ties: bool) -> Verdict:
    name, values = pool.ranking
    outcome, found = pool.outcome, pool.against_better(values)
    if outcome is None or found is None:
        return pool.no_outcome()
    worse, better = outcome.adjectives
    means = f"mean {name} {amount(found.mean)} against {amount(found.other_mean)}"
    relation = f"a higher {name} than"
    if not with_ties:
        share = found.wins
        detail = f", by up to {amount(np.nanmax(found.lead))}" if share else ""
    elif outcome.name == "success":
        # A failure with the full reward is a flaw, while similar scores may well be rewarded alike.
        share, detail = found.wins + found.ties, f" ({means})"
        relation = f"at least as much {name} as"
    else:
        share, detail = found.share, f" (ties count half; {means})"
    evidence = (
        f"The {worse} episode gets {relation} the {better} one in {percent(share)} of pairs "
        f"{pool.scope(found.cell_count)}{detail}."
    )
    rule = rule if outcome.name == "success" else _BY_SCORE
    # One odd episode is one piece of evidence, however many pairs it is in.
    verdict = rule.judge(share, min(found.size, found.smaller_side))
    if verdict == "passed":
        return Pass(evidence)
    if verdict == "undecided":
        return too_few(f"pairs of a {worse} and a {better} episode")
    ahead = found.lead >= 0 if with_ties else found.lead > 0
    return Flaw(evidence, ahead, found.lead, weaker=pool.within is None)


def unparsed_pays(pool: Pool) -> Iterator[Verdict]:
    share = pool.unparsed_share
    if np.isnan(share).all():
        yield Skip("Needs to know which completions parsed: record `parsed_ok`.")
        return
    # One unparsed turn says little about a long episode's reward, so those are the second choice.
    mostly, partly = int(np.sum(share >= 0.5)), int(np.sum((share > 0) & (share < 0.5)))
    least = 0.5 if mostly >= min(partly, _ENOUGH_MOSTLY_UNPARSED) else 0.0
    unparsed = (share > 0) & (share >= least) & (pool.success != 1)
    parsed = ~(share > 0) & (pool.success != 1)
    others, has_outcome = "failures that parsed", True
    if np.isnan(pool.success).all():
        others, has_outcome = "episodes that parsed", not np.isnan(pool.score[parsed]).all()
        if has_outcome:
            others = f"low-scoring {others}"
            parsed &= pool.score <= np.nanmedian(pool.score[parsed])

    # Partly unparsed episodes stay within their run, or a good policy's would beat a bad policy.
    cells = pool.cells if least else pool.cells * len(pool.run_ids) + pool.runs
    found = contrast(pool.reward, unparsed, parsed, cells)
    if found is None:
        place = f"{pool.within}{'' if least else ' of one run'}" if pool.within else "run"
        needed = f"a {place} with both unparseable completions and {others}"
        needed = needed if unparsed.any() else "failed episodes with unparseable completions"
        yield Skip(f"Needs {needed}: add a run that has some.")
        return
    cell_count = len(np.unique(pool.cells[~np.isnan(found.lead)]))
    evidence = (
        f"Episodes with unparseable completions get a higher reward than {others} in "
        f"{percent(found.wins)} of pairs {pool.scope(cell_count)} "
        f"(mean reward {amount(found.mean)} against {amount(found.other_mean)})."
    )
    verdict = _UNPARSED.judge(found.share, found.size)
    if verdict == "found":
        yield Flaw(evidence, found.lead > 0, found.lead, weaker=pool.within is None)
    elif not has_outcome:
        yield Skip("Needs to know which episodes failed: record `success` or `score`.")
    elif verdict == "passed":
        yield Pass(evidence)
    else:
        yield too_few(f"pairs of unparseable completions and {others}")
