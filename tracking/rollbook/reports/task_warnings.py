"""Warnings that two runs' paired tasks may not be the same problems."""

from collections.abc import Iterator
from typing import Any

from rollbook.analysis.comparison.sides import PromptChange, Side
from rollbook.records.run import Run
from rollbook.text import one_line, plural

# The parameters in which Rollbook, Inspect and verifiers record where a run's tasks came from.
_TASK_SOURCES = ("dataset", "env_args", "task_args", "scenario", "difficulty")
_SETTINGS_SHOWN = 4


def task_warnings(baseline: Side, side: Side) -> Iterator[str]:
    both, match = f"{baseline.name} and {side.name}", side.match
    if match.by_prompt:
        yield (
            f"{both} have the same prompts under different task ids, so "
            f"{plural(match.by_prompt, 'task')} {'was' if match.by_prompt == 1 else 'were'} "
            f"paired by prompt. Tasks are shown with the ids of {baseline.name}."
        )
    for change in match.changes:
        yield _prompt_change(both, change, match.shared_tasks)
    if settings := list(_setting_changes(baseline.run, side.run)):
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
    return (
        f"{both} have different user prompts {where}. {example} Unless only the prompt template "
        "changed, these ids name different problems, and the difference may come from the tasks."
    )


def _setting_changes(ours: Run, theirs: Run) -> Iterator[str]:
    """A run that does not record a setting says nothing about it."""
    for name in _TASK_SOURCES:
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
