"""Warnings that make a comparison less trustworthy than it looks."""

from collections.abc import Iterator, Sequence

from rollbook.analysis.comparison.candidates import Candidate
from rollbook.analysis.comparison.settings import (
    TASK_SOURCES,
    SettingChange,
    setting_changes,
    version_obstacle,
)
from rollbook.analysis.comparison.sides import (
    REWARD,
    SUCCESS,
    Measure,
    PromptChange,
    Side,
    find_obstacle,
)
from rollbook.analysis.task_ids import several_prompts
from rollbook.records.first_prompt import CHECKSUM_PREFIX
from rollbook.records.run import Run
from rollbook.reports.terminal import how_to_complete
from rollbook.text import number, plural

_SETTINGS_SHOWN = 4


def run_warnings(side: Side) -> Iterator[str]:
    if (unscored := side.columns.unscored).any():
        yield (
            f"{side.name}: {unscored.sum():,} of {plural(unscored.size, 'episode')} errored or got "
            f"no score. {how_to_complete(side.run)}"
        )
    if (found := several_prompts(side.columns, side.task_codes)) and found.is_mixed_up:
        yield f"{side.name}: {found.describe()}"
    if side.run.status != "finished":
        yield f"{side.name} did not finish: its status is {side.run.status}."


def measure_warnings(side: Side, measure: Measure) -> Iterator[str]:
    if (rate := measure.pass_rate) and (short := side.samples.count_short(rate.k)):
        yield (
            f"{side.name}: {rate.name} leaves out {plural(short, 'task')} with fewer than "
            f"{plural(rate.k, 'sample')}."
        )
    if measure.is_usage and (
        count := side.usage[measure.name].count_unknown(side.columns.unscored)
    ):
        yield f"{side.name}: {measure.name} excludes {plural(count, 'episode')} with no value."


def pair_warnings(baseline: Side, side: Side, candidate: Candidate) -> Iterator[str]:
    both, result = f"{baseline.name} and {side.name}", candidate.deciding
    ours, theirs = baseline.run, side.run
    if ours.run_id == theirs.run_id:
        yield f"{side.name} is compared with itself."
    yield from _environment_warnings(both, ours, theirs)
    if not side.members:
        yield from task_warnings(baseline, side)
    if obstacle := baseline.match.obstacle or side.match.obstacle:
        yield f"{both} cannot be compared, since {obstacle.reason}."
        return
    for metric in candidate.metrics:
        if obstacle := find_obstacle(baseline, side, metric):
            yield f"{both} cannot be compared on {metric}, since {obstacle.reason}."
    if result.difference is None or result.verdict == "inconclusive":
        return
    if result.scope == "unpaired":
        yield (
            f"{both} have no task in common, so they are compared unpaired (Welch's t-test), "
            "and a difference may come from the tasks."
        )
    if result.p_value is None and result.tasks > 1:
        yield f"Nothing varies, so there is no test of {both}."
    elif result.p_value is None:
        yield f"One task is too few to tell {both} apart, whatever the difference."
    if any(find_obstacle(baseline, side, name) for name in (REWARD, SUCCESS)):
        return
    reward, success = (
        candidate.metrics[name].difference or 0 if name in candidate.metrics else 0
        for name in (REWARD, SUCCESS)
    )
    if min(reward, success) < 0 < max(reward, success):
        yield (
            f"Reward and success move opposite ways for {side.name}: reward changes by "
            f"{number(reward, signed=True)} and the success rate by {number(success, signed=True)}."
        )


def _environment_warnings(both: str, ours: Run, theirs: Run) -> Iterator[str]:
    if "dataset_hash" in ours.params and "dataset_hash" in theirs.params:
        return  # the hashes tell a renamed dataset from another one
    if ours.env and theirs.env and ours.env != theirs.env:
        yield f"{both} ran in different environments: {ours.env} and {theirs.env}."
    elif ours.env_version and theirs.env_version and ours.env_version != theirs.env_version:
        versions = f"{ours.env_version} and {theirs.env_version}"
        if not version_obstacle(ours, theirs):  # which has its own warning
            yield f"{both} ran in different versions of the environment: {versions}."


def task_warnings(baseline: Side, side: Side) -> Iterator[str]:
    """Signs that a task id does not name the same problem in both runs."""
    both, match = f"{baseline.name} and {side.name}", side.match
    if match.by_prompt:
        yield (
            f"{both} have the same prompts under different task ids, so "
            f"{plural(match.by_prompt, 'task')} {'was' if match.by_prompt == 1 else 'were'} "
            f"paired by prompt. Tasks are shown with the ids of {baseline.name}."
        )
    for change in match.changes:
        yield _prompt_change(both, change, match.shared_tasks)
    if settings := setting_changes(baseline.run, side.run, TASK_SOURCES):
        yield (
            f"{both} differ in their dataset or environment arguments, so a task id may not mean "
            f"the same problem in both: {_listed(settings)}."
        )


def _listed(settings: Sequence[SettingChange]) -> str:
    shown = list(map(str, settings[:_SETTINGS_SHOWN]))
    if (more := len(settings) - _SETTINGS_SHOWN) > 0:
        shown.append(f"and {more} more")
    return "; ".join(shown)


def _prompt_change(both: str, change: PromptChange, shared_tasks: int) -> str:
    (old, new), (first, second) = change.excerpts, change.episodes
    example = f"For example, episode {first} has {old!r} and episode {second} has {new!r}."
    if change.part == "rendered":
        return f"{both} format the same messages with different chat templates. {example}"
    where = f"in {change.tasks:,} of their {plural(shared_tasks, 'paired task')}"
    if change.part == "system":
        return f"{both} have different system prompts {where}. {example}"
    if old.startswith(CHECKSUM_PREFIX):
        return f"{both} ran different versions of the task {where}. {example}"
    return f"{both} have different user prompts {where}. {example}"
