"""Options that several commands share, and the two ways to print."""

import json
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
_STOP_LIST = """write a list, as in stop='["\\n", "Q:"]'."""
Command = TypeVar("Command", bound=Callable[..., Any])
_SECTION_STARTS: dict[click.Parameter, str] = {}
PATH = click.Path(path_type=Path, readable=False)


def combine(*options: Callable[[Any], Any]) -> Callable[[Command], Command]:
    def apply(command: Command) -> Command:
        for option in reversed(options):
            command = option(command)
        return command

    return apply


class SectionedCommand(click.Command):
    """A command whose help lists its options under the titles that `section` gave them."""

    def format_options(self, ctx: click.Context, formatter: click.HelpFormatter) -> None:
        sections: dict[str, list[tuple[str, str]]] = {}
        title = "Options"
        for option in self.get_params(ctx):
            title = _SECTION_STARTS.get(option, title)
            if isinstance(option, click.Option) and (record := option.get_help_record(ctx)):
                sections.setdefault(title, []).append(record)
        for title, records in sections.items():
            with formatter.section(title):
                formatter.write_dl(records)


def section(title: str) -> Callable[[Any], Any]:
    """Begin a section of the help at the next option."""

    def apply(command: Any) -> Any:
        _SECTION_STARTS[command.__click_params__[-1]] = title  # decorators apply from the bottom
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


def parse_pairs(_: click.Context, __: click.Parameter, given: tuple[str, ...]) -> dict[str, Any]:
    """Each value is read as JSON if it can be, and otherwise as text."""
    settings = {}
    for name, is_set, text in (pair.partition("=") for pair in given):
        if not is_set:
            raise click.BadParameter(f"{name!r} has no value: write NAME=VALUE.")
        try:
            settings[name] = json.loads(text.lower() if text in ("True", "False") else text)
        except ValueError:
            settings[name] = text
    return settings


def parse_sampling(
    context: click.Context, option: click.Parameter, given: tuple[str, ...]
) -> dict[str, Any]:
    """A stop string that is sent with its backslashes or brackets would never stop a reply."""
    settings = parse_pairs(context, option, given)
    if sum(pair.startswith("stop=") for pair in given) > 1:
        raise click.BadParameter(f"stop is given more than once: {_STOP_LIST}")
    stop = settings.get("stop")
    if isinstance(stop, str) and f"stop={stop}" in given:  # it was not JSON
        if re.fullmatch(r"""\[.*['"\\,].*\]""", stop, re.DOTALL):
            raise click.BadParameter(f"stop={stop} is not JSON: {_STOP_LIST}")
        settings["stop"] = stop.replace("\\n", "\n")
    return settings


