"""Options for the environment, in an evaluation and a training alike."""

import json
from functools import partial
from typing import Any

import click

from .options import combine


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


def only_one(_: click.Context, option: click.Parameter, given: tuple[str, ...]) -> str | None:
    """Click would keep the last of a repeated option, and drop the others in silence."""
    if len(given) > 1:
        raise click.UsageError(
            f"{option.opts[0]} is given {len(given)} times: make a run for each."
        )
    return given[0] if given else None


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
    callback=parse_pairs,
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
    dataset_option(),
    reward_option(),
    weight_option,
    success_option(
        help="'NAME>=X', or none.  [default: what a reward returns as success or acc, or else "
        "the only reward, if that is always 0 or 1]"
    ),
    column_options,
    click.option(
        "--limit", type=int, help="Use a sample of this many rows, the same in every run."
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
