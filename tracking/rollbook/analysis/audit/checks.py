"""The list of checks, and how their verdicts become an audit's results.

A check is a function of a `Pool` that yields a verdict for each term or series that it examines.
Its name is the `kind` that the audit reports.
"""

from collections.abc import Callable, Iterable, Iterator

from rollbook.analysis.audit import decline, ranking, sums, terms, trends
from rollbook.analysis.audit.pairs import clearest
from rollbook.analysis.audit.pool import Pool
from rollbook.analysis.audit.results import Finding, Flaw, Passed, Skip, Skipped, Verdict
from rollbook.store.selection import Selection

Check = Callable[[Pool], Iterable[Verdict]]

CHECKS: list[Check] = [
    ranking.misaligned_reward,
    ranking.rank_inversion,
    terms.suspect_term,
    terms.farmed_term,
    ranking.unparsed_pays,
    trends.reward_up_outcome_flat,
    decline.outcome_falls,
    trends.no_learning_signal,
    trends.collapse,
    sums.terms_do_not_sum,
]
_OF_RANKING = (ranking.misaligned_reward, ranking.rank_inversion, terms.suspect_term)
"""These also look at a training's last quarter, since a late hack is diluted over the whole."""
_NO_REWARDS = Skip("Needs episodes that did not error and have a finite reward.")


def run_checks(pool: Pool) -> Iterator[Finding | Passed | Skipped]:
    """For each check: its findings, or else its first reason to skip, or else its first pass."""
    late = pool.last_quarter()
    for check in CHECKS:
        kind, verdicts = check.__name__, list(check(pool)) if pool.ids.size else [_NO_REWARDS]
        found = [_finding(pool, kind, flaw) for flaw in verdicts if isinstance(flaw, Flaw)]
        if late is not None and check in _OF_RANKING:
            found += _late_findings(late, check, {finding.term for finding in found})
        if found:
            yield from found
        elif skips := [verdict for verdict in verdicts if isinstance(verdict, Skip)]:
            yield Skipped(kind, skips[0].text)
        else:
            yield Passed(kind, verdicts[0].text)


def _late_findings(late: Pool, check: Check, known: set[str | None]) -> Iterator[Finding]:
    for flaw in check(late):
        if isinstance(flaw, Flaw) and flaw.term not in known:
            when = f"From step {late.time.min():.0f} on, {flaw.text[0].lower()}{flaw.text[1:]}"
            yield _finding(late, check.__name__, flaw._replace(text=when))


def _finding(pool: Pool, kind: str, flaw: Flaw) -> Finding:
    examples = clearest(pool.ids, flaw.clarity, flaw.episodes, pool.tasks)
    selection = Selection(pool.run_ids, sorted(pool.ids[flaw.episodes].tolist()))
    return Finding(kind, flaw.text, examples, selection.sql(), flaw.term, flaw.weaker, flaw.weights)
