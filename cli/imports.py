"""The command that brings in the results that people already have."""

import sys
from pathlib import Path

import click

from .options import PATH, echo_json, home_option, json_option, mlflow_option, tell


@click.command("import")
@click.argument("paths", metavar="PATH...", nargs=-1, required=True, type=PATH)
@click.option("--label", help="Name the runs.  [default: as the file does, or after the file]")
@click.option("--env", metavar="NAME", help="The environment, for files that do not name theirs.")
@click.option("--dry-run", is_flag=True, help="Check and summarise the files, and store nothing.")
@click.option("--skip-bad", is_flag=True, help="Leave out damaged records, and import the rest.")
@mlflow_option
@json_option
@home_option
def import_(
    paths: tuple[Path, ...],
    label: str | None,
    env: str | None,
    dry_run: bool,
    skip_bad: bool,
    mlflow: bool,
    as_json: bool,
    home: str | None,
) -> None:
    """Bring in runs from files and folders.

    The format is told from the content, and importing a file again adds nothing.

    \b
    - the JSON files of replay, monitor and evaluate
    - collector episodes, and a training's evidence folder
    - TRL's trainer_state.json and completion tables
    - any CSV log with a step column
    - Inspect logs, .eval and .json
    - verifiers' results.jsonl and traces.jsonl
    - Rollbook's JSON Lines, as export writes them
    """
    from rollbook.api.imports import import_runs
    from rollbook.importing.results import ImportFailedError
    from rollbook.text import one_line

    try:
        result = import_runs(
            *paths,
            label=label,
            env=env,
            skip_bad=skip_bad,
            dry_run=dry_run,
            home=home,
            mlflow=mlflow,
        )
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
