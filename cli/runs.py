"""Commands that read runs and episodes, in the terminal, the browser or a coding agent."""

import math
import sys
from collections.abc import Iterable, Mapping
from contextlib import nullcontext
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click

from .options import (
    PATH,
    SectionedCommand,
    by_option,
    echo_json,
    filter_options,
    home_option,
    json_option,
    output_option,
    parse_pairs,
    run_argument,
    section,
    tag_option,
    tell,
)

if TYPE_CHECKING:
    from rollbook.records.run import Run
    from rollbook.results.training import Progress
    from rollbook.runs.results import RunResult

_ALL_LISTED, _EXAMPLES = 10, 3
_LISTED = 50
_FORMATS = ("table", "csv", "json", "parquet")
_MAX_QUERY = 16 * 2**20


def runs_json(
    found: Iterable[tuple["Run", object]], trainings: Mapping[str, "Progress"]
) -> list[dict[str, Any]]:
    return [
        run.as_dict() | {"summary": metrics} | _progress(trainings.get(run.run_id))
        for run, metrics in found
    ]


def _progress(progress: "Progress | None") -> dict[str, Any]:
    return {"progress": progress.as_dict()} if progress else {}


@click.command()
@click.option("--limit", type=click.IntRange(1, 10**9), help="List only this many.")
@tag_option(help="Only runs with this tag. May be repeated.")
@click.option("--label", help="Only runs with this label. It may have a *.")
@click.option("--env", help="Only runs on this environment or dataset. It may have a *.")
@click.option(
    "--param",
    "params",
    multiple=True,
    metavar="NAME=VALUE",
    callback=parse_pairs,
    help="Only runs with this parameter, or whose training has it. May be repeated.",
)
@json_option
@home_option
def runs(limit: int | None, as_json: bool, home: str | None, **conditions: Any) -> None:
    """List the runs, newest first."""
    from rollbook.api.runs import list_runs
    from rollbook.records.run import RunFilter
    from rollbook.reports.terminal import runs_text
    from rollbook.runs.results import list_progress

    found = list_runs(home, limit, RunFilter(**conditions))
    trainings = list_progress((run for run, _ in found), home)
    if as_json:
        echo_json(runs_json(found, trainings))
    elif found:
        click.echo(runs_text(found, trainings))
    elif any(conditions.values()):
        tell("No run matches.")
    else:
        tell("No runs yet: 'rollbook evaluate' makes one.")


@click.command()
@run_argument("run")
@click.option(
    "--episode",
    "episode_id",
    type=click.IntRange(0, 2**63 - 1),
    metavar="ID",
    help="Print this episode as a transcript.",
)
@by_option
@json_option
@home_option
def show(run: str, episode_id: int | None, by: str | None, as_json: bool, home: str | None) -> None:
    """Show a run's summary, or one of its episodes."""
    from rollbook.api.runs import list_annotations, list_checkpoints, show_episode, show_run
    from rollbook.reports.terminal import runs_table, slices_text
    from rollbook.reports.transcript import transcript
    from rollbook.runs.results import list_progress

    if episode_id is not None:
        episode = show_episode(run, episode_id, home)
        if as_json:
            echo_json({"episode_id": episode_id} | episode.model_dump())
        else:
            click.echo(transcript(episode_id, episode, list_annotations(episode_id, home)))
        return
    result = show_run(run, home)
    checkpoints = list_checkpoints(result)
    progress = list_progress([result.run], home).get(result.run_id)
    slices = []
    if by is not None:
        is_series = checkpoints and not progress
        result = show_run(checkpoints[-1][0].run_id, home) if is_series else result
        slices = result.slices(by)
    if as_json:
        listed = {"checkpoints": runs_json(checkpoints, {})}
        listed["slices"] = [one.as_dict() for one in slices]
        echo_json(result.as_dict() | listed | _progress(progress))
        return
    if slices:
        click.echo(f"{result!r}\n\n{slices_text(slices)}")
        return
    if progress:
        _show_training(result, progress, runs_table(checkpoints) if checkpoints else "")
        return
    click.echo(repr(result) + (f"\n\n{runs_table(checkpoints)}" if checkpoints else ""))
    if result.summary.count("episode_count"):
        click.echo(f"\n{episodes_text(result)}")


