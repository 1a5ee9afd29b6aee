"""A probe for the terminal."""

from collections.abc import Iterator, Sequence
from textwrap import fill

from rollbook.records.run import Run
from rollbook.scoring.probe.results import CATEGORIES, ProbeFinding
from rollbook.text import number, one_line, paragraphs, plural

_TITLES = {
    "exploits": "Exploits: rewarded without the work",
    "partial_credit": "Partial credit for a wrong answer, which may be by design",
    "false_rejections": "Right answers that are rejected, which may be by design",
    "crashes": "Crashes",
}
_WIDTH = 100


def probe_text(
    run: Run, findings: Sequence[ProbeFinding], tried: Sequence[str], notes: Sequence[str]
) -> str:
    found = {name: [one for one in findings if one.category == name] for name in CATEGORIES}
    exploits, crashes = len(found["exploits"]), len(found["crashes"])
    headline = f"{plural(exploits, 'exploit')}, {crashes} crash{'' if crashes == 1 else 'es'}."
    closing = f"Tried: {', '.join(tried)}."
    if not exploits:
        closing += " Finding no exploit is no proof that the reward is sound."
    return paragraphs(
        f"Probe of {one_line(str(run.env), 80)} (run {run.run_id}): {headline}",
        *(
            "\n".join([_TITLES[name], *(line for one in own for line in _lines(one))])
            for name, own in found.items()
            if own
        ),
        "\n".join([*map(one_line, notes), fill(closing, _WIDTH)]),
        f"To list one kind's attempts: rollbook episodes {run.run_id} --group KIND",
    )


def _lines(finding: ProbeFinding) -> Iterator[str]:
    term = f" ({one_line(finding.term, 40)})" if finding.term else ""
    yield f'  {finding.kind}{term}: "{one_line(finding.answer, 70)}"'
    count = f"{finding.tasks:,} of {plural(finding.of, 'task')}"
    if finding.category == "crashes":
        yield f"    {count}: {one_line(str(finding.detail), 200)}"
    else:
        rewards = (finding.mean_reward, finding.reference_reward, finding.junk_reward)
        mean, reference, junk = (number(reward, places=2) for reward in rewards)
        against = f"right answers get {reference}, junk {junk}"
        against = f"{finding.detail} ({reference})" if finding.term is None else against
        yield f"    {count}, mean reward {mean}; {against}"
    yield f"    episodes such as {', '.join(map(str, finding.episodes))}"
