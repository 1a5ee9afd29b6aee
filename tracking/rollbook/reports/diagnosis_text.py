"""A diagnosis for the terminal."""

from textwrap import fill

from rollbook.analysis.diagnosis import KINDS, Diagnosis, Event, SmoothCurve
from rollbook.analysis.diagnosis.checks import shown
from rollbook.reports.scan_text import pattern_blocks
from rollbook.text import one_line, paragraphs, plural, table, wrapped

_BARS = "▁▂▃▄▅▆▇█"
_WIDTH, _PATTERNS_SHOWN = 100, 3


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
    patterns = pattern_blocks(diagnosis.patterns[: None if verbose else _PATTERNS_SHOWN], verbose)
    unchecked = [
        wrapped(f"{', '.join(one.kinds)}: {one.reason}" if one.kinds else one.reason, "    ")
        for one in diagnosis.not_checked
    ]
    return paragraphs(
        f"{heading}\n{diagnosis_headline(diagnosis)}",
        *(_event(event, verbose) for event in diagnosis.events),
        curves_text(diagnosis),
        "\n".join(["What changed most in the model's text", *patterns]) if patterns else "",
        fill(one_line(str(diagnosis.best_checkpoint or "")), _WIDTH),
        "\n".join(["Not checked", *unchecked]) if unchecked else "",
    )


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
    return table(("metric", "at first", "curve", "lately"), rows, {1, 3}) if rows else ""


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
