"""`rollbook import`."""

import sys
from pathlib import Path
from typing import Any

import click

from rollbook.formats import FORMATS

from .options import (
    PATH,
    echo_json,
    home_option,
    json_option,
    mlflow_option,
    parse_tags,
    tag_option,
    tell,
)

_HELP = """Import runs from files and folders.

The format is detected from the content. Importing a file again adds nothing.

\b
""" + "\n".join(f"{form.name:<11}{form.description}" for form in FORMATS if form.read)


@click.command("import", help=_HELP)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@click.option("--label", help="Label for the runs.  [default: the file's own label or name]")
@click.option("--env", metavar="NAME", help="The environment, for files that do not name theirs.")
@tag_option(help="Tag the runs. May be repeated.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="FIELD=NAME",
    callback=parse_tags,
    help="The key that holds the reward, task, step, group, success or model. May be repeated.",
)
@click.option("--watch", is_flag=True, help="Follow a verl training or a Harbor job as it runs.")
@click.option("--dry-run", is_flag=True, help="Check and summarise the files without storing them.")
@click.option("--skip-bad", is_flag=True, help="Skip invalid records and import the rest.")
@mlflow_option
@json_option
@home_option
def import_(paths: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    from rollbook.api.imports import import_runs
    from rollbook.importing.results import ImportFailedError
    from rollbook.text import one_line

    try:
        result = import_runs(*paths, **options)
    except ImportFailedError as error:
        result = error.result
    if as_json:
        echo_json(result.as_dict())
    elif result.runs:
        click.echo(repr(result))
    for failure in result.failures:
        tell(one_line(f"Error: {failure}"))
    if result.failures:
        sys.exit(ImportFailedError.exit_code)
