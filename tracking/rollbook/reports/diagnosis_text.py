"""A diagnosis, an audit and a scan as text."""

from collections.abc import Iterable, Iterator, Sequence
from textwrap import fill

from rollbook.analysis.audit import Audit, ChangedFinding, Finding, Reweighting
from rollbook.analysis.diagnosis import KINDS, Diagnosis, Event, SmoothCurve
from rollbook.analysis.diagnosis.checks import shown
from rollbook.analysis.scan import Pattern, Scan
from rollbook.text import number, one_line, paragraphs, plural, table, wrapped

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH, _PATTERNS_SHOWN = 100, 3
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
NO_PATTERN = "No phrase, tool call or length rose or fell by 10 points or more, beyond chance."
CAUTION = "A pattern is an observation: read its episodes to tell learning from reward hacking."


def diagnosis_headline(diagnosis: Diagnosis) -> str:
    """The result in one sentence, which says how much was checked if nothing was found."""
    problems, checked = len(diagnosis.problems), len(diagnosis.checked_kinds)
    notes = len(diagnosis.events) - problems
    with_notes = f", and {plural(notes, 'note')}" if notes else ""
    if problems:
        return f"{plural(problems, 'problem')}{with_notes}."
    if not checked:
        return "Nothing could be checked."
    if checked < len(KINDS) / 2:
        return (
            f"Only {checked} of {len(KINDS)} checks could run. They found no problem{with_notes}."
        )
    return f"No problem in the {checked} of {len(KINDS)} checks that could run{with_notes}."


def diagnosis_text(diagnosis: Diagnosis, verbose: bool = False) -> str:
    heading = f"Diagnosis of {one_line(diagnosis.label, 40)} ({diagnosis.run_id})"
    if diagnosis.last_step is not None:
        heading += f", steps {diagnosis.first_step:,} to {diagnosis.last_step:,}"
    if diagnosis.status == "running":
        heading += ", still running"
    patterns = list(diagnosis.patterns)
    if not verbose:
        told = "".join(event.sentence for event in diagnosis.events)
        patterns = [one for one in patterns[:_PATTERNS_SHOWN] if one.name() not in told]
    blocks = pattern_blocks(patterns, verbose)
    problems_first = sorted(diagnosis.events, key=lambda event: event.severity != "problem")
    has_first = bool(patterns) and patterns[0] is diagnosis.patterns[0]
    changed = "What changed most" if has_first else "What else changed"
    return paragraphs(
        f"{heading}\n{diagnosis_headline(diagnosis)}",
        *(_event(event, verbose) for event in problems_first),
        curves_text(diagnosis),
        "\n".join([f"{changed} in the model's text", *blocks]) if blocks else "",
        fill(one_line(str(diagnosis.best_checkpoint or "")), _WIDTH),
        _unchecked(diagnosis, verbose or len(diagnosis.checked_kinds) < len(KINDS) / 2),
    )


def _unchecked(diagnosis: Diagnosis, with_reasons: bool) -> str:
    lines = [
        f"{', '.join(one.kinds)}: {one.reason}" if one.kinds else one.reason
        for one in diagnosis.not_checked
        if with_reasons or not one.kinds
    ]
    kinds = [kind for one in diagnosis.not_checked for kind in one.kinds]
    if with_reasons or not kinds:
        return _section("Not checked", lines)
    return "\n".join(
        fill(one_line(line), _WIDTH) for line in [_named("Not checked", kinds), *lines]
    )


def _named(title: str, kinds: Iterable[str]) -> str:
    return f"{title}: {', '.join(kinds)}. --verbose says why."


def overview_text(diagnosis: Diagnosis) -> str:
    """What `show` leads with: the curves, and a line for each problem."""
    problems = [wrapped(f"{one.kind}: {one.sentence}", "    ") for one in diagnosis.problems]
    more = f"'rollbook diagnose {diagnosis.run_id}' also reads the text, and says what to try."
    return paragraphs(
        curves_text(diagnosis), "\n".join([diagnosis_headline(diagnosis), *problems, more])
    )


def curves_text(diagnosis: Diagnosis) -> str:
    rows = [
        (
            one_line(curve.metric, 40),
            shown(curve.metric, curve.values[0]),
            _sparkline(curve),
            shown(curve.metric, curve.values[-1]),
        )
        for curve in diagnosis.curves
    ]
    gaps = (
        f"{one_line(curve.metric, 60)}: no verdict on {plural(count, 'episode')}, "
        "which may explain a trend."
        for curve in diagnosis.curves
        if (count := curve.no_verdict_count)
    )
    header = ("metric", "at first", "curve", "lately")
    return paragraphs(table(header, rows, {1, 3}), "\n".join(gaps)) if rows else ""


