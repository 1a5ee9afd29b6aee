"""Warnings that make a comparison less trustworthy than it looks."""

from collections.abc import Iterator, Sequence
from typing import Any

import numpy as np

from rollbook.analysis.comparison.candidates import Candidate
from rollbook.analysis.comparison.pairing import line_up
from rollbook.analysis.comparison.sides import REWARD, SUCCESS, Measure, PromptChange, Side
from rollbook.analysis.estimates import is_binary
from rollbook.analysis.summary import count_overflows
from rollbook.analysis.task_ids import several_prompts
from rollbook.records.run import Run
from rollbook.reports.terminal import errors_left, overflow_text
from rollbook.store.first_prompts import CHECKSUM_PREFIX
from rollbook.text import interval, number, one_line, plural

# The parameters in which Rollbook, Inspect and verifiers record where a run's tasks came from.
_TASK_SOURCES = ("dataset", "dataset_hash", "env_args", "task_args", "scenario", "difficulty")
_SCORING = ("rewards", "success")
_SETTINGS_SHOWN = 4


def run_warnings(side: Side) -> Iterator[str]:
    errored = side.columns.errored
    if errored.any():
        yield (
            f"{side.name}: {errored.sum():,} of {plural(errored.size, 'episode')} errored, "
            "and the metrics exclude them."
        )
    if overflows := count_overflows(side.columns):
        yield f"{side.name}: {overflow_text(overflows)}"
    if (found := several_prompts(side.columns, side.task_codes)) and found.is_mixed_up:
        yield f"{side.name}: {found.describe()}"
    if side.run.status != "finished":
        yield f"{side.name} did not finish: its status is {side.run.status}."


def measure_warnings(side: Side, measure: Measure) -> Iterator[str]:
    if (rate := measure.pass_rate) and (short := side.samples.count_short(rate.k))[0]:
        yield (
            f"{side.name}: {rate.name} leaves out {plural(short[0], 'task')} with fewer than "
            f"{plural(rate.k, 'sample')}.{errors_left(short[1], rate.k)}"
        )
    if measure.is_usage and (count := side.usage[measure.name].count_unknown(side.columns.errored)):
        yield f"{side.name}: {measure.name} excludes {plural(count, 'episode')} with no value."


def pair_warnings(baseline: Side, side: Side, candidate: Candidate) -> Iterator[str]:
    both, result = f"{baseline.name} and {side.name}", candidate.deciding
    ours, theirs = baseline.run, side.run
    if ours.run_id == theirs.run_id:
        yield f"{side.name} is compared with itself."
    yield from _environment_warnings(both, ours, theirs)
    if not side.members:
        yield from task_warnings(baseline, side)
    yield from scoring_warnings(baseline, side)
    yield from _overflows_as_failures(baseline, side)
    if lost := len(_only_errors(baseline, side) | _only_errors(side, baseline)):
        yield f"Errors removed {plural(lost, 'task')} from comparing {both}, which can bias it."
    if result.difference is None:
        return
    if result.scope == "unpaired":
        yield (
            f"{both} have no task in common, so they are compared unpaired (Welch's t-test), "
            "and a difference may come from the tasks."
        )
    if result.p_value is None and result.tasks > 1:
        why = "Too few tasks were run" if result.scope == "sequential" else "Nothing varies"
        yield f"{why}, so there is no test of {both}."
    elif result.p_value is None:
        yield f"One task is too few to tell {both} apart, whatever the difference."
    reward, success = (
        candidate.metrics[name].difference or 0 if name in candidate.metrics else 0
        for name in (REWARD, SUCCESS)
    )
    if min(reward, success) < 0 < max(reward, success):
        yield (
            f"Reward and success move opposite ways for {side.name}: reward changes by "
            f"{number(reward, signed=True)} and the success rate by {number(success, signed=True)}."
        )


def scoring_warnings(baseline: Side, side: Side) -> Iterator[str]:
    if scoring := list(_setting_changes(baseline.run, side.run, _SCORING)):
        yield (
            f"{baseline.name} and {side.name} were scored differently, so a difference may come "
            f"from the scoring: {'; '.join(scoring[:_SETTINGS_SHOWN])}."
        )


def _environment_warnings(both: str, ours: Run, theirs: Run) -> Iterator[str]:
    if "dataset_hash" in ours.params and "dataset_hash" in theirs.params:
        return  # `source_changes` tells a renamed dataset from another one
    if ours.env and theirs.env and ours.env != theirs.env:
        yield f"{both} ran in different environments: {ours.env} and {theirs.env}."
    elif ours.env_version and theirs.env_version and ours.env_version != theirs.env_version:
        versions = f"{ours.env_version} and {theirs.env_version}"
        yield f"{both} ran in different versions of the environment: {versions}."


def _overflows_as_failures(baseline: Side, side: Side) -> Iterator[str]:
    both = baseline, side
    metric = SUCCESS if all(run.has(SUCCESS) for run in both) else REWARD
    is_rate = all(run.has(metric) and is_binary(run.values(metric)) for run in both)
    if not (is_rate and any(run.columns.overflowed.any() for run in both)):
        return
    values = (np.where(run.columns.overflowed, 0.0, run.values(metric)) for run in both)
    found = line_up(baseline, side, *values).weigh(is_flag=True)
    bounds = f" (95% interval {interval(found.interval, signed=True)})" if found.interval else ""
    yield (
        f"With context overflows as failures, {metric} changes by "
        f"{number(found.difference, signed=True)} from {baseline.name} to {side.name}{bounds}."
    )


def _only_errors(side: Side, other: Side) -> set[str]:
    """The tasks of both runs on which every episode of `side` errored."""
    tasks = side.columns.tasks
    return set(tasks).intersection(other.columns.tasks).difference(tasks[~side.columns.errored])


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
    if settings := source_changes(baseline.run, side.run):
        more = len(settings) - _SETTINGS_SHOWN
        yield (
            f"{both} differ in their dataset or environment arguments, so a task id may not mean "
            f"the same problem in both: {'; '.join(settings[:_SETTINGS_SHOWN])}"
            + (f"; and {more} more." if more > 0 else ".")
        )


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
    return (
        f"{both} have different user prompts {where}. {example} Unless only the prompt template "
        "changed, these ids name different problems, and the difference may come from the tasks."
    )


def source_changes(ours: Run, theirs: Run) -> list[str]:
    """How the sources of the runs' tasks differ. A dataset that was only renamed is the same."""
    content = ours.params.get("dataset_hash")
    is_same_data = content is not None and content == theirs.params.get("dataset_hash")
    names = [name for name in _TASK_SOURCES if not (is_same_data and name == "dataset")]
    return list(_setting_changes(ours, theirs, names))


def _setting_changes(ours: Run, theirs: Run, names: Sequence[str]) -> Iterator[str]:
    """A run that does not record a setting says nothing about it."""
    for name in names:
        if name not in ours.params or name not in theirs.params:
            continue
        old, new = (_flattened(name, run.params[name]) for run in (ours, theirs))
        for key in old | new:
            if (before := old.get(key, "not set")) != (after := new.get(key, "not set")):
                yield f"{key} is {one_line(before, 60)} and {one_line(after, 60)}"


def _flattened(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        return {} if value is None else {name: repr(value)}
    parts = (_flattened(f"{name}.{key}", item) for key, item in value.items())
    return {key: text for part in parts for key, text in part.items()}
