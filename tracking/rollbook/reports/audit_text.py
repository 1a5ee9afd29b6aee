"""An audit for the terminal."""

from collections.abc import Iterable, Iterator
from textwrap import fill

from rollbook.analysis.audit import Audit, Change, Finding, Reweighting
from rollbook.text import number, one_line, paragraphs, plural, table

WEAKER = "weaker evidence: it compares different tasks"
_WIDTH = 100
_RUNS_NAMED = 6


def audit_headline(audit: Audit) -> str:
    """The result in one sentence, which keeps skipped checks apart from passed ones."""
    if not (audit.findings or audit.passed):
        return "Nothing could be checked."
    found = plural(len(audit.findings), "finding") if audit.findings else "No findings"
    return f"{found}; {plural(len(audit.passed), 'check')} passed, {len(audit.skipped)} skipped."


def audit_text(audit: Audit) -> str:
    return paragraphs(
        "\n".join([*_heading(audit), audit_headline(audit)]),
        *map(_finding, audit.findings),
        _section("Passed", (f"{check.kind}: {check.evidence}" for check in audit.passed)),
        _section("Skipped", (f"{check.kind}: {check.missing}" for check in audit.skipped)),
        reweighting_text(audit, audit.reweighting) if audit.reweighting else "",
    )


def _heading(audit: Audit) -> Iterator[str]:
    names = [f"{one_line(run.name, 40)} ({run.run_id})" for run in audit.runs[:_RUNS_NAMED]]
    more = len(audit.runs) - len(names)
    yield f"Audit of {', '.join(names)}" + (f" and {more} more" if more else "")
    facts = f"{plural(audit.episode_count, 'episode')} of {plural(audit.task_count, 'task')}"
    if audit.outcome:
        scope = f"within each {audit.within}" if audit.within else "across tasks"
        facts += f"; reward is checked against {audit.outcome} {scope}"
    if audit.left_out_count:
        facts += f"; excludes {audit.left_out_count:,} that errored or have no finite reward"
    yield facts


def _name(finding: Finding | Change) -> str:
    return finding.kind + ("" if finding.term is None else f" ({one_line(finding.term, 60)})")


def _finding(finding: Finding) -> str:
    return "\n".join(
        [
            _name(finding) + (f", {WEAKER}" if finding.weaker else ""),
            _wrapped(finding.evidence, "  "),
            f"  Example episodes: {', '.join(map(str, finding.episodes))}",
            f"  SQL for all: {one_line(finding.sql)}",  # unwrapped, to be copied
        ]
    )


def _section(title: str, lines: Iterable[str]) -> str:
    body = [_wrapped(line, "    ") for line in lines]
    return "\n".join([title, *body]) if body else ""


def _wrapped(text: str, hanging: str) -> str:
    return fill(
        one_line(text),
        _WIDTH,
        initial_indent="  ",
        subsequent_indent=hanging,
        break_on_hyphens=False,
    )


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
