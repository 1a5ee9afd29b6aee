"""Commands that look at what is stored."""

import sys
from collections.abc import Iterable
from itertools import islice
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import PATH, echo_json, home_option, json_option, tell

if TYPE_CHECKING:
    from tracking.run import Run

_EPISODES_LISTED = 20
_FORMATS = ("table", "csv", "json", "parquet")


def _listed(found: Iterable[tuple["Run", object]]) -> list[dict[str, Any]]:
    return [run.as_dict() | {"summary": figures} for run, figures in found]


@click.command()
@click.option("--limit", type=click.IntRange(1, 10**9), help="List only this many.")
@json_option
@home_option
def runs(limit: int | None, as_json: bool, home: str | None) -> None:
    """List the runs, newest first."""
    from tracking.api.look import list_runs
    from tracking.reports.terminal import runs_table

    found = list_runs(home, limit)
    if as_json:
        echo_json(_listed(found))
    elif found:
        click.echo(runs_table(found))
    else:
        tell("No runs yet: 'rollbook evaluate' makes one.")


@click.command()
@click.argument("run")
@click.option(
    "--episode",
    "episode_id",
    type=click.IntRange(0, 2**63 - 1),
    metavar="ID",
    help="Print this episode as a transcript.",
)
@json_option
@home_option
def show(run: str, episode_id: int | None, as_json: bool, home: str | None) -> None:
    """Show a run's summary, or one of its episodes."""
    from tracking.api.look import list_checkpoints, show_episode, show_run
    from tracking.reports.terminal import episodes_table, runs_table
    from tracking.reports.transcript import transcript

    if episode_id is not None:
        episode = show_episode(run, episode_id, home)
        if as_json:
            echo_json({"episode_id": episode_id} | episode.model_dump())
        else:
            click.echo(transcript(episode_id, episode))
        return
    result = show_run(run, home)
    checkpoints = list_checkpoints(result)
    if as_json:
        echo_json(result.as_dict() | {"checkpoints": _listed(checkpoints)})
        return
    click.echo(repr(result) + (f"\n\n{runs_table(checkpoints)}" if checkpoints else ""))
    if count := result.summary.count("episode_count"):
        click.echo("\n" + episodes_table(islice(result.numbered_episodes(), _EPISODES_LISTED)))
        if count > _EPISODES_LISTED:
            everything = f"SELECT * FROM episodes WHERE run_id = '{result.run_id}'"
            click.echo(f'and {count - _EPISODES_LISTED:,} more: rollbook sql "{everything}"')
        click.echo(f"\nTo read one: rollbook show {result.run_id} --episode ID")


@click.command()
@click.argument("query")
@click.option(
    "--format",
    "form",
    type=click.Choice(_FORMATS),
    help="How to write the rows.  [default: by the ending of --output, or table]",
)
@click.option("--output", type=PATH, help="Write to this file, and not to stdout.")
@json_option
@home_option
def sql(query: str, form: str | None, output: Path | None, as_json: bool, home: str | None) -> None:
    """Run one SELECT over the views.

    The views are runs, episodes, episode_details, turns, steps, reward_terms, outcomes and
    metrics. No query can change the store.
    """
    from tracking.api.query import open_query, save_query
    from tracking.reports.query_output import write_rows

    ending = output.suffix[1:].lower() if output else ""
    form = "json" if as_json else form or (ending if ending in _FORMATS else "table")
    if output:
        save_query(query, form, output, home)
    elif form == "parquet":
        raise click.UsageError("--format parquet needs --output FILE.")
    else:
        with open_query(query, home) as answer:
            write_rows(*answer, form, sys.stdout.buffer)


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), help="On 127.0.0.1.  [default: 5000, or a free one]"
)
@home_option
def ui(port: int | None, home: str | None) -> None:
    """Start the MLflow UI, and print the link to the runs."""
    from tracking.api.ui import serve_ui

    tell("Starting MLflow; Ctrl-C stops it.")
    serve_ui(home, port, click.echo)
