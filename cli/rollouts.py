"""Commands that run episodes."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Any

import click
from click.core import ParameterSource

from .compare import gate_option, warn_and_gate
from .options import (
    PATH,
    SectionedCommand,
    base_url_option,
    combine,
    complete_run,
    dataset_option,
    dataset_options,
    echo_json,
    env_arg_option,
    env_option,
    home_option,
    json_option,
    judge_options,
    judge_url_option,
    max_steps_option,
    mlflow_option,
    mode_option,
    prompt_options,
    reward_option,
    run_argument,
    sampling_option,
    section,
    single_option,
    tag_option,
    task_options,
    tell,
    tools_option,
)
from .runs import episodes_text

if TYPE_CHECKING:
    from rollbook.runs.results import RunResult

_MAX_EPISODES_WITH_STEPS, _MAX_STEPS = 10, 200

seed_option = click.option("--seed", type=int, default=0, show_default=True, help="The seed.")
seeds_option = click.option(
    "--seeds",
    default="0,1,2",
    show_default=True,
    help="Seeds and ranges, as in 0-99,200. A repeated seed is another sample of it.",
)
workers_option = click.option(
    "--workers",
    type=int,
    help="Episodes to run at once.  [default: as a server allows, or else 4 to 32, by the machine]",
)
ray_option = click.option(
    "--ray", metavar="ADDRESS", help="Run on an existing Ray cluster: HOST:PORT, ray://... or auto."
)
environment_options = combine(env_option(default="stellarator", show_default=True), task_options)
plan_options = combine(
    click.option("--action-plan-file", type=PATH, help="A JSON list of actions."),
    click.option("--completion-file", type=PATH, help="A model's completion that holds the plan."),
    click.option("--label", help="The run's name.  [default: the command's name]"),
    tag_option(),
)
printing_options = combine(
    click.option("--verbose", is_flag=True, help="Print every episode, with its steps."),
    json_option,
    mlflow_option,
    home_option,
)
output_options = combine(
    section("Output"),
    click.option(
        "--output-dir",
        type=PATH,
        help="Write a JSON file of the episodes here.  "
        "[default: for plans and the stellarator, in the home]",
    ),
    printing_options,
)


@click.command(cls=SectionedCommand)
@section("The model")
@single_option(
    "--policy", help="A built-in name, module:function, openai:MODEL or hf:NAME_OR_PATH."
)
@single_option(
    "--completion-command",
    metavar="COMMAND",
    help="A shell command that reads the prompt on stdin and prints the completion.",
)
@base_url_option()
@click.option("--temperature", type=float, help="Sampling temperature; 0 is greedy.")
@click.option("--top-p", type=float, help="Probability mass for nucleus sampling.")
@click.option("--max-tokens", type=int, help="The most tokens that one completion may have.")
@sampling_option
@click.option(
    "--price",
    metavar="IN,OUT",
    help="Dollars per million input and output tokens, for a server that reports no cost.",
)
@dataset_options
@judge_options
@section("An environment, in place of a dataset")
@environment_options
@env_arg_option()
@seeds_option
@mode_option
@max_steps_option
@section("Episodes")
@click.option(
    "--samples", type=int, default=1, show_default=True, help="Episodes for each row or seed."
)
@tools_option()
@click.option(
    "--max-turns",
    type=int,
    help="Cut an episode off after this many model calls.  [default: 50 in a row that call tools]",
)
@click.option(
    "--timeout",
    type=float,
    help="Seconds allowed for a completion, retries included, and for each reward and tool call.  "
    "[default: 600 for a command or a server, otherwise no limit]",
)
@workers_option
@ray_option
@section("Naming the run")
@click.option("--label", default="model", show_default=True, help="The run's name.")
@click.option("--checkpoint-step", type=int, help="The training step of the model under test.")
@tag_option()
@section("Comparing with another run")
@click.option(
    "--against",
    metavar="RUN",
    shell_complete=complete_run,
    help="Compare with this run afterwards. Its seeds are the default.",
)
@click.option("--metric", metavar="NAME", help="The metric that decides.  [default: total_reward]")
@gate_option
@click.option("--stop-early", is_flag=True, help="Stop as soon as that verdict is known.")
@click.option(
    "--margin", type=float, help="Also stop once the difference is known to be smaller than this."
)
@click.option(
    "--reward-range",
    metavar="LOW,HIGH",
    help="The least and the most that the metric can be. --stop-early needs it, except for flags.",
)
@output_options
def evaluate(verbose: bool, as_json: bool, fail_if_worse: bool, **options: Any) -> None:
    """Evaluate a model on a dataset or an environment."""
    from rollbook.api.evaluate import evaluate

    if fail_if_worse and options["against"] is None:
        raise click.UsageError("--fail-if-worse needs --against RUN.")
    if click.get_current_context().get_parameter_source("seeds") is ParameterSource.DEFAULT:
        del options["seeds"]
    _run_and_report(partial(evaluate, **options), verbose, as_json, fail_if_worse)


@click.command(cls=SectionedCommand)
@run_argument("run")
@click.option(
    "--retry-errors", is_flag=True, help="Also rerun the episodes that errored or got no score."
)
@click.option("--allow-changes", is_flag=True, help="Go on though the model or a reward differs.")
@click.option("--yes", "-y", is_flag=True, help="Run what another user stored without asking.")
@click.option("--workers", type=int, help="Episodes to run at once.  [default: as before]")
@click.option("--timeout", type=float, help="Seconds for a completion.  [default: as before]")
@ray_option
@section("What the run could not store")
@single_option("--policy", help="Pass the policy again if it could not be saved with the run.")
@click.option(
    "--completion-command",
    metavar="COMMAND",
    help="Pass the command again if a secret in it was masked.",
)
@base_url_option(help="The server of openai:MODEL.  [default: as before, or OPENAI_BASE_URL]")
@click.option("--env", help="Pass the environment again if it could not be saved with the run.")
@env_arg_option(help="Pass the environment's arguments again if one is a secret.")
@dataset_option(help="Pass the dataset again if it has moved, or could not be saved with the run.")
@reward_option(help="Pass the rewards again if they could not be saved with the run.")
@judge_url_option(help="The judge's server, if it has moved or has a secret in its address.")
@tools_option(help="Pass the tools again if they could not be saved with the run.")
@section("Output")
@click.option("--output-dir", type=PATH, help="Where the JSON file goes.  [default: as before]")
@printing_options
def resume(verbose: bool, as_json: bool, **options: Any) -> None:
    """Continue an interrupted run."""
    from rollbook.api.evaluate import resume
    from rollbook.runs.resuming import UnconfirmedError
    from rollbook.text import one_line

    try:
        _run_and_report(partial(resume, **options), verbose, as_json)
    except UnconfirmedError as error:
        if not (sys.stdin and sys.stdin.isatty()):
            raise
        click.confirm(f"The {one_line(error.warning)}. Go on?", abort=True, err=True)
        options["yes"] = True
        _run_and_report(partial(resume, **options), verbose, as_json)


@click.command()
@click.option(
    "--seed", type=int, default=0, show_default=True, help="The seed, or a dataset's row from 0."
)
@dataset_option()
@prompt_options
@environment_options
@mode_option
@click.option("--output-file", type=PATH, help="Write the JSON here, and not to stdout.")
def prompt(output_file: Path | None, dataset: str | None, seed: int, **options: Any) -> None:
    """Print what a model is shown at the start of an episode."""
    from rollbook.api.evaluate import dataset_prompt, first_prompt
    from rollbook.errors import refuse_options
    from rollbook.files.json_files import strict_json
    from rollbook.files.text import replacing

    of_env = {name: options.pop(name) for name in ("env", "scenario", "difficulty", "mode")}
    with redirect_stdout(sys.stderr):
        if dataset is None:
            refuse_options("--dataset", **options)
            shown = first_prompt(seed=seed, **of_env)
        else:
            if click.get_current_context().get_parameter_source("env") is ParameterSource.DEFAULT:
                del of_env["env"]
            refuse_options("an environment", **of_env)
            shown = dataset_prompt(dataset, seed, **options)
    text = strict_json(shown, indent=2)
    if output_file:
        with replacing(output_file, "--output-file") as file:
            file.write(f"{text}\n".encode())
    click.echo(output_file or text)


@click.command(cls=SectionedCommand)
@plan_options
@section("The environment")
@seed_option
@environment_options
@output_options
def replay(seed: int, verbose: bool, as_json: bool, **options: Any) -> None:
    """Run the plan in a file on one seed."""
    from rollbook.api.evaluate import replay_plan

    _run_and_report(partial(replay_plan, "replay", seeds=seed, **options), verbose, as_json)


@click.command(cls=SectionedCommand)
@plan_options
@section("The environment")
@seeds_option
@environment_options
@workers_option
@output_options
def monitor(verbose: bool, as_json: bool, **options: Any) -> None:
    """Run the plan in a file on several seeds."""
    from rollbook.api.evaluate import replay_plan

    _run_and_report(partial(replay_plan, "monitor", **options), verbose, as_json)


def _run_and_report(
    run: Callable[[], "RunResult"], verbose: bool, as_json: bool, gate: bool = False
) -> None:
    with redirect_stdout(sys.stderr):  # a user's own code may print, and stdout is for results
        result = run()

    from rollbook.reports import transcript
    from rollbook.runs.writer import ALL_ERRORED
    from rollbook.text import one_line

    count, errors = map(result.summary.count, ("episode_count", "error_episode_count"))
    if result.file and not as_json:
        click.echo(result.file)
    if as_json:
        echo_json(result.as_dict())
    elif result.comparison and not verbose:
        click.echo(repr(result))
    else:
        click.echo(f"{result!r}\n")
        # The stellarator's output is a fixed format, which lists every episode.
        is_fixed = result.run.env == "stellarator"
        is_short = is_fixed or count * (result.metrics["mean_n_steps"] or 0) <= _MAX_STEPS
        has_steps = "dataset_hash" not in result.run.params  # a dataset's only step is its grading
        if verbose or (has_steps and is_short and count <= _MAX_EPISODES_WITH_STEPS):
            for numbered in result.numbered_episodes():
                click.echo(transcript.episode_steps(*numbered))
        else:
            click.echo(episodes_text(result, list_all=is_fixed))
    if result.comparison:
        if not as_json:
            click.echo(f"\n{result.comparison.text}")
        warn_and_gate(result.comparison, gate)
    if result.run.status == "failed" and result.run.error != ALL_ERRORED:
        tell(f"Error: {one_line(str(result.run.error))}")
        tell(f"Once that is fixed, 'rollbook resume {result.run_id} --retry-errors' goes on.")
        sys.exit(1)
    if errors:
        reason = next(episode.error for episode in result.episodes() if episode.error)
        tell(f"Error: {errors} of {count} episodes errored. The first: {one_line(reason, 300)}")
        tell(f"'rollbook resume {result.run_id} --retry-errors' reruns them.")
        sys.exit(1)
