"""The command that trains a model."""

import sys
from contextlib import redirect_stdout
from typing import Any

import click

from .env_options import (
    dataset_options,
    env_arg_option,
    env_option,
    max_steps_option,
    mode_option,
    parse_pairs,
    task_options,
    tools_option,
)
from .options import (
    PATH,
    complete_run,
    echo_json,
    home_option,
    json_option,
    mlflow_option,
    tag_option,
)
from .runs import runs_json


@click.command()
@env_option()
@env_arg_option()
@dataset_options
@click.option(
    "--eval-dataset", help="Held-out prompts.  [default: a fifth of --dataset, up to 100]"
)
@tools_option()
@click.option("--model", help="A Transformers folder or Hub name, or 'scratch' for a tiny new one.")
@task_options
@mode_option
@max_steps_option
@click.option("--seeds", help="The seeds to train on.  [default: 0-999]")
@click.option("--steps", type=int, help="Optimizer steps.  [default: 100]")
@click.option("--group-size", type=int, help="Rollouts per task (num_generations).  [default: 8]")
@click.option("--groups", type=int, help="Groups per step.  [default: 4]")
@click.option("--learning-rate", type=float, help="[default: 1e-6, or 3e-4 from scratch]")
@click.option("--temperature", type=float, help="Sampling temperature.  [default: 1]")
@click.option("--max-tokens", type=int, help="Maximum tokens per turn.  [default: 256]")
@click.option("--seed", type=int, help="The trainer's random seed.  [default: 0]")
@click.option(
    "--grpo",
    multiple=True,
    metavar="NAME=VALUE",
    callback=parse_pairs,
    help="Any other field of TRL's GRPOConfig. May be repeated.",
)
@click.option("--eval-seeds", help="Held-out seeds.  [default: the 100 after --seeds]")
@click.option("--eval-every", type=int, help="Also evaluate every N steps.")
@click.option("--eval-samples", type=int, help="Episodes per held-out task.  [default: 1]")
@click.option(
    "--keep-weights",
    type=click.Choice(["best", "all", "none"]),
    help="Which evaluated weights to keep; 'best' keeps the last too.  [default: best]",
)
@click.option("--warm-start", metavar="POLICY", help="First run SFT on this policy's episodes.")
@click.option("--warm-start-steps", type=int, help="SFT steps.  [default: 2400]")
@click.option("--label", help="The run's name.  [default: grpo]")
@tag_option()
@click.option(
    "--output-dir", type=PATH, help="For checkpoints and evidence.  [default: in the home]"
)
@click.option(
    "--resume",
    metavar="RUN",
    shell_complete=complete_run,
    help="Resume a stopped training from its last checkpoint.",
)
@json_option
@mlflow_option
@home_option
def train(as_json: bool, **options: Any) -> None:
    """Train a model on an environment or a dataset with TRL's GRPO, and record everything."""
    from rollbook.training.command import train

    with redirect_stdout(sys.stderr):  # TRL and a user's environment may print
        result = train(**options)

    from rollbook.api.runs import list_checkpoints
    from rollbook.reports.terminal import runs_table

    checkpoints = list_checkpoints(result)
    evidence = f"{result.run.params['output_dir']}/evidence"
    if as_json:
        listed = runs_json(checkpoints, {})
        echo_json(result.as_dict() | {"checkpoints": listed, "evidence": evidence})
    else:
        click.echo(f"{result!r}\n\n{runs_table(checkpoints)}\n\nThe evidence is in {evidence}")
