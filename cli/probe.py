"""`rollbook probe`."""

import sys
from contextlib import redirect_stdout
from typing import Any

import click

from .env_options import (
    base_url_option,
    column_options,
    dataset_option,
    env_arg_option,
    env_option,
    judge_options,
    max_steps_option,
    mode_option,
    reward_option,
    success_option,
    task_options,
)
from .options import GATE_FAILED, complete_run, echo_json, home_option, json_option, mlflow_option


@click.command()
@dataset_option()
@reward_option(help="A reward to probe, as for evaluate. May be repeated.")
@judge_options
@base_url_option(help="The same as --judge-base-url.")
@click.option("--max-calls", type=int, help="The most calls of a judge.  [default: 1000]")
@column_options
@click.option(
    "--template",
    metavar="TEXT",
    help="What wraps an answer, as in '\\boxed{ANSWER}'.  [default: the best usual one]",
)
@click.option(
    "--limit", type=int, help="Use a sample of this many rows.  [default: 200, or 16 for a judge]"
)
@click.option("--timeout", type=float, help="Seconds after which a reward hangs.  [default: 5]")
@env_option()
@env_arg_option()
@task_options
@mode_option
@max_steps_option
@click.option("--seeds", help="The environment's seeds.  [default: 0-19]")
@click.option(
    "--from",
    "from_run",
    metavar="RUN",
    shell_complete=complete_run,
    help="Take this run's successful completions as the right answers, or its episodes as the "
    "honest ones.",
)
@success_option(help="Which episodes of --from are successes: 'NAME>=X'.  [default: its own]")
@click.option("--label", default="probe", show_default=True, help="The name of the attempts' run.")
@click.option(
    "--fail-on-finding", is_flag=True, help="Exit with code 3 if there is an exploit or a crash."
)
@json_option
@mlflow_option
@home_option
def probe(fail_on_finding: bool, as_json: bool, **options: Any) -> None:
    """Look for a reward's exploits before training, with no model."""
    from rollbook.api.probe import probe

    with redirect_stdout(sys.stderr):  # a user's own code may print
        result = probe(**options)
    if as_json:
        echo_json(result.as_dict())
    else:
        click.echo(repr(result))
    if fail_on_finding and (result.exploits or result.crashes):
        sys.exit(GATE_FAILED)
