"""Options for the environment, in an evaluation and a training alike."""

from functools import partial

import click

from .options import combine

env_option = partial(
    click.option,
    "--env",
    help="An installed environment's name, module:factory, gym:ID or openenv:URL.",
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
