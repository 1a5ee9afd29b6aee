"""Commands that move episodes in and out: `import` and `export`."""

import sys
from pathlib import Path
from typing import Any

import click

from rollbook.formats import EXPORT_FORMATS, FORMATS

from .options import (
    PATH,
    SectionedCommand,
    echo_json,
    filter_options,
    home_option,
    json_option,
    mlflow_option,
    output_option,
    parse_tags,
    run_argument,
    section,
    tag_option,
    tell,
)

_IMPORT_HELP = """Import runs from files and folders.

The format is detected from the content. Importing a file again adds nothing.

\b
""" + "\n".join(f"{form.name:<11}{form.description}" for form in FORMATS if form.read)
_EXPORT_HELP = """Export the episodes of a run and of its checkpoints.

To import them again later, use jsonl, or chat if the episodes are long conversations.
For training data, use chat with a filter such as --succeeded or --best-of, or use pairs.

\b
""" + "\n".join(f"{name:<11}{form.description}" for name, form in EXPORT_FORMATS.items())


@click.command("import", help=_IMPORT_HELP)
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@click.option("--label", help="Label for the runs.  [default: the file's own label or name]")
@click.option("--env", metavar="NAME", help="The environment, for files that do not name theirs.")
@tag_option(help="Tag the runs. May be repeated.")
@click.option(
    "--column",
    "columns",
    multiple=True,
    metavar="FIELD=NAME",
    callback=parse_tags,
    help="The key that holds the reward, task, step, group, success or model. May be repeated.",
)
@click.option("--watch", is_flag=True, help="Follow a verl training or a Harbor job as it runs.")
@click.option("--dry-run", is_flag=True, help="Check and summarise the files without storing them.")
@click.option("--skip-bad", is_flag=True, help="Skip invalid records and import the rest.")
@mlflow_option
@json_option
@home_option
def import_(paths: tuple[Path, ...], as_json: bool, **options: Any) -> None:
    from rollbook.api.imports import import_runs
    from rollbook.importing.results import ImportFailedError
    from rollbook.text import one_line

    try:
        result = import_runs(*paths, **options)
    except ImportFailedError as error:
        result = error.result
    if as_json:
        echo_json(result.as_dict())
    elif result.runs:
        click.echo(repr(result))
    for failure in result.failures:
        tell(one_line(f"Error: {failure}"))
    if result.failures:
        sys.exit(ImportFailedError.exit_code)


@click.command(help=_EXPORT_HELP, cls=SectionedCommand)
@run_argument("run")
@filter_options
@click.option("--best-of", is_flag=True, help="Only each task's best episode.")
@section("Output")
@click.option(
    "--format",
    "form",
    type=click.Choice(list(EXPORT_FORMATS)),
    help="The file format.  [default: the extension of --output, or jsonl]",
)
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
