"""Commands that add to stored episodes: `annotate`, `review` and `rescore`."""

import sys
from collections.abc import Callable
from contextlib import redirect_stdout
from functools import partial
from typing import TYPE_CHECKING, Any

import click

from rollbook.text import one_line, plural

from .options import (
    PATH,
    SectionedCommand,
    answer_options,
    base_url_option,
    echo_result,
    filter_options,
    home_option,
    json_option,
    mlflow_option,
    reward_option,
    run_argument,
    sampling_option,
    section,
    success_option,
    tell,
    weight_option,
)

if TYPE_CHECKING:
    from rollbook.api.annotate import AnnotateResult
    from rollbook.api.rescore import RescoreResult

runs_argument = run_argument("runs", nargs=-1, required=True, metavar="RUN...")
limit_option = click.option("--limit", type=int, help="Score a sample of this many episodes.")


@click.command(cls=SectionedCommand)
@runs_argument
@click.option("--name", required=True, help="The annotation's name.")
@click.option(
    "--regex",
    metavar="PATTERN",
    help="Flag a match in the model's completions, reasoning or tool arguments.",
)
@click.option(
    "--function",
    metavar="MODULE:NAME",
    help="A function from an episode to a flag, number or text.",
)
@click.option(
    "--workers",
    type=int,
    help="Calls at once.  [default: as a judge's server allows, 8 for another judge, "
    "16 for an async function, or else 1]",
)
@section("A model as judge")
@click.option(
    "--judge", metavar="POLICY", help="A model that answers --question about each episode."
)
@click.option("--question", metavar="TEXT", help="The judge's question, by default of yes or no.")
@click.option(
    "--choices",
    metavar="A,B,...|auto",
    help="The answers that it chooses from. With auto it finds the kinds of failure itself.",
)
@click.option("--scale", metavar="LOW-HIGH", help="It answers with a whole number, as in 1-5.")
@base_url_option()
@click.option("--max-tokens", type=int, help="The most tokens that the judge's reply may have.")
@sampling_option
@click.option("--timeout", type=float, help="Seconds allowed for a call of the judge.")
@click.option("--price", metavar="IN,OUT", help="The judge's dollars per million tokens.")
@section("Your own mark")
@click.option(
    "--episode",
    type=click.IntRange(0, 2**63 - 1),
    metavar="ID",
    help="Mark this episode yourself.",
)
@click.option("--value", help="Your mark: true, false, a number or text.")
@click.option("--note", metavar="TEXT", help="The reason for your mark.")
@filter_options
@limit_option
@section("Output")
@json_option
@mlflow_option
@home_option
def annotate(runs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Add a flag, a number or text to stored episodes.

    Give one of --regex, --function, --judge and --episode. Running it again scores only what is
    new. An annotation works wherever an outcome does, as in 'compare --metric NAME'.
    """
    from rollbook.api.annotate import annotate

    _run_and_report(partial(annotate, *runs, **options), as_json)


@click.command()
@runs_argument
@click.option("--name", required=True, help="The judge's annotation.")
@click.option(
    "--sample", type=int, metavar="N", help="Draw N episodes in all, with those drawn before."
)
@click.option("--output", type=PATH, help="Write the sample to this CSV file, to be labelled.")
@click.option("--labels", type=PATH, help="Read episode_id and value from this CSV file.")
@json_option
@mlflow_option
@home_option
def review(runs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Correct a judge's rate with your labels of a random sample."""
    from rollbook.api.review import review

    result = review(*runs, **options)
    echo_result(result, as_json)


@click.command()
@runs_argument
@reward_option(help="The new reward, as for evaluate. May be repeated.")
@weight_option
@success_option(
    help="Set what counts as success: 'NAME>=X', or none. NAME is a reward term, an outcome, an "
    "annotation or total_reward."
)
@click.option("--name", help="The annotation that keeps it.  [default: the reward's name]")
@answer_options
@click.option("--timeout", type=float, help="Seconds allowed for each call of a reward.")
@click.option("--workers", type=int, help="Calls of a reward at once.  [default: 16]")
@limit_option
@json_option
@mlflow_option
@home_option
def rescore(runs: tuple[str, ...], as_json: bool, **options: Any) -> None:
    """Score stored episodes with another reward or success rule."""
    from rollbook.api.rescore import rescore

    _run_and_report(partial(rescore, *runs, **options), as_json)


def _run_and_report(run: Callable[[], "AnnotateResult | RescoreResult"], as_json: bool) -> None:
    with redirect_stdout(sys.stderr):  # a user's own code may print
        result = run()
    echo_result(result, as_json)
    if count := result.counts.failed_count:
        first = one_line(str(result.counts.first_failure), 300)
        tell(f"Error: {plural(count, 'episode')} could not be scored. The first is {first}")
        tell("The same command tries those again.")
        sys.exit(1)
