"""`rollbook evidence`."""

from pathlib import Path

import click

from .options import PATH, echo_json, home_option, json_option, run_argument, warn


@click.command()
@run_argument("run")
@click.option("--output-dir", type=PATH, help="The folder to write.  [default: evidence/LABEL]")
@json_option
@home_option
def evidence(run: str, output_dir: Path | None, as_json: bool, home: str | None) -> None:
    """Write a training run's tables, charts and HTML report.

    RUN is a training run, or a label that was evaluated at several checkpoints.
    """
    from rollbook.api.evidence import evidence as write

    result = write(run, output_dir=output_dir, home=home)
    if as_json:
        echo_json(result.as_dict())
    else:
        click.echo(repr(result))
    warn(result.warnings)
