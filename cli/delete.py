"""Removing a run."""

import sys
from typing import TYPE_CHECKING

import click

from .options import home_option, run_argument, tell

if TYPE_CHECKING:
    from rollbook.api.delete import Deletion


@click.command()
@run_argument("run")
@click.option("--yes", "-y", is_flag=True, help="Do not ask.")
@click.option("--no-mlflow", is_flag=True, help="Leave the run in MLflow, as when that is down.")
@home_option
def delete(run: str, yes: bool, no_mlflow: bool, home: str | None) -> None:
    """Delete a run and its checkpoints, from the store and from MLflow.

    It says what goes, and asks first. This cannot be undone: 'rollbook export' makes a copy.
    """
    from rollbook.api.delete import delete_run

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
