"""The evidence's text: its verdict and warnings, and sample_trajectories.md."""

import math
from collections.abc import Iterator

import numpy as np

from rollbook.analysis import curves
from rollbook.analysis.checkpoints import choose_samples
from rollbook.analysis.comparison.headlines import headline
from rollbook.analysis.comparison.warnings import pair_warnings, run_warnings
from rollbook.analysis.summary import NOT_HELD_OUT, SCORED_REWARD, SCORED_SUCCESS, UNSCORED_RATE
from rollbook.records.episode import TERM_TOLERANCE, Episode
from rollbook.records.run import TRAINING
from rollbook.reports.evidence import words
from rollbook.reports.terminal import repeated_step
from rollbook.reports.transcript import moves, pairs, result_text
from rollbook.results.comparison import typical_pair
from rollbook.results.training import Training
from rollbook.store.episodes import load_episodes
from rollbook.store.runs import read_metrics, with_checkpoints
from rollbook.text import backticks, fenced, number, one_line, plural

_ROUNDING = 1e-3
_NAMES = {
    curves.CUMULATIVE: "total",
    curves.TERMINAL: "terminal",
    curves.SHAPING: "shaping",
    curves.STEPS: "steps per episode",
}
RULE = (
    "These are the tasks with the highest, the median and the lowest change in mean reward. "
    "If a task has several episodes, the pair closest to its mean change is shown."
)
_MOST_STEPS, _MOST_TEXT = 200, 2000


def title(column: str) -> str:
    """A column's name, as a chart shows it."""
    if column.startswith("term/"):
        return column.removeprefix("term/")
    spelt_out = column.removesuffix("_acc") + " accuracy" if column.endswith("_acc") else column
    return _NAMES.get(column, spelt_out.replace("_", " "))


def shown_metrics(table: curves.StepTable) -> list[str]:
    """The metrics that have a value, except any that would only repeat another."""
    redundant = {curves.TOTAL}
    if not any(row.get(UNSCORED_RATE).value for row in table.rows):
        redundant |= {SCORED_REWARD, SCORED_SUCCESS, UNSCORED_RATE}
    if not any(row.get(curves.STEPS).value for row in table.rows):
        redundant.add(curves.STEPS)
    return [name for name in table.columns if table.has(name) and name not in redundant]


def which_tasks(training: Training) -> str:
    kinds = {
        True: "held-out tasks",
        False: "training tasks (not held out)",
        None: "evaluation tasks",
    }
    return kinds[training.held_out]


def verdict(training: Training) -> str | None:
    if not (ends := training.before_after):
        return None
    text = headline(ends.baseline, ends.candidate)
    uses_env_reward = any(map(_differing_totals, ends.played))
    return text.replace(" on total_reward", " on env_reward") if uses_env_reward else text


def warnings(training: Training) -> list[str]:
    return list(dict.fromkeys([*_on_checkpoints(training), *_on_rollouts(training)]))


def _on_checkpoints(training: Training) -> Iterator[str]:
    if training.held_out is False:
        yield NOT_HELD_OUT
    elif shared := _trained_and_evaluated(training):
        yield f"Not fully held out: the run also trained on {plural(shared, 'evaluation task')}."
    for child in training.children:
        if child.status != "finished":
            yield f"{child.name} is left out: its status is {child.status}."
    yield from _on_repeated_steps(training)
    if not (ends := training.before_after):
        return
    before, after = ends.steps
    if before > 0:
        yield f"'Before' is step {before:,}: no earlier checkpoint was evaluated."
    if after < training.last_step:
        yield f"'After' is step {after:,} of {training.last_step:,}: no later one was evaluated."
    for side in ends.arms:
        yield from run_warnings(side)
    yield from pair_warnings(*ends.arms, ends.candidate)
    if differing := sum(map(_differing_totals, ends.played)):
        yield (
            "Rewards here are the environment's own totals (env_reward). In "
            f"{plural(differing, 'episode')} that differs from total_reward, which 'compare' uses."
        )


def _on_repeated_steps(training: Training) -> Iterator[str]:
    """checkpoint_evals.csv has one row per step, so name any other source of values for it."""
    store, parent = training.store, training.run
    finished = [run for run in with_checkpoints(store, parent)[1:] if run.status == "finished"]
    imported = curves.by_step(read_metrics(store, parent.run_id), "checkpoint_evals/")
    rows = {row.step: row for row in training.evaluations.rows}
    for checkpoint in training.checkpoints:
        run, step = checkpoint.run, checkpoint.run.checkpoint_step or 0
        if older := [r for r in finished if r.checkpoint_step == step and r.run_id != run.run_id]:
            yield repeated_step(run, older)
        if step in imported and not _agrees(imported[step], rows[step]):
            yield (
                f"The imported checkpoint_evals.csv has other values at step {step:,}. "
                f"Tables and charts use the episodes of run {run.run_id} instead."
            )


