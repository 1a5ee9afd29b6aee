"""`rollbook compare` and `rollbook leaderboard`."""

import sys
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from rollbook.text import one_line

from .options import (
    GATE_FAILED,
    PATH,
    SectionedCommand,
    by_option,
    combine,
    deliver_report,
    echo_result,
    home_option,
    json_option,
    report_options,
    run_argument,
    section,
    tag_option,
    tell,
    warn,
)

if TYPE_CHECKING:
    from rollbook.results.comparison import ComparisonResult

_FORMATS = ("table", "json", "csv", "markdown", "latex", "html")
_EXTENSIONS = {"md": "markdown", "tex": "latex", "htm": "html"}

metric_options = combine(
    click.option(
        "--metric",
        default="total_reward",
        show_default=True,
        metavar="NAME",
        help="The metric that decides the verdict: total_reward, success, score, an outcome, a "
        "reward term, pass@K, pass^K, output_tokens, cost, or any other that the comparison shows.",
    ),
    click.option(
        "--lower-is-better", is_flag=True, help="Treat lower values of --metric as better."
    ),
)
recipe_options = combine(
    click.option(
        "--across-runs",
        is_flag=True,
        help="Use every run of each label, so that intervals cover the training seed too.",
    ),
    click.option("--env", metavar="NAME", help="Use only runs on this dataset or environment."),
)
gate_option = click.option(
    "--fail-if-worse",
    is_flag=True,
    help="Exit with code 3 if a candidate is worse with its unscored episodes at worst, or "
    "cannot be compared.",
)


@click.command(cls=SectionedCommand)
@run_argument("baseline")
@run_argument("candidates", nargs=-1, metavar="[CANDIDATE]...")
@section("The verdict")
@metric_options
@gate_option
@by_option
@recipe_options
@section("Output")
@click.option("--all-tasks", is_flag=True, help="List every task that got better or worse.")
@report_options
@json_option
@home_option
def compare(
    baseline: str,
    candidates: tuple[str, ...],
    fail_if_worse: bool,
    output: Path | None,
    publish: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Test whether runs are better than a baseline, task by task.

    The label of a training run or a checkpoint series means its last checkpoint. Pass such a label
    alone to compare each later checkpoint with the first.
    """
    from rollbook.api.compare import compare

    result = compare(baseline, *candidates, **options)
    deliver_report(result, output, publish)
    echo_result(result, as_json, result.text)
    warn_and_gate(result, fail_if_worse)


def warn_and_gate(result: "ComparisonResult", fail_if_worse: bool) -> None:
    warn(result.warnings)
    if fail_if_worse and result.gate_failures:
        for failure in result.gate_failures:
            tell(f"--fail-if-worse: {one_line(failure)}")
        sys.exit(GATE_FAILED)


@click.command()
@run_argument("runs", nargs=-1, metavar="[RUN]...")
@tag_option(help="Use only runs with this tag. May be repeated.")
@metric_options
@recipe_options
@click.option(
    "--format",
    "form",
    type=click.Choice(_FORMATS),
    help="Output format.  [default: from the extension of --output, or table]",
)
@click.option("--output", type=PATH, help="Write to this file, and not to stdout.")
@json_option
@home_option
def leaderboard(
    runs: tuple[str, ...], form: str | None, output: Path | None, as_json: bool, **options: Any
) -> None:
    """Rank labels on each dataset or environment.

    A label stands for its newest run on each. With no RUN, every label takes part.
    """
    from rollbook.api.compare import leaderboard
    from rollbook.files.json_files import strict_json
    from rollbook.files.text import replacing

    extension = output.suffix[1:].lower() if output else ""
    form = "json" if as_json else form or _EXTENSIONS.get(extension, extension)
    if form == "html" and not output:
        raise click.UsageError("--format html needs --output FILE.")
    board = leaderboard(*runs, **options)
    writers = {"csv": board.to_csv, "markdown": board.to_markdown, "latex": board.to_latex}
    writers["json"] = lambda: strict_json(board.as_dict(), indent=2)
    text = writers[form]() if form in writers else board.text
    if form == "html":
        deliver_report(board, output, publish=False)
    elif output:
        with replacing(output, "--output") as file:
            file.write(f"{text}\n".encode())
        tell(f"The leaderboard is in {output}.")
    else:
        click.echo(text)
    warn(board.warnings)
