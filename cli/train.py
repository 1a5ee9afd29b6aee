"""Commands that train a model, and write a training's evidence."""

import sys
from contextlib import redirect_stdout
from pathlib import Path
from typing import Any

import click

from .options import (
    PATH,
    SectionedCommand,
    complete_run,
    dataset_options,
    echo_json,
    echo_result,
    env_arg_option,
    env_option,
    home_option,
    json_option,
    max_steps_option,
    mlflow_option,
    mode_option,
    parse_pairs,
    run_argument,
    section,
    tag_option,
    task_options,
    tools_option,
    warn,
)
from .runs import runs_json


@click.command(cls=SectionedCommand)
@section("The model")
@click.option("--model", help="A Transformers folder or Hub name, or 'scratch' for a tiny new one.")
@click.option("--temperature", type=float, help="Sampling temperature.  [default: 1]")
@click.option("--max-tokens", type=int, help="Maximum tokens per turn.  [default: 256]")
@tools_option()
@dataset_options
@section("An environment, in place of a dataset")
@env_option()
@env_arg_option()
@task_options
@click.option("--seeds", help="The seeds to train on.  [default: 0-999]")
@mode_option
@max_steps_option
@section("Training")
@click.option("--steps", type=int, help="Optimizer steps.  [default: 100]")
@click.option("--group-size", type=int, help="Rollouts per task (num_generations).  [default: 8]")
@click.option("--groups", type=int, help="Groups per step.  [default: 4]")
@click.option("--learning-rate", type=float, help="[default: 1e-6, or 3e-4 from scratch]")
@click.option("--seed", type=int, help="The trainer's random seed.  [default: 0]")
@click.option(
    "--grpo",
    multiple=True,
    metavar="NAME=VALUE",
    callback=parse_pairs,
    help="Any other field of TRL's GRPOConfig. May be repeated.",
)
@click.option("--warm-start", metavar="POLICY", help="First run SFT on this policy's episodes.")
@click.option("--warm-start-steps", type=int, help="SFT steps.  [default: 2400]")
@click.option(
    "--stop-on",
    metavar="KIND",
    multiple=True,
    callback=lambda _, __, kinds: list(kinds) or None,
    help="Save and stop at a problem of this kind, such as non_finite. May be repeated.",
)
@click.option(
    "--resume",
    metavar="RUN",
    shell_complete=complete_run,
    help="Resume a stopped training from its last checkpoint.",
)
@section("Held-out evaluation")
@click.option(
    "--eval-dataset", help="Held-out prompts.  [default: a fifth of --dataset, up to 100]"
)
@click.option("--eval-seeds", help="Held-out seeds.  [default: the 100 after --seeds]")
@click.option("--eval-every", type=int, help="Also evaluate every N steps.")
@click.option("--eval-samples", type=int, help="Episodes per held-out task.  [default: 1]")
@click.option(
    "--keep-weights",
    type=click.Choice(["best", "all", "none"]),
    help="Which evaluated weights to keep; 'best' keeps the last too.  [default: best]",
)
@section("Output")
@click.option("--label", help="The run's name.  [default: grpo]")
@tag_option()
@click.option(
    "--output-dir", type=PATH, help="For checkpoints and evidence.  [default: in the home]"
)
@json_option
@mlflow_option
@home_option
def train(as_json: bool, **options: Any) -> None:
    """Train a model with TRL's GRPO, and record every rollout."""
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


@click.command()
@run_argument("run")
@click.option("--output-dir", type=PATH, help="The folder to write.  [default: evidence/LABEL]")
@json_option
@home_option
def evidence(run: str, output_dir: Path | None, as_json: bool, home: str | None) -> None:
    """Write a training run's tables, charts and HTML report.

    RUN is a training run, or a label that was evaluated at several checkpoints.
    """
    from rollbook.api.export import evidence as write

    result = write(run, output_dir=output_dir, home=home)
    echo_result(result, as_json)
    warn(result.warnings)
