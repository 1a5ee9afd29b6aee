"""The settings in which two runs differ."""

from collections.abc import Iterable
from typing import Any, NamedTuple

from rollbook.records.run import ROLLOUT_KINDS, Run
from rollbook.text import one_line

# The parameters in which Rollbook, Inspect and verifiers record where a run's tasks came from.
TASK_SOURCES = ("dataset", "dataset_hash", "env_args", "task_args", "scenario", "difficulty")
_WITHOUT_EFFECT = ("workers", "held_out", "completion_command")
_NOT_SET = "not set"


class SettingChange(NamedTuple):
    name: str
    baseline: str
    candidate: str

    def __str__(self) -> str:
        return f"{self.name} is {one_line(self.baseline, 60)} and {one_line(self.candidate, 60)}"


def setting_changes(
    ours: Run, theirs: Run, names: Iterable[str] | None = None
) -> list[SettingChange]:
    """Among these parameters, or all. A dataset that was only renamed is the same.

    Rollbook records every setting that is not its default. Another tool's silence says nothing.
    """
    shared = ours.params.keys() & theirs.params.keys()
    if names is None:
        records_all = ours.kind in ROLLOUT_KINDS and ours.kind == theirs.kind
        shared = ours.params.keys() | theirs.params.keys() if records_all else shared
        names = sorted(shared.difference(_WITHOUT_EFFECT))
    changes = []
    for name in names:
        if name in shared and not (name == "dataset" and has_same_rows(ours, theirs)):
            old, new = (_flattened(name, run.params.get(name)) for run in (ours, theirs))
            values = ((key, old.get(key, _NOT_SET), new.get(key, _NOT_SET)) for key in old | new)
            changes += [SettingChange(*each) for each in values if each[1] != each[2]]
    return changes


def source_changes(ours: Run, theirs: Run) -> list[SettingChange]:
    """How the datasets, or the environments and their settings, differ."""
    changes = setting_changes(ours, theirs, TASK_SOURCES)
    is_renamed = has_same_rows(ours, theirs) or any(one.name == "dataset" for one in changes)
    if ours.env and theirs.env and ours.env != theirs.env and not is_renamed:
        changes.insert(0, SettingChange("the environment", ours.env, theirs.env))
    return changes


def has_same_rows(ours: Run, theirs: Run) -> bool:
    content = ours.params.get("dataset_hash")
    return content is not None and content == theirs.params.get("dataset_hash")


def _flattened(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        return {} if value is None else {name: repr(value)}
    parts = (_flattened(f"{name}.{key}", item) for key, item in value.items())
    return {key: text for part in parts for key, text in part.items()}
