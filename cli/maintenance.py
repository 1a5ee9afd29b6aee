"""Commands that keep the store in order, and MLflow up to date."""

import sys
from typing import TYPE_CHECKING, Any

import click

from rollbook.text import one_line

from .options import (
    echo_json,
    home_option,
    json_option,
    mlflow_option,
    parse_tags,
    run_argument,
    tell,
    warn,
)

if TYPE_CHECKING:
    from rollbook.api.maintenance import Deletion

_LEFT = {
    "running": "is still being written: copy again when it has ended",
    "diverged": "was changed in both places, and the database keeps its own version: "
    "to replace that, delete it there and copy again",
}


@click.command()
@run_argument("run")
@click.argument("tags", nargs=-1, metavar="[KEY=VALUE]...", callback=parse_tags)
@click.option("--note", metavar="TEXT", help="A note on the run. An empty one removes it.")
@click.option("--remove", multiple=True, metavar="KEY", help="Remove this tag. May be repeated.")
@mlflow_option
@home_option
def tag(**options: Any) -> None:
    """Tag a run and its checkpoints, or write a note on it."""
    from rollbook.api.maintenance import tag
    from rollbook.reports.terminal import run_heading

    click.echo(run_heading(tag(**options)))


@click.command()
@run_argument("run")
@click.argument("label")
@mlflow_option
@home_option
def rename(**options: Any) -> None:
    """Give a run and its checkpoints another label."""
    from rollbook.api.maintenance import rename

    run = rename(**options)
    click.echo(f"Run {run.run_id} is now {one_line(run.label)}.")


@click.command()
@run_argument("run")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--no-mlflow", is_flag=True, help="Leave the run in MLflow, as when that is down.")
@home_option
def delete(run: str, yes: bool, no_mlflow: bool, home: str | None) -> None:
    """Delete a run and its checkpoints, here and in MLflow.

    It says what goes, and asks first. This cannot be undone: 'rollbook export' makes a copy.
    """
    from rollbook.api.maintenance import delete_run

    def confirm(plan: "Deletion") -> bool:
        if yes:
            return True
        tell("\n  ".join(["This permanently deletes:", *_listed(plan)]))
        if not (sys.stdin and sys.stdin.isatty()):
            raise click.UsageError("cannot ask for confirmation without a terminal: give --yes.")
        return click.confirm("Delete?", err=True)

    done = delete_run(run, confirm=confirm, home=home, mlflow=not no_mlflow)
    if done is None:
        tell("Nothing was deleted.")
        sys.exit(1)
    click.echo("\n  ".join(["Deleted:", *_listed(done)]))


def _listed(plan: "Deletion") -> list[str]:
    from rollbook.text import one_line, plural

    run = plan.run
    lines = [f"run {run.name} ({run.run_id}, {run.kind}, {run.created_at:%Y-%m-%d %H:%M} UTC)"]
    lines += [f"its checkpoint {one.name} ({one.run_id})" for one in plan.checkpoints]
    if series := plan.emptied_series:
        lines.append(f"the series {series.name} ({series.run_id}), which has no other checkpoint")
    lines.append(plural(plan.episode_count, "episode"))
    lines += [f"the folder {folder} and its contents" for folder in plan.folders]
    return [one_line(line) for line in lines]


@click.command()
@json_option
@home_option
def copy(as_json: bool, home: str | None) -> None:
    """Copy the home's SQLite store into PostgreSQL.

    ROLLBOOK_DATABASE_URL names the database, which may hold other runs. The home keeps its runs,
    and it is safe to interrupt this or to run it again.
    """
    from rollbook.api.maintenance import copy_home
    from rollbook.text import plural

    done = copy_home(home)
    for group, reason in _LEFT.items():
        warn(f"run {run.name} ({run.run_id}) {reason}" for run in getattr(done, group))
    if as_json:
        groups = ("copied", "unchanged", *_LEFT)
        ids = {group: [run.run_id for run in getattr(done, group)] for group in groups}
        echo_json(ids | {"episode_count": done.episode_count})
    else:
        click.echo(
            f"Copied {plural(len(done.copied), 'run')} and {plural(done.episode_count, 'episode')} "
            f"to {done.target}; it had {len(done.unchanged)} already."
        )
        if done.copied:
            tell("'rollbook sync' publishes them to the MLflow of MLFLOW_TRACKING_URI.")
    if done.running or done.diverged:
        sys.exit(1)


@click.command()
@home_option
def upgrade(home: str | None) -> None:
    """Bring the store of an older Rollbook up to date.

    Only PostgreSQL needs this, after a backup. A SQLite store is upgraded when it is first opened.
    """
    from rollbook.settings import Home
    from rollbook.store.database import Store

    with Store(Home.locate(home), write=True, create=False) as store:
        click.echo(f"The store at {store.location} is up to date.")


@click.command()
@json_option
@home_option
def sync(as_json: bool, home: str | None) -> None:
    """Publish the runs that MLflow lacks."""
    from rollbook.api.maintenance import sync
    from rollbook.text import plural

    published, unchanged = sync(home)
    if as_json:
        groups = {"published": published, "unchanged": unchanged}
        echo_json({name: [run.run_id for run in group] for name, group in groups.items()})
    else:
        click.echo(
            f"Published {plural(len(published), 'run')}; {len(unchanged)} already up to date."
        )
