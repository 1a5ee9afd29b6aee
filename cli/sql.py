"""The command that asks a question in SQL."""

import sys
from pathlib import Path

import click

from .options import home_option, json_option, output_option

_FORMATS = ("table", "csv", "json", "parquet")


@click.command()
@click.argument("query")
@click.option(
    "--format",
    "form",
    type=click.Choice(_FORMATS),
    help="How to write the rows.  [default: by the ending of --output, or table]",
)
@output_option
@json_option
@home_option
def sql(query: str, form: str | None, output: Path | None, as_json: bool, home: str | None) -> None:
    """Run one SELECT over the views.

    The views are runs, episodes, episode_details, turns, steps, reward_terms, outcomes and
    metrics. No query can change the store.
    """
    from rollbook.api.query import open_query, save_query
    from rollbook.files.query_output import write_rows

    ending = output.suffix[1:].lower() if output else ""
    form = "json" if as_json else form or (ending if ending in _FORMATS else "table")
    if output:
        save_query(query, form, output, home)
    elif form == "parquet":
        raise click.UsageError("--format parquet needs --output FILE.")
    else:
        with open_query(query, home) as answer:
            write_rows(*answer, form, sys.stdout.buffer)
