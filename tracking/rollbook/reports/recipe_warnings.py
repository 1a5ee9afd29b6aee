"""What stops a comparison across runs, and what makes it less trustworthy than it looks."""

from collections.abc import Iterator, Mapping, Sequence

from rollbook.analysis.comparison.candidates import Candidate
from rollbook.analysis.comparison.sides import Side
from rollbook.errors import InputError
from rollbook.records.run import Run
from rollbook.reports.comparison_warnings import task_warnings
from rollbook.store.recipes import by_benchmark
from rollbook.text import plural

Recipes = Mapping[str, Sequence[Run]]


def check_recipes(recipes: Recipes) -> None:
    if len(recipes) < 2:
        raise InputError("--across-runs compares different labels: name two or more")
    benchmarks = by_benchmark([run for runs in recipes.values() for run in runs])
    if len(benchmarks) > 1:
        raise InputError(
            f"these runs are on different datasets or environments ({', '.join(benchmarks)}), so "
            "there is no one verdict: choose one with --env, or use 'rollbook leaderboard'"
        )
    for name, runs in recipes.items():
        if len(runs) < 2:
            raise InputError(
                f"{name} has {plural(len(runs), 'complete run')}, which cannot show how much its "
                "runs vary: give it 2 or more with this label, or leave out --across-runs"
            )


def recipe_warnings(
    recipes: Recipes, members: Sequence[Side], candidates: Sequence[Candidate]
) -> Iterator[str]:
    for name, runs in recipes.items():
        if stopped := [run.run_id for run in runs if run.early_stop]:
            yield f"Left out of {name}, as they stopped early: {', '.join(stopped)}."
        if len(steps := sorted({run.checkpoint_step or 0 for run in runs})) > 1:
            yield f"The runs of {name} end at different steps, from {steps[0]} to {steps[-1]}."
    for candidate in candidates:
        if count := candidate.deciding.unpaired_tasks:
            yield f"{candidate.name}: {plural(count, 'task')} left out, as some runs lack them."
    for other in members[1:]:
        if found := list(task_warnings(members[0], other)):
            yield from found
            return
