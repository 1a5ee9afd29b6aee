"""Taking a run out of the store."""

import sys
from pathlib import Path

import click

from .options import home_option, output_option, run_argument, tell


@click.command()
@run_argument("run")
@click.option(
    "--format",
    "form",
    type=click.Choice(("jsonl", "collector", "csv", "parquet")),
    help="How to write the episodes.  [default: by the ending of --output, or jsonl]",
)
@output_option
@home_option
def export(run: str, form: str | None, output: Path | None, home: str | None) -> None:
    """Write out a run's episodes, with those of its checkpoints.

    jsonl keeps everything, and 'rollbook import' reads it back. csv and parquet have a row for
    each episode. collector is the rollout collector's JSON Lines.
    """
    from rollbook.api.export import export_run
    from rollbook.text import one_line, plural

    if form == "parquet" and not output:
        raise click.UsageError("--format parquet needs --output FILE.")
    done = export_run(run, output or sys.stdout.buffer, format=form, home=home)
    if output:
        named, *checkpoints = done.runs
        others = f" and its {plural(len(checkpoints), 'checkpoint')}" if checkpoints else ""
        episodes = plural(done.episode_count, "episode")
        tell(one_line(f"Wrote {episodes} of {named.name}{others} to {output}, as {done.format}."))