def _agrees(imported: dict[str, float | None], row: curves.StepRow) -> bool:
    measured = {name: row.get(name).value for name in imported} | {"episodes": row.count}
    return all(
        math.isclose(value, theirs, abs_tol=_ROUNDING)
        for name, value in measured.items()
        if value is not None and (theirs := imported.get(name)) is not None
    )


def _on_rollouts(training: Training) -> Iterator[str]:
    run, columns = training.run, training.rollouts.frame
    if run.kind == TRAINING and run.status != "finished":
        yield f"Training has not finished: it is {run.status}, at step {training.last_step:,}."
    if unscored := int(columns.unscored.sum()):
        yield (
            f"{unscored:,} of {plural(len(columns.ids), 'rollout')} have no score. As in the "
            "trainer's log, the curves are means of the others."
        )
    if rest := len(columns.ids) - sum(row.places.size for row in training.components.rows):
        yield f"Tables and charts exclude {plural(rest, 'rollout')} that no logged update covers."


def _trained_and_evaluated(training: Training) -> int:
    evaluated = {task for checkpoint in training.checkpoints for task in checkpoint.frame.tasks}
    return len(evaluated.intersection(training.rollouts.frame.tasks))


def _differing_totals(checkpoint: curves.RunEpisodes) -> int:
    slack = TERM_TOLERANCE * np.maximum(checkpoint.frame.step_count, 1)
    return int(np.sum(np.abs(checkpoint.frame.reward - checkpoint.total_reward) > slack))


def sample_trajectories(training: Training) -> str | None:
    if not ((ends := training.before_after) and ends.candidate.tasks):
        return None
    blocks = [
        f"# Sample episodes of {_code(training.run.label)}",
        f"The same {words.which_tasks(training)}, before and after. {RULE}",
    ]
    for title, task in choose_samples(ends.candidate):
        pair = typical_pair(training.store, ends.candidate.run, ends.candidate.measure, task)
        blocks += [
            f"## {title}: {_code(task.task)}",
            f"Mean reward goes from {number(task.baseline_mean)} to {number(task.candidate_mean)} "
            f"({number(task.difference, signed=True)}).",
        ]
        sides = zip(
            ("Before", "After"), ends.steps, load_episodes(training.store, pair), strict=True
        )
        for when, step, (episode_id, episode) in sides:
            blocks += [f"### {when}: step {step}, episode {episode_id}", *_episode(episode)]
    return "\n\n".join(blocks) + "\n"


def _episode(episode: Episode) -> Iterator[str]:
    facts = [f"- Result: {result_text(episode)}"]
    if episode.env_reward not in (None, episode.total_reward):
        facts.append(f"- The environment's own total: {number(episode.env_reward)}")
    if episode.outcomes:
        facts.append(f"- Outcomes: {_code(pairs(episode.outcomes), 600)}")
    if episode.terms:
        facts.append(f"- Terms: {_code(pairs(episode.terms, signed=True), 600)}")
    yield "\n".join(facts)
    if episode.steps:
        yield "\n".join(_steps(episode))
    elif episode.turns:
        for name in ("prompt", "completion"):
            if text := getattr(episode.turns[-1], name):
                cut = "…" if len(text) > _MOST_TEXT else ""
                yield f"The {name}:\n\n{fenced(text[:_MOST_TEXT] + cut)}"


def _steps(episode: Episode) -> Iterator[str]:
    yield "| step | action | reward | total |\n|---:|---|---:|---:|"
    for move in list(moves(episode))[:_MOST_STEPS]:
        # "|" would end the cell even inside code, and cannot be escaped after a backslash.
        action = _code(move.action.replace("|", "\N{BROKEN BAR}"))
        rewards = (number(value, signed=True) for value in (move.step.reward, move.total))
        yield f"| {move.index} | {action} | {' | '.join(rewards)} |"
    if len(episode.steps) > _MOST_STEPS:
        yield f"\nOnly the first {_MOST_STEPS} of {len(episode.steps):,} steps are shown."


def _code(text: str, limit: int = 200) -> str:
    text = one_line(text, limit)
    ticks, space = backticks(text, 1), " " if "`" in text or not text else ""
    return f"{ticks}{space}{text}{space}{ticks}"
