"""Commands that look for what is wrong: `diagnose`, `audit` and `scan`."""

import sys
from pathlib import Path
from typing import Any

import click

from .options import (
    GATE_FAILED,
    deliver_report,
    echo_json,
    home_option,
    json_option,
    mlflow_option,
    report_options,
    run_argument,
    warn,
)


@click.command()
@run_argument("run")
@click.option("--verbose", is_flag=True, help="Show each event's SQL, and every pattern.")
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
    if as_json:
        echo_json(result.as_dict())
    else:
        click.echo(diagnosis_text(result, verbose))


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
    from rollbook.api.audit import audit as run_audit
    from rollbook.reports.audit_text import audit_text

    result = run_audit(*runs, **options)
    warn(result.warnings)
    deliver_report(result, output, publish)
    if as_json:
        echo_json(result.as_dict())
    else:
        click.echo(audit_text(result, result.patterns, verbose))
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
    """Find what rose or fell in the model's text: phrases, tool calls, lengths.

    A training is scanned along its steps, and a checkpoint series along its checkpoints. With two
    runs, the change is from RUN to OTHER. It needs no labels and no model.
    """
    from rollbook.api.scan import scan as run_scan
    from rollbook.reports.scan_text import scan_text

    result = run_scan(run, other, **options)
    warn(result.warnings)
    if as_json:
        echo_json(result.as_dict())
    else:
        click.echo(scan_text(result, verbose))
