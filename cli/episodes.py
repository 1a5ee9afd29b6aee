"""The `episodes` and `tasks` commands."""

from typing import Any

import click

from .options import PATH, combine, echo_json, home_option, json_option, run_argument

_LISTED = 50
filter_options = combine(
    click.option("--task", multiple=True, help="Only this task. May be repeated."),
    click.option(
        "--contains",
        metavar="TEXT",
        help="With this text in a message, in reasoning or in a tool's arguments. Case matters.",
    ),
    click.option("--tool", metavar="NAME", help="With a call of this tool."),
    click.option("--failed", is_flag=True, help="Only those whose success is false."),
    click.option("--succeeded", is_flag=True, help="Only those whose success is true."),
    click.option("--errored", is_flag=True, help="Only those that ended in an error."),
    click.option("--step", metavar="N[-M]", help="Only this training step, or range of steps."),
    click.option("--group", multiple=True, help="Only this group of rollouts. May be repeated."),
    click.option("--min-reward", type=float, metavar="X", help="With a total reward of X or more."),
    click.option("--max-reward", type=float, metavar="X", help="With a total reward of X or less."),
    click.option(
        "--annotation", metavar="NAME[=VALUE]", help="Where this annotation is true, or is VALUE."
    ),
)


@click.command()
@run_argument("runs", nargs=-1, required=True, metavar="RUN...")
@filter_options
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
    """Show each task's pass rate and status, and choose the tasks to train on.

    STATUS is always, mixed, never or unscored; over a training or two runs also learned or
    forgotten; or one of two marks. A task is suspect if its samples agree on an answer that the
    reward rejects, and leaked if it is both trained on and held out.
    """
    from rollbook.api.tasks import tasks

    found = tasks(*runs, **options)
    if as_json:
        echo_json(found.model_dump())
    else:
        click.echo(found.text(_LISTED))
