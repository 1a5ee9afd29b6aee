"""Commands that tag and rename runs."""

from typing import Any

import click

from rollbook.text import one_line

from .options import home_option, mlflow_option, parse_tags, run_argument


@click.command()
@run_argument("run")
@click.argument("tags", nargs=-1, metavar="[KEY=VALUE]...", callback=parse_tags)
@click.option("--note", metavar="TEXT", help="A note on the run. An empty one removes it.")
@click.option("--remove", multiple=True, metavar="KEY", help="Remove this tag. May be repeated.")
@mlflow_option
@home_option
def tag(**options: Any) -> None:
    """Tag a run and its checkpoints, or write a note on it."""
    from rollbook.api.organize import tag
    from rollbook.reports.terminal import run_heading

    click.echo(run_heading(tag(**options)))


@click.command()
@run_argument("run")
@click.argument("label")
@mlflow_option
@home_option
def rename(**options: Any) -> None:
    """Give a run and its checkpoints another label."""
    from rollbook.api.organize import rename

    run = rename(**options)
    click.echo(f"Run {run.run_id} is now {one_line(run.label)}.")