def only_one(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> str | None:
    """Click would keep the last of a repeated option, and drop the others in silence."""
    if len(given) > 1:
        raise click.UsageError(
            f"{option.opts[0]} is given {len(given)} times: make a run for each."
        )
    return given[0] if given else None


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
filter_options = combine(
    section("Which episodes"),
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

# For the environment, in an evaluation and a training alike.
single_option = partial(click.option, multiple=True, callback=only_one)
env_option = partial(
    click.option,
    "--env",
    help="An installed environment's name, module:factory, gym:ID or openenv:URL.",
)
env_arg_option = partial(
    click.option,
    "--env-arg",
    "env_args",
    multiple=True,
    metavar="KEY=VALUE",
    callback=parse_pairs,
    help="An argument of the environment's constructor. May be repeated.",
)
dataset_option = partial(
    single_option,
    "--dataset",
    help="Prompts, in place of --env: a JSON Lines, JSON, CSV, Parquet or Arrow file, a saved "
    "dataset's folder, module:name, or hf:NAME[:SPLIT].",
)
reward_option = partial(
    click.option,
    "--reward",
    multiple=True,
    metavar="[NAME=]SPEC",
    help="A reward for the dataset: exact, math, judge, module:function or file.py:function. "
    "May be repeated.",
)
tools_option = partial(
    click.option,
    "--tools",
    multiple=True,
    metavar="MODULE:NAME",
    help="A function that the model may call, or a list of them. May be repeated.",
)
success_option = partial(click.option, "--success", metavar="RULE")
weight_option = click.option(
    "--weight",
    multiple=True,
    metavar="NAME=W",
    callback=parse_pairs,
    help="Scale one reward. May be repeated.",
)
answer_options = combine(
    click.option("--answer-column", metavar="NAME", help="The right answers.  [default: answer]"),
    click.option("--chat", is_flag=True, help="Give rewards a text prompt as a conversation."),
)
prompt_options = combine(
    click.option(
        "--prompt-column",
        metavar="NAME",
        help="[default: prompt, messages, question, problem or input]",
    ),
    click.option(
        "--prompt-template",
        metavar="TEXT",
        help="Build the prompt from columns, as in '{question} {choices}'.",
    ),
    click.option("--id-column", metavar="NAME", help="[default: task_id, id, or the row's hash]"),
    click.option("--system", metavar="TEXT", help="A system message for every prompt."),
)
column_options = combine(prompt_options, answer_options)
sampling_option = click.option(
    "--sampling",
    multiple=True,
    metavar="KEY=VALUE",
    callback=parse_sampling,
    help="Any other field of the request, such as stop or top_k, as JSON. May be repeated.",
)
base_url_option = partial(
    click.option,
    "--base-url",
    metavar="URL",
    help="The server of openai:MODEL.  [default: OPENAI_BASE_URL]",
)
judge_url_option = partial(click.option, "--judge-base-url", metavar="URL")
judge_options = combine(
    section("A judge as the reward"),
    click.option("--judge", metavar="POLICY", help="The model of --reward judge."),
    click.option(
        "--question",
        metavar="TEXT",
        help="A yes-or-no question for it.  [default: whether the answer is right]",
    ),
    judge_url_option(help="Its server.  [default: --base-url, or OPENAI_BASE_URL]"),
    click.option(
        "--judge-sampling",
        multiple=True,
        metavar="KEY=VALUE",
        callback=parse_pairs,
        help="A field of its requests, such as temperature. May be repeated.",
    ),
)
dataset_options = combine(
    section("A dataset"),
    dataset_option(),
    click.option(
        "--limit", type=int, help="Use a sample of this many rows, the same in every run."
    ),
    column_options,
    section("Its reward"),
    reward_option(),
    weight_option,
    success_option(
        help="'NAME>=X', or none.  [default: what a reward returns as success or acc, or else "
        "the only reward, if that is always 0 or 1]"
    ),
)
task_options = combine(
    click.option("--scenario", help="One of the environment's scenarios."),
    click.option("--difficulty", help="One of the environment's difficulties."),
)
mode_option = click.option(
    "--mode",
    type=click.Choice(["plan", "turns"]),
    help="One completion for the whole episode, or one a step.  [default: the environment's]",
)
max_steps_option = click.option(
    "--max-steps", type=int, help="Cut an episode off after this many steps."
)


def deliver_report(result: "Reportable", output: Path | None, publish: bool) -> None:
    if output:
        result.save_report(output)
        tell(f"The report is in {output}.")
    if publish and (artifact := result.publish_report()):
        tell(f"The report is {artifact} among the runs' artifacts.")


def echo_result(result: Any, as_json: bool, text: str | None = None) -> None:
    """Print a result's JSON, or else its text, which by default is its `repr`."""
    if as_json:
        echo_json(result.as_dict())
    else:
        click.echo(text or repr(result))


def echo_json(value: Any) -> None:
    from rollbook.files.json_files import strict_json

    click.echo(strict_json(value, indent=2))


def tell(message: str) -> None:
    """Print to stderr, so that a pipe gets only results."""
    click.echo(message, err=True)


def warn(warnings: Iterable[str]) -> None:
    for warning in warnings:
        tell(f"Warning: {one_line(warning)}")
