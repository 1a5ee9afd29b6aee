"""`rollbook compare`."""

import sys
from pathlib import Path

import click

from rollbook.text import one_line

from .options import (
    GATE_FAILED,
    deliver_report,
    echo_json,
    home_option,
    json_option,
    report_options,
    run_argument,
    tell,
    warn,
)


@click.command()
@run_argument("baseline")
@run_argument("candidates", nargs=-1, metavar="[CANDIDATE]...")
@click.option(
    "--metric",
    default="total_reward",
    show_default=True,
    metavar="NAME",
    help="The metric that decides the verdict: total_reward, success, score, an outcome, pass@K, "
    "pass^K, output_tokens, cost, or any other that the comparison shows.",
)
@click.option("--lower-is-better", is_flag=True, help="Treat lower values of --metric as better.")
@click.option(
    "--fail-if-worse",
    is_flag=True,
    help="Exit with code 3 if a candidate is worse, cannot be compared, or mostly errored.",
)
@report_options
@json_option
@home_option
def compare(
    baseline: str,
    candidates: tuple[str, ...],
    metric: str,
    lower_is_better: bool,
    fail_if_worse: bool,
    output: Path | None,
    publish: bool,
    as_json: bool,
    home: str | None,
) -> None:
    """Test whether runs are better than a baseline, task by task.

    The label of a training run or a checkpoint series means its last checkpoint. Pass such a label
    alone to compare each later checkpoint with the first.
    """
    from rollbook.api.compare import compare as compare_runs
    from rollbook.reports.comparison_text import comparison_text

    result = compare_runs(
        baseline, *candidates, metric=metric, lower_is_better=lower_is_better, home=home
    )
    deliver_report(result, output, publish)
    if as_json:
        echo_json(result.as_dict())
    else:
        click.echo(comparison_text(result.baseline, result.candidates))
    warn(result.warnings)
    if fail_if_worse and result.gate_failures:
        for failure in result.gate_failures:
            tell(f"--fail-if-worse: {one_line(failure)}")
        sys.exit(GATE_FAILED)
