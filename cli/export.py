"""`rollbook export`."""

import sys
from pathlib import Path
from typing import Any

import click

from rollbook.formats import EXPORT_FORMATS

from .episodes import filter_options
from .options import home_option, output_option, run_argument, tell

_HELP = """Export the episodes of a run and of its checkpoints.

To import them again later, use jsonl, or chat if the episodes are long conversations.
For training data, use chat with a filter such as --succeeded or --best-of, or use pairs.

\b
""" + "\n".join(f"{name:<11}{form.description}" for name, form in EXPORT_FORMATS.items())


@click.command(help=_HELP)
@run_argument("run")
@click.option(
    "--format",
    "form",
    type=click.Choice(list(EXPORT_FORMATS)),
    help="The file format.  [default: the extension of --output, or jsonl]",
)
@filter_options
@click.option("--best-of", is_flag=True, help="Only each task's best episode.")
@output_option
@home_option
def export(run: str, form: str | None, output: Path | None, **options: Any) -> None:
    from rollbook.api.export import export_run
    from rollbook.text import one_line, plural

    if form == "parquet" and not output:
        raise click.UsageError("--format parquet needs --output FILE.")
    done = export_run(run, output or sys.stdout.buffer, format=form, **options)
    if output:
        named, *checkpoints = done.runs
        others = f" and its {plural(len(checkpoints), 'checkpoint')}" if checkpoints else ""
        episodes = plural(done.episode_count, "episode")
        if done.format == "pairs":
            episodes = plural(done.episode_count // 2, "pair")
        tell(one_line(f"Wrote {episodes} of {named.name}{others} to {output}, as {done.format}."))
