"""The `sql` command."""

import sys
from contextlib import nullcontext
from pathlib import Path

import click

from .options import home_option, json_option, output_option

_FORMATS = ("table", "csv", "json", "parquet")
_MAX_QUERY = 16 * 2**20


@click.command()
@click.argument("query")
@click.option(
    "--format",
    "form",
    type=click.Choice(_FORMATS),
    help="Output format.  [default: from the extension of --output, or table]",
)
@output_option
@json_option
@home_option
def sql(query: str, form: str | None, output: Path | None, as_json: bool, home: str | None) -> None:
    """Run one SELECT over the views.

    The views are runs, episodes, episode_details, episode_stats, turns, messages, tool_calls,
    steps, reward_terms, outcomes, annotations, run_tags and metrics. No query can change the
    store. If QUERY is -, it is read from stdin.
    """
    from rollbook.api.query import open_query
    from rollbook.files.query_output import write_rows
    from rollbook.files.text import replacing

    extension = output.suffix[1:].lower() if output else ""
    form = "json" if as_json else form or (extension if extension in _FORMATS else "table")
    if form == "parquet" and not output:
        raise click.UsageError("--format parquet needs --output FILE.")
    destination = replacing(output, "--output") if output else nullcontext(sys.stdout.buffer)
    with open_query(_read_stdin() if query == "-" else query, home) as answer, destination as file:
        write_rows(*answer, form, file)


def _read_stdin() -> str:
    from rollbook.files.text import decode

    data = sys.stdin.buffer.read(_MAX_QUERY + 1) if sys.stdin else b""
    if len(data) > _MAX_QUERY:
        raise click.UsageError(f"The query on stdin is over the limit of {_MAX_QUERY >> 20} MB.")
    try:
        return decode(data)
    except UnicodeError:
        raise click.UsageError("The query on stdin is not valid text: save it as UTF-8.") from None
