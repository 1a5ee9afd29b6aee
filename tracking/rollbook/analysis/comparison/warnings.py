"""Warnings that make a comparison less trustworthy than it looks."""

from collections.abc import Iterator, Mapping, Sequence

from rollbook.analysis.comparison.arms import (
    REWARD,
    SUCCESS,
    Arm,
    Measure,
    PromptChange,
    find_obstacle,
)
from rollbook.analysis.comparison.candidates import Candidate
from rollbook.analysis.comparison.settings import (
    TASK_SOURCES,
    SettingChange,
    setting_changes,
    version_obstacle,
)
from rollbook.analysis.comparison.verdicts import SliceComparison
from rollbook.analysis.slices import Slicing, slice_name
from rollbook.analysis.summary import how_to_complete
from rollbook.analysis.task_ids import several_prompts
from rollbook.records.episode import CHECKSUM_PREFIX
from rollbook.records.run import Run
from rollbook.text import number, plural

_SETTINGS_SHOWN = 4
Recipes = Mapping[str, Sequence[Run]]


def run_warnings(arm: Arm) -> Iterator[str]:
    if (unscored := arm.frame.unscored).any():
        yield (
            f"{arm.name}: {unscored.sum():,} of {plural(unscored.size, 'episode')} errored or got "
            f"no score. {how_to_complete(arm.run)}"
        )
    if (found := several_prompts(arm.frame, arm.task_codes)) and found.is_mixed_up:
        yield f"{arm.name}: {found.describe()}"
    if arm.run.status != "finished":
        yield f"{arm.name} did not finish: its status is {arm.run.status}."


def measure_warnings(arm: Arm, measure: Measure) -> Iterator[str]:
    if (rate := measure.pass_rate) and (short := arm.samples.count_short(rate.k)):
        yield (
            f"{arm.name}: {rate.name} leaves out {plural(short, 'task')} with fewer than "
            f"{plural(rate.k, 'sample')}."
        )
    if measure.is_usage and (count := arm.usage[measure.name].count_unknown(arm.frame.unscored)):
        yield f"{arm.name}: {measure.name} excludes {plural(count, 'episode')} with no value."


def pair_warnings(baseline: Arm, arm: Arm, candidate: Candidate) -> Iterator[str]:
    both, result = f"{baseline.name} and {arm.name}", candidate.deciding
    ours, theirs = baseline.run, arm.run
    if ours.run_id == theirs.run_id:
        yield f"{arm.name} is compared with itself."
    yield from _environment_warnings(both, ours, theirs)
    if not arm.members:
        yield from task_warnings(baseline, arm)
    if obstacle := baseline.match.obstacle or arm.match.obstacle:
        yield f"{both} cannot be compared, since {obstacle.reason}."
        return
    for metric in candidate.metrics:
        if obstacle := find_obstacle(baseline, arm, metric):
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
    if any(find_obstacle(baseline, arm, name) for name in (REWARD, SUCCESS)):
        return
    reward, success = (
        candidate.metrics[name].difference or 0 if name in candidate.metrics else 0
        for name in (REWARD, SUCCESS)
    )
    if min(reward, success) < 0 < max(reward, success):
        yield (
            f"Reward and success move opposite ways for {arm.name}: reward changes by "
            f"{number(reward, signed=True)} and the success rate by {number(success, signed=True)}."
        )


def _environment_warnings(both: str, ours: Run, theirs: Run) -> Iterator[str]:
    if "dataset_hash" in ours.params and "dataset_hash" in theirs.params:
        return  # the hashes tell a renamed dataset from another one
    if ours.env and theirs.env and ours.env != theirs.env:
        yield f"{both} ran in different environments: {ours.env} and {theirs.env}."
    elif ours.env_version and theirs.env_version and ours.env_version != theirs.env_version:
        versions = f"{ours.env_version} and {theirs.env_version}"
        if not version_obstacle(ours, theirs):  # an obstacle gets its own warning
            yield f"{both} ran in different versions of the environment: {versions}."


def task_warnings(baseline: Arm, arm: Arm) -> Iterator[str]:
    """Signs that a task id does not name the same problem in both runs."""
    both, match = f"{baseline.name} and {arm.name}", arm.match
    if match.by_prompt:
        yield (
            f"{both} have the same prompts under different task ids, so "
            f"{plural(match.by_prompt, 'task')} {'was' if match.by_prompt == 1 else 'were'} "
            f"paired by prompt. Tasks are shown with the ids of {baseline.name}."
        )
    for change in match.changes:
        yield _prompt_change(both, change, match.shared_tasks)
    if settings := setting_changes(baseline.run, arm.run, TASK_SOURCES):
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


def slicing_warnings(slicing: Slicing) -> Iterator[str]:
    if not slicing.is_of_tasks:
        yield (
            f"Episodes of one task differ in {slicing.by}, so each run's slice holds the episodes "
            "that happened to have that value, and a difference within a slice may come from that "
            "selection."
        )


def opposite_slices(name: str, slices: Sequence[SliceComparison]) -> Iterator[str]:
    """Points to a column along which the runs clearly move in opposite directions."""
    decided = [one for one in slices if one.verdict in ("better", "worse")]
    if len({one.verdict for one in decided}) == 2:
        ordered = sorted(decided, key=lambda one: one.result.difference or 0)
        first, second = (
            f"{one.verdict} on {slice_name(one.value)} "
            f"({number(one.result.difference, signed=True)})"
            for one in (ordered[-1], ordered[0])
        )
        yield f"{name} is {first} and {second}: --by {slices[0].by} shows each slice."


def recipe_warnings(
    recipes: Recipes, members: Sequence[Arm], candidates: Sequence[Candidate]
) -> Iterator[str]:
    picked = [member.run for member in members if member.chosen_from > 1]
    for name, runs in recipes.items():
        if stopped := [run.run_id for run in runs if run.early_stop]:
            yield f"Left out of {name}, as they stopped early: {', '.join(stopped)}."
        if len(steps := sorted({r.checkpoint_step or 0 for r in runs if r not in picked})) > 1:
            yield f"The runs of {name} end at different steps, from {steps[0]} to {steps[-1]}."
    for candidate in candidates:
        if count := candidate.deciding.unpaired_tasks:
            yield f"{candidate.name}: {plural(count, 'task')} left out, as some runs lack them."
    for other in members[1:]:
        if found := list(task_warnings(members[0], other)):
            yield from found
            return
