"""Summaries, and lists of runs and episodes, as they are printed."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rollbook.analysis.progress import Progress, overlaps_training
from rollbook.analysis.summary import TERM_PREFIX, Overflows, Summary
from rollbook.records.episode import Episode
from rollbook.records.run import Run
from rollbook.text import MISSING, interval, number, one_line, percent, plural, table

Figures = Mapping[str, float | None]

NOT_HELD_OUT = (
    "The checkpoints are not held out: they were evaluated on tasks that were also trained on, "
    "so a gain may not carry over to new tasks."
)
_ALWAYS_SHOWN = ("mean_total_reward", "success_rate")


def run_heading(run: Run) -> str:
    lines = [f"Run {run.run_id}: {one_line(run.name)} ({run.kind}, {run.status})"]
    version = f", version {run.env_version}" if run.env_version else ""
    facts = {"Environment": run.env and run.env + version, "Policy": run.policy, "Error": run.error}
    if overlaps_training(run):
        facts["Tasks"] = "not held out, since they were also trained on"
    return "\n".join(lines + [f"{name}: {one_line(v, 200)}" for name, v in facts.items() if v])


def progress_text(progress: Progress) -> str:
    """Where a training stands, in one line."""
    step, reward, count = progress.last_step, progress.reward, len(progress.checkpoint_steps)
    planned = f" of {progress.max_steps:,}" if progress.max_steps else ""
    parts = [f"step {step or 0:,}{planned}"]
    if reward:
        earlier = f" (at step {reward.step:,})" if reward.step != step else ""
        parts.append(f"latest reward {number(reward.value)}{earlier}")
    tasks = "held out" if progress.held_out else "not held out"
    parts.append(f"{plural(count, 'checkpoint')}, {tasks}" if count else "no checkpoint evaluated")
    return "; ".join(parts)


def training_text(run: Run, progress: Progress, summary: Summary) -> str:
    parts = [f"{run_heading(run)}\nProgress: {progress_text(progress)}"]
    if progress.rollouts:
        parts.append(f"Over the whole training: {summary_text(summary)}")
    if count := progress.eval_rollouts:
        parts.append(f"No figure counts the trainer's own evaluation: {plural(count, 'rollout')}.")
    return "\n\n".join(parts)


def episode_counts(summary: Summary) -> str:
    tasks, truncated = summary.count("task_count"), summary.count("truncated_episode_count")
    overflows = summary.overflows
    return (
        plural(summary.count("episode_count"), "episode")
        + (f" of {plural(tasks, 'task')}" if tasks else "")
        + f", {summary.count('error_episode_count')} errored"
        + (f" ({plural(overflows.episodes, 'context overflow')})" if overflows else "")
        + (f", {truncated} truncated" if truncated else "")
    )


def headline_metrics(summary: Summary) -> list[str]:
    """The means and rates worth a line, in reading order."""
    names = [
        *("mean_total_reward", "median_total_reward", "success_rate", "success_rate_with_errors"),
        *summary.correlations,
        *("parsed_rate", "mean_n_steps"),
    ]
    return [
        name
        for name in dict.fromkeys(names)
        if summary.metrics[name] is not None or name in _ALWAYS_SHOWN
    ]


def summary_text(summary: Summary) -> str:
    rows = [
        (
            name,
            number(summary.metrics[name]),
            interval(summary.intervals.get(name)),
            number(summary.metrics[summary.correlations[name]])
            if name in summary.correlations
            else "",
        )
        for name in headline_metrics(summary)
    ]
    header = ("metric", "value", "95% interval", "correlation with reward")
    parts = [episode_counts(summary), table(header, rows, right={1, 2, 3})]
    if summary.terms:
        by_size = sorted(summary.terms.items(), key=lambda item: -abs(item[1] or 0))
        terms = [
            (
                one_line(name, 60),
                number(paid, signed=True),
                interval(summary.intervals.get(TERM_PREFIX + name), signed=True),
            )
            for name, paid in by_size
        ]
        parts.append(table(("reward term", "per episode", "95% interval"), terms, right={1, 2}))
    if notes := list(summary_notes(summary)):
        parts.append("\n".join(notes))
    return "\n\n".join(parts)


def summary_notes(summary: Summary) -> Iterator[str]:
    """What a reader must know before trusting the figures."""
    if summary.overflows:
        yield overflow_text(summary.overflows)
    if summary.several_prompts and not summary.several_prompts.is_mixed_up:  # that is a warning
        yield summary.several_prompts.describe()
    has_reward = summary.metrics["mean_total_reward"] is not None
    if summary.count("task_count") == 1:
        yield "One task gives no interval for a mean."
    elif has_reward and "mean_total_reward" not in summary.intervals:
        yield "mean_total_reward has no interval: that needs tasks whose mean rewards differ."
    elif summary.count("episode_count") > 2 * summary.count("task_count") > 0:
        yield "The intervals count tasks, not episodes: they are about tasks like these."
    if (parsed := summary.metrics["parsed_rate"]) is not None and parsed < 0.5:
        yield (
            f"Of the completions, {percent(1 - parsed)} could not be parsed. Read one with "
            "'rollbook show RUN --episode ID'; if it is cut off, raise --max-tokens."
        )
    for name, count in summary.unknown.items():
        if summary.metrics[name] is not None and name != "success_rate_with_errors":
            yield f"{one_line(name, 60)} leaves out {plural(count, 'episode')} with no value."
    if count := summary.count("non_finite_count"):
        yield f"NaN or infinite, and left out of the means: {plural(count, 'value')}."


def overflow_text(overflows: Overflows) -> str:
    text = (
        f"{plural(overflows.episodes, 'episode')} overflowed the model's context window. Overflows "
        "are left out of the means, which therefore favour short episodes."
    )
    if overflows.metric is None:
        return text
    rate = "the success rate" if overflows.metric == "success" else "the mean reward"
    return (
        f"{text} With them as failures, {rate} is {number(overflows.rate_as_failures)} "
        f"instead of {number(overflows.rate)}."
    )


def runs_text(runs: Sequence[tuple[Run, Figures]], trainings: Mapping[str, Progress]) -> str:
    """A training's row has its latest reward: a mean over all its steps is of no one policy."""
    rows, lines = [], []
    for run, figures in runs:
        progress = trainings.get(run.run_id)
        rows.append((run, _latest_figures(progress) if progress else figures))
        if progress:
            lines.append(f"{one_line(run.name, 40)} ({run.run_id}): {progress_text(progress)}")
    return "\n\n".join(filter(None, [runs_table(rows), "\n".join(lines)]))


