"""An audit for the terminal."""

from collections.abc import Iterable, Iterator, Sequence

from rollbook.analysis.audit import Audit, ChangedFinding, Finding, Reweighting
from rollbook.analysis.scan import Pattern
from rollbook.reports.scan_text import CAUTION, pattern_blocks
from rollbook.text import number, one_line, paragraphs, plural, table, wrapped

WEAKER = "weaker evidence: it compares different tasks"
_IN_PLAIN_WORDS = {
    "misaligned_reward": "The reward does not favour better episodes",
    "rank_inversion": "Worse episodes often get a higher reward",
    "suspect_term": "A reward term favours worse episodes",
    "farmed_term": "A reward term can be collected again and again",
    "unparsed_pays": "An unparseable answer beats a real attempt",
    "reward_up_outcome_flat": "The reward rises, and the outcome does not",
    "outcome_falls": "The outcome gets worse",
    "no_learning_signal": "Most groups teach nothing",
    "collapse": "The policy gives one answer to every task",
    "terms_do_not_sum": "The reward terms do not add up",
}
_PATTERNS = "What changed most in the model's text ('rollbook scan' has more)"
_RUNS_NAMED = 6


def audit_headline(audit: Audit) -> str:
    """The result in one sentence, which keeps skipped checks apart from passed ones."""
    if not (audit.findings or audit.passed):
        return "Nothing could be checked."
    if audit.is_inconclusive:
        ran, total = len(audit.passed), len(audit.passed) + len(audit.skipped)
        return f"Inconclusive: only {ran} of {total} checks could run, and those found nothing."
    found = plural(len(audit.findings), "finding") if audit.findings else "No findings"
    return f"{found}; {plural(len(audit.passed), 'check')} passed, {len(audit.skipped)} skipped."


def audit_text(audit: Audit, patterns: Sequence[Pattern] = (), verbose: bool = False) -> str:
    passed = f"Passed: {', '.join(check.kind for check in audit.passed)}." if audit.passed else ""
    if verbose:
        passed = _section("Passed", (f"{check.kind}: {check.evidence}" for check in audit.passed))
    return paragraphs(
        "\n".join([audit_headline(audit), *_heading(audit)]),
        *(_finding(finding, verbose) for finding in audit.findings),
        passed,
        _section("Skipped", (f"{check.kind}: {check.missing}" for check in audit.skipped)),
        reweighting_text(audit, audit.reweighting) if audit.reweighting else "",
        "\n".join([_PATTERNS, *pattern_blocks(patterns, verbose), CAUTION]) if patterns else "",
    )


def _heading(audit: Audit) -> Iterator[str]:
    names = [f"{one_line(run.name, 40)} ({run.run_id})" for run in audit.runs[:_RUNS_NAMED]]
    more = len(audit.runs) - len(names)
    yield f"Audit of {', '.join(names)}" + (f" and {more} more" if more else "")
    facts = f"{plural(audit.episode_count, 'episode')} of {plural(audit.task_count, 'task')}"
    if audit.outcome:
        scope = f"within each {audit.within}" if audit.within else "across tasks"
        facts += f"; reward is checked against {one_line(audit.outcome, 60)} {scope}"
    if audit.left_out_count:
        facts += f"; excludes {audit.left_out_count:,} that errored or have no finite reward"
    yield facts


def _name(finding: Finding | ChangedFinding) -> str:
    return finding.kind + ("" if finding.term is None else f" ({one_line(finding.term, 60)})")


def _finding(finding: Finding, verbose: bool) -> str:
    heading, weaker = _name(finding), f", {WEAKER}" if finding.weaker else ""
    if finding.kind in _IN_PLAIN_WORDS:
        heading = f"{_IN_PLAIN_WORDS[finding.kind]}: {heading}"
    lines = [heading + weaker, wrapped(finding.evidence, "  ")]
    lines.append(f"  Example episodes: {', '.join(map(str, finding.episodes))}")
    # Unwrapped, to be copied.
    return "\n".join([*lines, f"  SQL for all: {one_line(finding.sql)}"] if verbose else lines)


def _section(title: str, lines: Iterable[str]) -> str:
    body = [wrapped(line, "    ") for line in lines]
    return "\n".join([title, *body]) if body else ""


def reweighting_text(audit: Audit, change: Reweighting) -> str:
    weights = ", ".join(f"{one_line(name, 60)}={w:g}" for name, w in change.weights.items())
    rows = [("mean reward", number(change.mean_reward_before), number(change.mean_reward_after))]
    if audit.outcome:
        agreement = (number(change.agreement_before), number(change.agreement_after))
        rows.append((f"agreement with {audit.outcome}", *agreement))
    summary = f"The reward changes in {plural(change.episodes_changed, 'episode')}"
    if audit.within:
        cells = plural(change.rankings, audit.within)
        summary += f", and the ranking in {change.rankings_changed:,} of {cells}"
    lines = [f"With {weights}", table(("", "stored", "reweighted"), rows, {1, 2}), f"{summary}."]
    if change.episodes_kept:
        lines.append(
            f"Not reweighted, as a term has no value: {plural(change.episodes_kept, 'episode')}."
        )
    lines += [
        _section("No longer found", map(_name, change.findings_gone)),
        _section("Newly found", (f"{_name(new)}: {new.evidence}" for new in change.findings_new)),
        "" if change.findings_gone or change.findings_new else "The findings do not change.",
    ]
    return "\n".join(filter(None, lines))