def _sparkline(curve: SmoothCurve) -> str:
    """Its height spans at least a third of the values' size, so that noise looks flat."""
    low, high = min(curve.values), max(curve.values)
    span = max(high - low, max(abs(low), abs(high)) / 3) or 1
    return "".join(_BARS[round((value - low) / span * (len(_BARS) - 1))] for value in curve.values)


def _event(event: Event, verbose: bool) -> str:
    lines = [f"Step {event.onset_step:,}: {event.kind} ({event.severity})", wrapped(event.sentence)]
    if event.severity == "problem" or event.kind == "rewarded_pattern" or verbose:
        lines.append(wrapped(f"Try: {event.advice}"))
    if event.episodes:
        examples = ", ".join(map(str, event.episodes))
        lines.append(f"  {plural(event.episode_count, 'episode')}, such as {examples}")
    if verbose and event.sql:
        lines.append(f"  SQL for all: {one_line(event.sql)}")  # unwrapped, to be copied
    return "\n".join(lines)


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
    skipped = _section("Skipped", (f"{check.kind}: {check.missing}" for check in audit.skipped))
    if audit.skipped and audit.passed and not (verbose or audit.is_inconclusive):
        skipped = fill(_named("Skipped", (check.kind for check in audit.skipped)), _WIDTH)
    if verbose:
        passed = _section("Passed", (f"{check.kind}: {check.evidence}" for check in audit.passed))
    return paragraphs(
        "\n".join([audit_headline(audit), *_audit_heading(audit)]),
        *(_finding(finding, verbose) for finding in audit.findings),
        passed if verbose else fill(passed, _WIDTH),
        skipped,
        reweighting_text(audit, audit.reweighting) if audit.reweighting else "",
        "\n".join([_PATTERNS, *pattern_blocks(patterns, verbose), CAUTION]) if patterns else "",
    )


def _audit_heading(audit: Audit) -> Iterator[str]:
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


def scan_text(scan: Scan, verbose: bool = False) -> str:
    blocks = pattern_blocks(scan.patterns, verbose)
    heading = "\n".join([*_scan_heading(scan), scan_headline(scan)])
    return paragraphs(heading, *blocks, "\n".join([*scan.notes, *([CAUTION] if blocks else [])]))


def pattern_blocks(patterns: Sequence[Pattern], verbose: bool = False) -> list[str]:
    return [
        "\n    ".join([f"{place:>2}. {pattern.name()}", *_pattern_lines(pattern, verbose)])
        for place, pattern in enumerate(patterns, 1)
    ]


def scan_headline(scan: Scan) -> str:
    if scan.skipped or not scan.patterns:
        return one_line(scan.skipped or NO_PATTERN)
    rising = sum(pattern.direction == "rising" for pattern in scan.patterns)
    falling = len(scan.patterns) - rising
    return f"{plural(len(scan.patterns), 'pattern')}: {rising} rising, {falling} falling."


def _scan_heading(scan: Scan) -> Iterator[str]:
    names = [f"{one_line(run.name, 40)} ({run.run_id})" for run in scan.runs]
    yield f"Scan of {' to '.join(dict.fromkeys([names[0], names[-1]]))}"
    if not scan.steps:
        return
    facts = plural(scan.episode_count, "episode")
    if scan.along != "run" and len(scan.steps) > 1:
        count = plural(len(scan.steps), "step" if scan.along == "train_step" else "checkpoint")
        facts += f" over {count}, from step {scan.steps[0]} to {scan.steps[-1]}"
    if scan.left_out_count:
        facts += f"; excludes {scan.left_out_count:,} that errored or have no text or no step"
    yield facts


def _pattern_lines(pattern: Pattern, verbose: bool) -> Iterator[str]:
    yield pattern.change
    if effects := "; ".join(pattern.effects):
        yield effects
    if pattern.related:
        yield "comes with " + ", ".join(f'"{one_line(text, 60)}"' for text in pattern.related[:3])
    examples = ", ".join(map(str, pattern.episodes))
    yield f"{plural(pattern.episode_count, 'episode')}, such as {examples}"
    if verbose:
        yield f"episode {pattern.episodes[0]}: {one_line(pattern.excerpt)}"
        yield f"SQL for all: {one_line(pattern.sql)}"
