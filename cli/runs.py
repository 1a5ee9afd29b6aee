"""Commands that list the runs, and show one."""

from collections.abc import Iterable, Mapping
from itertools import islice
from typing import TYPE_CHECKING, Any

import click

from .env_options import parse_pairs
from .options import by_option, echo_json, home_option, json_option, run_argument, tag_option, tell

if TYPE_CHECKING:
    from rollbook.records.run import Run
    from rollbook.results.training import Progress
    from rollbook.runs.results import RunResult

EPISODES_LISTED, _ROLLOUTS_LISTED = 20, 8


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
    from rollbook.records.tags import RunFilter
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
        click.echo()
        echo_episodes(result, EPISODES_LISTED)
        click.echo(f"\nTo read one: rollbook show {result.run_id} --episode ID")


def echo_episodes(result: "RunResult", limit: int) -> None:
    from rollbook.reports.terminal import episodes_table

    click.echo(episodes_table(islice(result.numbered_episodes(), limit)))
    if (more := result.summary.count("episode_count") - limit) > 0:
        click.echo(f"and {more:,} more: rollbook episodes {result.run_id}")


def _show_training(result: "RunResult", progress: "Progress", checkpoints: str) -> None:
    from rollbook.analysis.summary import NOT_HELD_OUT
    from rollbook.api.diagnose import overview
    from rollbook.reports.terminal import episodes_table, training_text
    from rollbook.runs.results import latest_rollouts

    click.echo(training_text(result.run, progress, result.summary, overview(result)))
    if checkpoints:
        click.echo(f"\n{NOT_HELD_OUT if progress.held_out is False else 'Held-out checkpoints:'}")
        click.echo(checkpoints)
    if latest := latest_rollouts(result, _ROLLOUTS_LISTED):
        click.echo(f"\nThe latest rollouts:\n{episodes_table(latest)}")
        click.echo(f"\nTo read one: rollbook show {result.run_id} --episode ID", nl=False)
    click.echo(f"\nFor its charts and verdict: rollbook evidence {result.run_id}")
