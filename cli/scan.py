"""`rollbook scan`."""

from typing import Any

import click

from .options import echo_json, home_option, json_option, mlflow_option, run_argument, warn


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
