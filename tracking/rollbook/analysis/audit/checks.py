"""Every check, run on a pool of episodes."""

from collections.abc import Callable, Iterable

from rollbook.analysis.audit import ranking, stalls, sums, terms, trend
from rollbook.analysis.audit.pool import Pool
from rollbook.analysis.audit.results import Finding, Kind, Skipped, Verdict

CHECKS: dict[Kind, Callable[[Pool], Iterable[Verdict]]] = {
    "misaligned_reward": ranking.misaligned_reward,
    "rank_inversion": ranking.rank_inversion,
    "suspect_term": terms.suspect_term,
    "farmed_term": terms.farmed_term,
    "unparsed_pays": ranking.unparsed_pays,
    "reward_up_outcome_flat": trend.reward_up_outcome_flat,
    "no_learning_signal": stalls.no_learning_signal,
    "collapse": stalls.collapse,
    "terms_do_not_sum": sums.terms_do_not_sum,
}


def run_checks(pool: Pool) -> list[Verdict]:
    """For each kind: its findings, or else one reason why it was skipped, or else one pass."""
    if not pool.ids.size:
        missing = "No episode has a reward: there are none, or all errored or have no finite one."
        return [Skipped(kind, missing) for kind in CHECKS]
    return [verdict for check in CHECKS.values() for verdict in _settle(list(check(pool)))]


def _settle(verdicts: list[Verdict]) -> list[Verdict]:
    """A check speaks of each term or run, and passes only if all of them do."""
    findings: list[Verdict] = [verdict for verdict in verdicts if isinstance(verdict, Finding)]
    skips: list[Verdict] = [verdict for verdict in verdicts if isinstance(verdict, Skipped)]
    return findings or (skips or verdicts)[:1]
