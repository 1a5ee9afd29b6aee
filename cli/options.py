"""Options that several commands share, and the two ways to print."""

import re
from collections.abc import Callable, Iterable
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any, TypeVar

import click

from rollbook.text import one_line

if TYPE_CHECKING:
    from rollbook.runs.reporting import Reportable

GATE_FAILED = 3
# A shell pastes a completion unquoted, and a label can come from anyone's file.
_SHELL_WORD = re.compile(r"\w[\w.+@/-]*")
Command = TypeVar("Command", bound=Callable[..., Any])
PATH = click.Path(path_type=Path, readable=False)


def combine(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


def _own_or_inherited(context: click.Context, _: click.Parameter, value: str | None) -> str | None:
    """`--home` may stand before the command's name or after it."""
    return value or (context.parent.params["home"] if context.parent else None)


def complete_run(context: click.Context, _: click.Parameter, beginning: str) -> list[str]:
    """The labels that begin so, newest first, and after an @ the checkpoints too."""
    from rollbook.settings import Home
    from rollbook.store.database import Store
    from rollbook.store.runs import list_runs

    try:
        with Store(Home.locate(context.params.get("home"))) as store:
            runs = list_runs(store)
    except Exception:  # a message would land in the middle of the line being typed
        return []
    names = dict.fromkeys(
        [*(run.name if "@" in beginning else run.label for run in runs), "latest"]
    )
    return [name for name in names if name.startswith(beginning) and _SHELL_WORD.fullmatch(name)]


def parse_tags(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, str]:
    for pair in (pair for pair in given if "=" not in pair):
        raise click.BadParameter(f"{pair!r} has no value: write KEY=VALUE.")
    return dict(pair.split("=", 1) for pair in given)


tag_option = partial(
    click.option,
    "--tag",
    "tags",
    multiple=True,
    metavar="KEY=VALUE",
    callback=parse_tags,
    help="Tag the run. May be repeated.",
)
by_option = click.option(
    "--by", metavar="NAME", help="Split by a dataset column, scenario, difficulty or annotation."
)
run_argument = partial(click.argument, shell_complete=complete_run)
home_option = click.option(
    "--home",
    metavar="DIR",
    callback=_own_or_inherited,
    shell_complete=click.Path(file_okay=False).shell_complete,
    help="The folder where runs are stored.  [default: $ROLLBOOK_HOME, or .rollbook]",
)
json_option = click.option("--json", "as_json", is_flag=True, help="Print JSON and nothing else.")
mlflow_option = click.option(
    "--no-mlflow",
    "mlflow",
    is_flag=True,
    flag_value=False,
    default=True,
    help="Do not publish to MLflow. 'rollbook sync' can do that later.",
)
output_option = click.option(
    "--output",
    type=PATH,
    callback=lambda _, __, path: None if path == Path("-") else path,
    help="Write to this file, and not to stdout.",
)
report_options = combine(
    click.option("--output", type=PATH, help="Write the report to this HTML file."),
    click.option("--publish", is_flag=True, help="Add the report to the runs in MLflow."),
)


def deliver_report(result: "Reportable", output: Path | None, publish: bool) -> None:
    if output:
        result.save_report(output)
        tell(f"The report is in {output}.")
    if publish and (artifact := result.publish_report()):
        tell(f"The report is {artifact} among the runs' artifacts.")


def echo_json(value: Any) -> None:
    from rollbook.files.strict_json import strict_json

    click.echo(strict_json(value, indent=2))


def tell(message: str) -> None:
    """Print to stderr, so that a pipe gets only results."""
    click.echo(message, err=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        tell(f"Warning: {one_line(warning)}")