def _latest_figures(progress: Progress) -> Figures:
    return {
        "episode_count": progress.rollouts,
        "error_episode_count": progress.errors,
        "mean_total_reward": progress.reward.value if progress.reward else None,
    }


def runs_table(runs: Sequence[tuple[Run, Figures]]) -> str:
    header = ("run", "label", "kind", "env", "status", "episodes", "errors", "reward", "success")
    rows = [
        (
            *(run.run_id, one_line(run.name, 40), run.kind, one_line(run.env or MISSING, 30)),
            run.status,
            *(_whole(figures.get(name)) for name in ("episode_count", "error_episode_count")),
            *(number(figures.get(name)) for name in ("mean_total_reward", "success_rate")),
            f"{run.created_at:%Y-%m-%d %H:%M}",
        )
        for run, figures in runs
    ]
    return table((*header, "created (UTC)"), rows, right={5, 6, 7, 8})


def episodes_table(episodes: Iterable[tuple[int, Episode]]) -> str:
    header = ("episode", "task", "seed", "sample", "status", "steps", "reward", "success", "score")
    rows = []
    for episode_id, episode in episodes:
        figures = (episode.total_reward, episode.success, episode.score)
        rows.append(
            (
                *(str(episode_id), one_line(str(episode.task), 40)),
                *(number(episode.seed), number(episode.sample)),
                *(episode.status, str(len(episode.steps))),
                *(MISSING if episode.status == "error" else number(value) for value in figures),
                one_line(episode.error or "", 100),
            )
        )
    last = "error" if any(row[-1] for row in rows) else ""
    return table((*header, last), rows, right={0, 2, 3, 5, 6, 8})


def _whole(value: float | None) -> str:
    return number(None if value is None else int(value))
