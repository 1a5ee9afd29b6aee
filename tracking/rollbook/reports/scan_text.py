"""A scan for the terminal."""

from collections.abc import Iterator, Sequence

from rollbook.analysis.scan import Pattern, Scan
from rollbook.text import one_line, paragraphs, plural

NO_PATTERN = "No phrase, tool call or length rose or fell by 10 points or more, beyond chance."
CAUTION = "A pattern is an observation: read its episodes to tell learning from reward hacking."


def scan_text(scan: Scan, verbose: bool = False) -> str:
    blocks = pattern_blocks(scan.patterns, verbose)
    heading = "\n".join([*_heading(scan), scan_headline(scan)])
    return paragraphs(heading, *blocks, "\n".join([*scan.notes, *([CAUTION] if blocks else [])]))


def pattern_blocks(patterns: Sequence[Pattern], verbose: bool = False) -> list[str]:
    return [
        "\n    ".join([f"{place:>2}. {pattern.name()}", *_details(pattern, verbose)])
        for place, pattern in enumerate(patterns, 1)
    ]


def scan_headline(scan: Scan) -> str:
    if scan.skipped or not scan.patterns:
        return one_line(scan.skipped or NO_PATTERN)
    rising = sum(pattern.direction == "rising" for pattern in scan.patterns)
    falling = len(scan.patterns) - rising
    return f"{plural(len(scan.patterns), 'pattern')}: {rising} rising, {falling} falling."


def _heading(scan: Scan) -> Iterator[str]:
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


def _details(pattern: Pattern, verbose: bool) -> Iterator[str]:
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
