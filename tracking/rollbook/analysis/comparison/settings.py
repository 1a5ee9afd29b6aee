"""The settings in which two runs differ, and those that rule out a verdict."""

import re
from collections.abc import Iterable
from itertools import filterfalse
from typing import Any, NamedTuple

from rollbook.analysis.estimates import PassRate
from rollbook.analysis.summary import TERM_PREFIX
from rollbook.records.run import (
    MIXED_REWARDS,
    REWARD_CODE,
    ROLLOUT_KINDS,
    RewardVersion,
    Run,
    SuccessRule,
)
from rollbook.text import one_line

# The parameters in which Rollbook, Inspect and verifiers record where a run's tasks came from.
TASK_SOURCES = ("dataset", "dataset_hash", "env_args", "task_args", "scenario", "difficulty")
_WITHOUT_EFFECT = ("workers", "held_out", "completion_command")
_VERIFIERS_RESULT = re.compile(r"avg_.*|date|time_ms")  # its metadata has these beside settings
_NOT_SET = "not set"
_OF_REWARD = ("total_reward", "mean_reward", "mean_scored_reward")
_OF_SUCCESS = ("success", "success_rate", "success_rate_scored")
_RESCORE = (
    "Score both alike with 'rollbook rescore BASELINE CANDIDATE --reward REWARD --name new', and "
    "give --metric new."
)
_GIT_COMMIT = re.compile(r"[0-9a-f]{40}")


class Obstacle(NamedTuple):
    """Why two runs can have no verdict, and what to do about it."""

    reason: str
    fix: str = "Evaluate both on one dataset."


class SettingChange(NamedTuple):
    name: str
    baseline: str
    candidate: str

    def __str__(self) -> str:
        return f"{self.name} is {one_line(self.baseline, 60)} and {one_line(self.candidate, 60)}"


def setting_changes(
    ours: Run, theirs: Run, names: Iterable[str] | None = None
) -> list[SettingChange]:
    """The settings that differ, among `names` or all. A renamed dataset counts as the same.

    A setting that only one run has counts only if Rollbook rolled out both, since it records every
    setting that is not the default and other tools may not.
    """
    shared = ours.params.keys() & theirs.params.keys()
    if names is None:
        records_all = ours.kind in ROLLOUT_KINDS and ours.kind == theirs.kind
        shared = ours.params.keys() | theirs.params.keys() if records_all else shared
        names = sorted(filterfalse(_VERIFIERS_RESULT.fullmatch, shared.difference(_WITHOUT_EFFECT)))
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


def version_obstacle(ours: Run, theirs: Run) -> Obstacle | None:
    """An obstacle if the environment's versions differ, since the results are then not comparable.

    A dataset's hash and tau2-bench's commit are exempt, since they imply no such thing.
    """
    old, new = ours.env_version, theirs.env_version
    if not (old and new) or old == new or (ours.env and theirs.env and ours.env != theirs.env):
        return None
    if "dataset_hash" in ours.params | theirs.params or _GIT_COMMIT.fullmatch(old):
        return None
    return Obstacle(
        f"they ran in different versions of the environment, {old} and {new}",
        "Evaluate both in one version.",
    )


def scoring_obstacle(ours: Run, theirs: Run, metric: str) -> Obstacle | None:
    """An obstacle if the runs have different rewards or success rules behind this metric."""
    if metric in _OF_REWARD and _rewards_differ(ours, theirs):
        changes = setting_changes(ours, theirs, ("rewards", "reward_funcs", "reward_weights"))
        return Obstacle(
            f"they were scored by different rewards: {changes[0]}",
            "Give --metric a reward term or a success that both have, or first run "
            "'rollbook rescore' on both with one reward.",
        )
    if metric in _OF_SUCCESS or PassRate.parse(metric):
        old, new = (SuccessRule.parse(run.params.get("success")) for run in (ours, theirs))
        if old and new and old.name and new.name and old != new:
            return Obstacle(
                f"success means {old} in one and {new} in the other",
                "Give both one rule, with 'rollbook rescore --success'.",
            )
    return _edited_reward(ours, theirs, metric)


def _edited_reward(ours: Run, theirs: Run, metric: str) -> Obstacle | None:
    """An obstacle if a reward behind this metric changed between the runs, or within one."""
    for run in (ours, theirs):
        for name in run.provenance.get(MIXED_REWARDS, ()):
            if _depends_on(run, metric, name):
                return Obstacle(
                    f"the reward {name} was changed partway through {run.name}", _RESCORE
                )
    old, new = (run.provenance.get(REWARD_CODE, {}) for run in (ours, theirs))
    for name in sorted(old.keys() & new.keys()):
        change = RewardVersion(*old[name]).change_from(RewardVersion(*new[name]))
        if change and _depends_on(ours, metric, name):
            return Obstacle(f"the reward {name} was changed, in {one_line(change, 80)}", _RESCORE)
    return None


def _depends_on(run: Run, metric: str, reward: str) -> bool:
    if not (metric in _OF_SUCCESS or PassRate.parse(metric)):
        return metric in (*_OF_REWARD, TERM_PREFIX + reward)
    stated = run.params.get("success")
    if rule := SuccessRule.parse(stated):
        return rule.name in (reward, "total_reward", "acc")
    return stated is not None  # some reward returns it


def _rewards_differ(ours: Run, theirs: Run) -> bool:
    """Whether the rewards and weights that `evaluate` or TRL recorded differ, ignoring order."""
    both = ours.params, theirs.params
    if all(params.get("rewards") for params in both):
        old, new = (set(str(params["rewards"]).split(" + ")) for params in both)
        return old != new
    if all(params.get("reward_funcs") and params.get("reward_weights") for params in both):
        before, after = (
            dict(zip(params["reward_funcs"], params["reward_weights"], strict=False))
            for params in both
        )
        return before != after
    return False


def has_same_rows(ours: Run, theirs: Run) -> bool:
    content = ours.params.get("dataset_hash")
    return content is not None and content == theirs.params.get("dataset_hash")


def _flattened(name: str, value: Any) -> dict[str, str]:
    if not isinstance(value, dict):
        return {} if value is None else {name: repr(value)}
    parts = (_flattened(f"{name}.{key}", item) for key, item in value.items())
    return {key: text for part in parts for key, text in part.items()}
