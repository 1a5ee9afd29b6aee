"""`compare` and `leaderboard`: which runs are better. They only read the store."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import TYPE_CHECKING

from rollbook.analysis.comparison.arms import (
    REWARD,
    Arm,
    choose_measures,
    find_obstacle,
    tell_apart,
)
from rollbook.analysis.comparison.headlines import TASKS_SHOWN
from rollbook.analysis.comparison.leaderboard import Cell, best_first, rank_column
from rollbook.analysis.comparison.warnings import run_warnings, task_warnings
from rollbook.errors import InputError
from rollbook.records.run import BEST, Run, RunFilter
from rollbook.reports.leaderboard import (
    LeaderboardResult,
)
from rollbook.reports.terminal import uncorrected_note
from rollbook.results.comparison import (
    compare_recipes,
    compare_runs,
    match_stored_tasks,
    with_choices,
    with_failed_annotations,
)
from rollbook.runs.reporting import Comparison as Comparison
from rollbook.runs.reporting import Report, Reportable
from rollbook.runs.results import RunResult, expand_best, locate_runs, means_best, resolve_runs
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.reader import read_frame
from rollbook.store.recipes import Evaluations, by_benchmark, find_evaluations, full_runs, only_one
from rollbook.store.runs import resolve_run
from rollbook.store.selection import Selection

if TYPE_CHECKING:
    from pandas import DataFrame


def compare(
    baseline: str | RunResult,
    *candidates: str | RunResult,
    metric: str = REWARD,
    lower_is_better: bool = False,
    by: str | None = None,
    across_runs: bool = False,
    env: str | None = None,
    all_tasks: bool = False,
    home: StrPath | None = None,
) -> Comparison:
    """Compare each candidate with the baseline, paired by task.

    A run is a RUN as on the command line, or what `evaluate` returned. A training or a checkpoint
    series stands for its last checkpoint; given alone, each later checkpoint is compared
    with its first. `metric` decides the headline: `total_reward`, `success`, `score`, an
    outcome, a reward term, or one such as `pass@8`, `pass^4`, `output_tokens` or `cost`.
    `lower_is_better` is for an outcome whose environment does not declare that.

    `by` also compares each slice of a dataset column, scenario, difficulty or annotation.
    `across_runs` takes every run of each label, and `env` only those on that dataset or
    environment. `all_tasks` lists every task that changed, and not only the largest changes.
    """
    place, references = locate_runs((baseline, *candidates), home)
    shown = None if all_tasks else TASKS_SHOWN
    with Store(place) as store:
        if across_runs or env is not None:
            if not candidates:
                raise InputError("--across-runs and --env compare labels: name two or more")
            named = (expand_best(store, name) for name in references)
            found = [find_evaluations(store, names, RunFilter(env=env)) for names in named]
            warnings = [warning for _, own in found for warning in own]
        if across_runs:
            recipes = {name: runs for name, (runs, _) in zip(references, found, strict=True)}
            best = [run for name in recipes if means_best(store, name) for run in recipes[name]]
            result = compare_recipes(store, recipes, metric, lower_is_better, by, shown, best)
        else:
            chosen = references if env is None else [runs[0].run_id for runs, _ in found]
            runs, repeated = resolve_runs(store, chosen)
            warnings = repeated if env is None else warnings + _only_newest(references, found)
            labels = (
                name.removesuffix(BEST) if means_best(store, name) else name for name in chosen
            )
            if any(resolve_run(store, label)[1] for label in labels):
                warnings.append(
                    "--across-runs uses every run of a label, and --env those on one dataset."
                )
            best = [
                run for name, run in zip(references, runs, strict=True) if means_best(store, name)
            ]
            result = compare_runs(store, runs, metric, lower_is_better, by, shown, best)
    return Comparison(**vars(result.with_warnings(warnings)), home=place)


def _only_newest(references: list[str], found: list[Evaluations]) -> list[str]:
    return [
        only_one(name, runs, runs[0])
        for name, (runs, _) in zip(references, found, strict=True)
        if len(runs) > 1
    ]


class Leaderboard(LeaderboardResult, Reportable):
    """The result of `leaderboard`. It prints as `rollbook leaderboard` does."""

    home: Home
    """Where the runs are stored."""

    def to_pandas(self) -> "DataFrame":
        """A data frame with a row for each cell of the leaderboard."""
        import pandas

        return pandas.DataFrame(self.as_dict()["cells"])

    def _report(self, store: Store) -> Report:
        from rollbook.reports.pages.saved import leaderboard_report

        runs = [run for cell in self.cells for run in cell.runs]
        return Report("leaderboard", leaderboard_report(store, self), runs, self.metric)

    def _repr_html_(self) -> str:
        from rollbook.reports.pages.saved import leaderboard_html

        return leaderboard_html(self)


def leaderboard(
    *runs: str | RunResult,
    tags: Mapping[str, object] | None = None,
    env: str | None = None,
    metric: str = REWARD,
    lower_is_better: bool = False,
    across_runs: bool = False,
    home: StrPath | None = None,
) -> Leaderboard:
    """Rank runs in a table with a row for each label and a column for each dataset or environment.

    A label stands for its newest run on each, or with `across_runs` for the mean of them all. With
    no `runs`, every label takes part. `tags` and `env` keep only the runs that have them.
    """
    place, references = locate_runs(runs, home)
    with Store(place) as store:
        wanted = RunFilter(tags or {}, env=env)
        result = rank_labels(store, references, wanted, metric, lower_is_better, across_runs)
    return Leaderboard(**vars(result), home=place)


def rank_labels(
    store: Store,
    references: list[str],
    wanted: RunFilter,
    metric: str,
    lower_is_better: bool,
    across_runs: bool,
) -> LeaderboardResult:
    named = {one: name for name in references for one in expand_best(store, name)}
    found, warnings = find_evaluations(store, list(named), wanted)
    asked = set(references)  # checkpoints that were named one by one each get a row
    rows = [(run.name if asked & {run.name, run.run_id} else run.label, run) for run in found]
    best = {one: name for one, name in named.items() if one != name}
    rows = [(best.get(run.run_id) or best.get(run.name) or name, run) for name, run in rows]
    picked = [run for name, run in rows if name in best.values()]
    cells: list[Cell] = []
    refusals = []
    for env, members in _columns(store, rows, metric, across_runs, warnings):
        try:
            members = with_choices(store, with_failed_annotations(store, members, metric), picked)
            measure = choose_measures(members, metric, lower_is_better)[0]
        except InputError as refusal:
            refusals.append(refusal)
            warnings.append(f"{env} is left out ({refusal}).")
            continue
        labels = dict.fromkeys(arm.name for arm in members)
        arms = [[arm for arm in members if arm.name == name] for name in labels]
        is_pooled = any(len(own) > 1 for own in arms)
        pooled = [Arm.of_recipe(own[0].name, own) if is_pooled else own[0] for own in arms]
        cells += rank_column(env, pooled, measure)
        if measure.name in members[0].frame.judged and not members[0].is_corrected(measure.name):
            warnings.append(f"{env}: {uncorrected_note(measure.name, measure.is_flag)}")
        warnings += [f"{env}: {warning}" for warning in _column_warnings(tell_apart(members))]
    if not cells:
        raise refusals[0]
    ranked = best_first(cells, measure.lower_is_better)
    return LeaderboardResult(metric=metric, cells=ranked, warnings=tuple(warnings))


def _columns(
    store: Store,
    rows: Sequence[tuple[str, Run]],
    metric: str,
    across_runs: bool,
    warnings: list[str],
) -> Iterator[tuple[str, list[Arm]]]:
    """Each column's name and runs. Runs that cannot be compared get columns of their own."""
    names = {run.run_id: name for name, run in rows}

    def load(run: Run) -> Arm:
        columns = read_frame(store, Selection.for_metrics(run.run_id))
        return Arm(run, names[run.run_id], columns)

    def choose(runs: Sequence[Run]) -> list[Run]:
        labelled = defaultdict(list)
        for run in runs:
            labelled[names[run.run_id]].append(run)
        chosen = []
        for name, own in labelled.items():
            full = full_runs(store, own, across_runs=across_runs)
            chosen += full if across_runs else full[:1]
            if len(own) > 1 and not across_runs:
                warnings.append(only_one(name, own, full[0]))
            elif short := [run.run_id for run in own if run not in full]:
                warnings.append(f"Left out of {name}, as they lack tasks: {', '.join(short)}.")
        return chosen

    for env, runs in by_benchmark([run for _, run in rows]).items():
        # Runs with no environment name are grouped by their tasks before one is chosen.
        is_named = runs[0].env is not None
        groups = _related(store, map(load, choose(runs) if is_named else runs), metric, warnings)
        for group in groups:
            first = group[0].run
            if not is_named:
                chosen = {run.run_id for run in choose([arm.run for arm in group])}
                group = [arm for arm in group if arm.run.run_id in chosen]
            yield f"{first.source} ({first.run_id})" if len(groups) > 1 else env, group


def _related(
    store: Store, arms: Iterable[Arm], metric: str, warnings: list[str]
) -> list[list[Arm]]:
    """Groups of runs that can be compared, each with its tasks under the ids of the first."""
    groups: list[list[Arm]] = []
    for arm in arms:
        why = ""
        for group in groups:
            matched = match_stored_tasks(store, group[0], arm)
            if not (obstacle := find_obstacle(group[0], matched, metric)):
                group.append(matched)
                break
            why = why or (
                f"{group[0].name} and {arm.name} have separate columns, since {obstacle.reason}. "
                f"{obstacle.fix}"
            )
        else:
            groups.append([arm])
            if why:
                warnings.append(why)
    return groups


def _column_warnings(members: Sequence[Arm]) -> Iterator[str]:
    for arm in members:
        yield from run_warnings(arm)
    found = (list(task_warnings(members[0], arm)) for arm in members[1:])
    yield from next(filter(None, found), ())  # warn only of the first run whose tasks differ
