"""Moving from SQLite to PostgreSQL."""

import sys

import click

from .options import echo_json, home_option, json_option, tell, warn

_LEFT = {
    "running": "is still being written: copy again when it has ended",
    "diverged": "was changed in both places, and the database keeps its own version: "
    "to replace that, delete it there and copy again",
}


@click.command()
@json_option
@home_option
def copy(as_json: bool, home: str | None) -> None:
    """Copy the home's SQLite store into PostgreSQL.

    ROLLBOOK_DATABASE_URL names the database, which may hold other runs. The home stays as it is,
    and it is safe to interrupt this or to run it again.
    """
    from rollbook.api.copy import copy_home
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
