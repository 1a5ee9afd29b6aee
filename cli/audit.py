"""`rollbook audit`."""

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
    report_options,
    run_argument,
    warn,
)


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