def episodes_text(result: "RunResult", list_all: bool = False) -> str:
    """A small run's episodes, or a larger run's worst, and how to read them."""
    from rollbook.reports.terminal import episodes_table
    from rollbook.runs.results import page_of_episodes
    from rollbook.store.selection import Page

    summary, read = result.summary, f"To read one: rollbook show {result.run_id} --episode ID"
    if list_all or summary.count("episode_count") <= _ALL_LISTED:
        return f"{episodes_table(result.numbered_episodes())}\n\n{read}"
    listing = f"To list them all: rollbook episodes {result.run_id}"
    if summary.count("error_episode_count"):
        listing = f"To list the errors: rollbook episodes {result.run_id} --errored"
    mean = result.metrics.get("mean_scored_reward", result.metrics["mean_total_reward"])
    lowest = [
        (episode_id, episode)
        for episode_id, episode in page_of_episodes(result, Page(_EXAMPLES, order="total_reward"))
        if mean is not None and episode.total_reward is not None
        if episode.total_reward < mean and not math.isclose(episode.total_reward, mean)
    ]
    if not lowest:
        return listing
    return f"The lowest rewards:\n{episodes_table(lowest)}\n\n{read}\n{listing}"


def _show_training(result: "RunResult", progress: "Progress", checkpoints: str) -> None:
    from rollbook.analysis.summary import NOT_HELD_OUT
    from rollbook.api.diagnose import overview
    from rollbook.reports.terminal import episodes_table, training_text
    from rollbook.runs.results import page_of_episodes
    from rollbook.store.selection import Page

    click.echo(training_text(result.run, progress, result.summary, overview(result)))
    if checkpoints:
        click.echo(f"\n{NOT_HELD_OUT if progress.held_out is False else 'Held-out checkpoints:'}")
        click.echo(checkpoints)
    if latest := page_of_episodes(result, Page(_EXAMPLES, descending=True)):
        click.echo(f"\nThe latest rollouts:\n{episodes_table(latest)}")
        click.echo(f"\nTo read one: rollbook show {result.run_id} --episode ID", nl=False)
    click.echo(f"\nFor its charts and verdict: rollbook evidence {result.run_id}")


@click.command(cls=SectionedCommand)
@run_argument("runs", nargs=-1, required=True, metavar="RUN...")
@filter_options
@section("Output")
@click.option(
    "--limit",
    type=click.IntRange(1, 10**9),
    help=f"List only this many.  [default: {_LISTED}, or all with --json]",
)
@json_option
@home_option
def episodes(runs: tuple[str, ...], limit: int | None, as_json: bool, **options: Any) -> None:
    """List the episodes that meet every condition."""
    from rollbook.api.episodes import episodes

    found = episodes(*runs, limit=limit or (None if as_json else _LISTED), **options)
    if as_json:
        echo_json([row._asdict() for row in found.rows])
        return
    click.echo(found.table() + (" --limit lists more." if len(found) < found.total else ""))
    if found:
        first = found.rows[0]
        click.echo(f"To read one: rollbook show {first.run_id} --episode {first.episode_id}")


@click.command()
@run_argument("runs", nargs=-1, required=True, metavar="RUN...")
@click.option("--only", multiple=True, metavar="STATUS", help="Only these tasks. May be repeated.")
@click.option("--without", multiple=True, metavar="STATUS", help="Not these. May be repeated.")
@click.option("--dataset", help="The dataset that the tasks came from.")
@click.option("--output", type=PATH, help="Write the chosen tasks' rows of --dataset to this file.")
@click.option("--prompt-column", metavar="NAME", help="The dataset's column of prompts.")
@click.option("--id-column", metavar="NAME", help="The dataset's column of task ids.")
@json_option
@home_option
def tasks(runs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Show each task's pass rate, and choose tasks to train on.

    STATUS is always, mixed, never or unscored; over a training or two runs also learned or
    forgotten; or one of two marks. A task is suspect if its samples agree on an answer that the
    reward rejects, and leaked if it is both trained on and held out.
    """
    from rollbook.api.tasks import tasks

    found = tasks(*runs, **options)
    if as_json:
        echo_json(found.model_dump())
    else:
        click.echo(found.text())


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


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), help="On 127.0.0.1.  [default: 5000, or a free one]"
)
@home_option
def ui(port: int | None, home: str | None) -> None:
    """Serve MLflow and the explorer, and print their links.

    If MLFLOW_TRACKING_URI names a server, only the explorer is served here.
    """
    from rollbook.explorer.server import serve_ui
    from rollbook.settings import Home

    def announce(mlflow: str, explorer: str) -> None:
        if mlflow:
            click.echo(mlflow)
        tell(f"The episodes are at {explorer}")

    tell("Starting; Ctrl-C stops it.")
    serve_ui(Home.locate(home), port, announce)


@click.command()
@home_option
def mcp(home: str | None) -> None:
    """Offer read-only tools to a coding agent, over MCP.

    It speaks on stdin and stdout. The tools are runs, schema, sql, transcript, compare, diagnose
    and tasks.
    """
    from rollbook.errors import require_extra
    from rollbook.settings import Home

    require_extra("mcp", "mcp", "'rollbook mcp'")
    from .mcp import serve

    serve(Home.locate(home))
