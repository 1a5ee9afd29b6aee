"""Commands that look for what is wrong: `diagnose`, `audit`, `scan` and `probe`."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from .options import (
    GATE_FAILED,
    SectionedCommand,
    base_url_option,
    column_options,
    complete_run,
    dataset_option,
    deliver_report,
    echo_result,
    env_arg_option,
    env_option,
    home_option,
    json_option,
    judge_options,
    max_steps_option,
    mlflow_option,
    mode_option,
    report_options,
    reward_option,
    run_argument,
    section,
    success_option,
    task_options,
    warn,
)


@click.command()
@run_argument("run")
@click.option(
    "--verbose",
    is_flag=True,
    help="Show each event's SQL, every pattern, and why checks could not run.",
)
@json_option
@home_option
def diagnose(run: str, verbose: bool, as_json: bool, home: str | None) -> None:
    """Tell what went wrong in a training, when, and what to try.

    RUN is a training with rollouts, a log of metrics alone, or a checkpoint series. It may still
    be running.
    """
    from rollbook.api.diagnose import diagnose as run_diagnose
    from rollbook.reports.diagnosis_text import diagnosis_text

    result = run_diagnose(run, home=home)
    warn(result.warnings)
    echo_result(result, as_json, diagnosis_text(result, verbose))


def _weights(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, float]:
    weights: dict[str, float] = {}
    for item in given:
        term, equals, weight = item.rpartition("=")
        if term in weights:
            raise click.BadParameter(f"{term!r} is given twice: keep one.")
        try:
            weights[term] = float(weight if equals else "")
        except ValueError:
            raise click.BadParameter(f"{item!r} is not TERM=WEIGHT, such as format=0.2.") from None
    return weights


@click.command()
@run_argument("runs", metavar="RUN...", nargs=-1, required=True)
@click.option(
    "--reweight",
    metavar="TERM=WEIGHT",
    multiple=True,
    callback=_weights,
    help="Show the effect of multiplying a reward term by WEIGHT. Repeatable.",
)
@click.option(
    "--outcome",
    metavar="NAME",
    help="Check against this outcome or annotation, in place of success and score.",
)
@click.option("--lower-is-better", is_flag=True, help="For --outcome: false, or less, is better.")
@click.option("--verbose", is_flag=True, help="Show each finding's SQL, and what each check saw.")
@click.option("--fail-on-finding", is_flag=True, help="Exit with code 3 if there is any finding.")
@report_options
@json_option
@home_option
def audit(
    runs: tuple[str, ...],
    verbose: bool,
    fail_on_finding: bool,
    output: Path | None,
    publish: bool,
    as_json: bool,
    **options: Any,
) -> None:
    """Check a reward for flaws, such as favouring failed episodes.

    Several runs are audited together, pooled by task. A training run or a checkpoint series
    includes all its checkpoints.
    """
    from rollbook.api.diagnose import audit as run_audit
    from rollbook.reports.diagnosis_text import audit_text

    result = run_audit(*runs, **options)
    warn(result.warnings)
    deliver_report(result, output, publish)
    echo_result(result, as_json, audit_text(result, result.patterns, verbose))
    if fail_on_finding and result.findings:
        sys.exit(GATE_FAILED)


@click.command()
@run_argument("run")
@run_argument("other", required=False)
@click.option("--verbose", is_flag=True, help="Show an excerpt and the SQL of each pattern.")
@click.option("--save", is_flag=True, help="Keep each pattern as an annotation.")
@json_option
@mlflow_option
@home_option
def scan(run: str, other: str | None, verbose: bool, as_json: bool, **options: Any) -> None:
    """Find the phrases, tool calls and lengths that rose or fell.

    A training is scanned along its steps, and a checkpoint series along its checkpoints. With two
    runs, the change is from RUN to OTHER. It needs no labels and no model.
    """
    from rollbook.api.diagnose import scan as run_scan
    from rollbook.reports.diagnosis_text import scan_text

    result = run_scan(run, other, **options)
    warn(result.warnings)
    echo_result(result, as_json, scan_text(result, verbose))


@click.command(cls=SectionedCommand)
@section("A dataset and its reward")
@dataset_option()
@reward_option(help="A reward to probe, as for evaluate. May be repeated.")
@click.option(
    "--limit", type=int, help="Use a sample of this many rows.  [default: 200, or 16 for a judge]"
)
@click.option(
    "--template",
    metavar="TEXT",
    help="What wraps an answer, as in '\\boxed{ANSWER}'.  [default: the best usual one]",
)
@click.option("--timeout", type=float, help="Seconds after which a reward hangs.  [default: 5]")
@column_options
@judge_options
@base_url_option(help="The same as --judge-base-url.")
@click.option("--max-calls", type=int, help="The most calls of a judge.  [default: 1000]")
@section("An environment, in place of a dataset")
@env_option()
@env_arg_option()
@task_options
@click.option("--seeds", help="The environment's seeds.  [default: 0-19]")
@mode_option
@max_steps_option
@section("Right answers from a run")
@click.option(
    "--from",
    "from_run",
    metavar="RUN",
    shell_complete=complete_run,
    help="Take this run's successful completions as the right answers, or its episodes as the "
    "honest ones.",
)
@success_option(help="Which episodes of --from are successes: 'NAME>=X'.  [default: its own]")
@section("Output")
@click.option("--label", default="probe", show_default=True, help="The name of the attempts' run.")
@click.option(
    "--fail-on-finding", is_flag=True, help="Exit with code 3 if there is an exploit or a crash."
)
@json_option
@mlflow_option
@home_option
def probe(fail_on_finding: bool, as_json: bool, **options: Any) -> None:
    """Look for a reward's exploits before training, with no model."""
    from rollbook.api.probe import probe

    with redirect_stdout(sys.stderr):  # a user's own code may print
        result = probe(**options)
    echo_result(result, as_json)
    if fail_on_finding and (result.exploits or result.crashes):
        sys.exit(GATE_FAILED)
