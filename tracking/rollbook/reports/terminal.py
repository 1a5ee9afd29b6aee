"""Run summaries, and lists of runs and episodes, for the terminal."""

from collections.abc import Iterable, Iterator, Mapping, Sequence

from rollbook.analysis.pass_rates import PassRate
from rollbook.analysis.progress import Progress, overlaps_training
from rollbook.analysis.summary import TERM_PREFIX, TOTAL_COST, Overflows, Summary
from rollbook.analysis.usage import CUTOFF_RATE
from rollbook.records.episode import Episode
from rollbook.records.reasoning import strip_reasoning
from rollbook.records.run import Run
from rollbook.records.tags import NOTE
from rollbook.text import (
    MISSING,
    Table,
    interval,
    number,
    one_line,
    paragraphs,
    percent,
    plural,
    table,
)

Metrics = Mapping[str, float | None]

NOT_HELD_OUT = (
    "The checkpoints are not held out: they were evaluated on tasks that were also trained on, "
    "so a gain may not carry over to new tasks."
)
COST_PLACES = 6
"""An episode often costs a few hundredths of a cent."""
_MAIN_METRICS = ("mean_total_reward", "success_rate")
_MANY_CUTOFFS = 0.1
_EPISODE_COLUMNS = (
    *("episode", "run", "task", "train step", "group", "seed", "sample", "status", "steps"),
    *("reward", "success", "score", "last reply", "error"),
)
_NUMBER_COLUMNS = ("episode", "train step", "seed", "sample", "steps", "reward", "score")


def run_heading(run: Run) -> str:
    lines = [f"Run {run.run_id}: {one_line(run.name)} ({run.kind}, {run.status})"]
    version = f", version {run.env_version}" if run.env_version else ""
    source = "Dataset" if "dataset_hash" in run.params else "Environment"
    facts = {source: run.env and run.env + version, "Policy": run.policy, "Error": run.error}
    facts["Success means"] = success_rule(run)
    facts |= {"Tags": tags_text(run), "Note": run.tags.get(NOTE)}
    if stop := run.early_stop:
        facts["Stopped early"] = (
            f"after {plural(stop.tasks, 'task')}, against run {stop.against}; "
            f"'rollbook resume {run.run_id}' runs the rest"
        )
    if overlaps_training(run):
        facts["Tasks"] = "not held out, since they were also trained on"
    return "\n".join(lines + [f"{name}: {one_line(v, 200)}" for name, v in facts.items() if v])


def tags_text(run: Run) -> str:
    return ", ".join(f"{key}={value}" for key, value in run.tags.items() if key != NOTE)


def success_rule(run: Run) -> str | None:
    """Such as `accuracy >= 1`, for a run whose success is derived from its rewards."""
    rule = run.params.get("success")
    return rule if isinstance(rule, str) and rule != "none" else None


def progress_text(progress: Progress) -> str:
    """A training run's progress, in one line."""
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
        parts.append(
            f"The metrics exclude the trainer's own evaluation: {plural(count, 'rollout')}."
        )
    return paragraphs(*parts)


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


def summary_text(summary: Summary) -> str:
    terms = [
        (
            one_line(name, 60),
            number(mean, signed=True),
            interval(summary.intervals.get(TERM_PREFIX + name), signed=True),
        )
        for name, mean in sorted(summary.terms.items(), key=lambda item: -abs(item[1] or 0))
    ]
    return paragraphs(
        episode_counts(summary),
        table(*summary_table(summary)),
        table(*pass_table(summary)) if summary.short_tasks else "",
        table(("reward term", "per episode", "95% interval"), terms, {1, 2}) if terms else "",
        "\n".join(summary_notes(summary)),
    )


def summary_table(summary: Summary) -> Table:
    """The means and rates that have a value."""
    metrics, correlations = summary.metrics, summary.correlations
    names = [
        *("mean_total_reward", "median_total_reward", "success_rate", "success_rate_with_errors"),
        *(*correlations, "parsed_rate", "mean_n_steps", *summary.usage),
    ]
    rows = [
        (
            *(name, number(metrics[name]), interval(summary.intervals.get(name))),
            number(metrics[correlations[name]]) if name in correlations else "",
        )
        for name in dict.fromkeys(names)
        if metrics[name] is not None or name in _MAIN_METRICS
    ]
    if (cost := metrics.get(TOTAL_COST)) is not None:
        rows.append((TOTAL_COST, _dollars(cost), "", ""))
    return ("metric", "value", "95% interval", "correlation with reward"), rows, {1, 2, 3}


def pass_table(summary: Summary) -> Table:
    def cells(rate: PassRate) -> tuple[str, ...]:
        name = rate.metric
        return name, number(summary.metrics[name]), interval(summary.intervals.get(name))

    rows = [(*cells(PassRate(k, False)), *cells(PassRate(k, True))) for k in summary.short_tasks]
    columns = "value", "95% interval"
    return ("any of k succeeds", *columns, "all k succeed", *columns), rows, {1, 2, 4, 5}


def summary_notes(summary: Summary) -> Iterator[str]:
    """What a reader must know before trusting the metrics."""
    if summary.overflows:
        yield overflow_text(summary.overflows)
    if summary.several_prompts and not summary.several_prompts.is_mixed_up:  # that is a warning
        yield summary.several_prompts.describe()
    has_reward = summary.metrics["mean_total_reward"] is not None
    if summary.count("task_count") == 1:
        yield "The means have no intervals: those need at least 2 tasks."
    elif has_reward and "mean_total_reward" not in summary.intervals:
        yield "mean_total_reward has no interval: that needs tasks whose mean rewards differ."
    elif summary.count("episode_count") > 2 * summary.count("task_count") > 0:
        yield "Intervals are clustered by task, since episodes of one task are not independent."
    if (parsed := summary.metrics["parsed_rate"]) is not None and parsed < 0.5:
        yield (
            f"Of the completions, {percent(1 - parsed)} could not be parsed. Read one with "
            "'rollbook show RUN --episode ID'; if it is cut off, raise --max-tokens."
        )
    if CUTOFF_RATE in summary.usage and (cut := summary.metrics[CUTOFF_RATE] or 0) >= _MANY_CUTOFFS:
        yield f"Of the turns, {percent(cut)} were cut off at the token limit."
    if short := {k: counts for k, counts in summary.short_tasks.items() if counts[0]}:
        yield _short_tasks_text(short)
    if summary.known_cost is not None and (count := summary.unknown.get(TOTAL_COST)):
        yield (
            f"{TOTAL_COST} is unknown, since no cost was recorded for {plural(count, 'episode')}. "
            f"The rest cost {_dollars(summary.known_cost)}."
        )
    for name, count in summary.unknown.items():
        if summary.metrics[name] is not None and name != "success_rate_with_errors":
            yield f"{one_line(name, 60)} excludes {plural(count, 'episode')} with no value."
    if count := summary.count("non_finite_count"):
        yield f"The means exclude {plural(count, 'NaN or infinite value')}."


def _short_tasks_text(short: Mapping[int, tuple[int, int]]) -> str:
    first_k = {tasks: k for k, (tasks, _) in reversed(list(short.items()))}
    listed = [f"{plural(tasks, 'task')} from k = {k}" for tasks, k in sorted(first_k.items())]
    largest = max(short)
    return (
        f"pass@k and pass^k leave out tasks with fewer than k samples: {', '.join(listed)}."
        + errors_left(short[largest][1], largest)
    )


def errors_left(tasks: int, k: int) -> str:
    """A sentence to follow another, if errors left tasks with too few samples."""
    text = f" Errors left {plural(tasks, 'task')} with fewer than {k}, which can bias the result."
    return text if tasks else ""


def _dollars(amount: float) -> str:
    return f"${number(amount, places=COST_PLACES if abs(amount) < 0.01 else 4)}"


def overflow_text(overflows: Overflows) -> str:
    text = (
        f"{plural(overflows.episodes, 'episode')} overflowed the model's context window. The means "
        "exclude overflows, so they are biased towards short episodes."
    )
    if overflows.metric is None:
        return text
    rate = "the success rate" if overflows.metric == "success" else "the mean reward"
    return (
        f"{text} With them as failures, {rate} is {number(overflows.rate_as_failures)} "
        f"instead of {number(overflows.rate)}."
    )


def repeated_step(newest: Run, older: Sequence[Run]) -> str:
    """The warning for a checkpoint step that was evaluated more than once."""
    return (
        f"{newest.name} was evaluated {len(older) + 1} times. Tables and charts use only the "
        f"newest, run {newest.run_id}, and leave out {', '.join(run.run_id for run in older)}."
    )


def progress_metrics(progress: Progress) -> Metrics:
    """A training is listed with its latest reward, since a mean over its steps mixes policies."""
    return {
        "episode_count": progress.rollouts,
        "error_episode_count": progress.errors,
        "mean_total_reward": progress.reward.value if progress.reward else None,
    }


def runs_text(runs: Sequence[tuple[Run, Metrics]], trainings: Mapping[str, Progress]) -> str:
    rows, lines = [], []
    for run, metrics in runs:
        if progress := trainings.get(run.run_id):
            metrics = progress_metrics(progress)
            lines.append(f"{one_line(run.name, 40)} ({run.run_id}): {progress_text(progress)}")
        rows.append((run, metrics))
    return paragraphs(runs_table(rows), "\n".join(lines))


def runs_table(runs: Sequence[tuple[Run, Metrics]]) -> str:
    header = ("run", "label", "kind", "env", "status", "episodes", "errors", "reward", "success")
    has_tags = any(tags_text(run) for run, _ in runs)
    rows = [
        (
            *(run.run_id, one_line(run.name, 40), run.kind, one_line(run.env or MISSING, 30)),
            "stopped early" if run.early_stop and run.status == "finished" else run.status,
            *(_count(metrics.get(name)) for name in ("episode_count", "error_episode_count")),
            *(number(metrics.get(name)) for name in _MAIN_METRICS),
            f"{run.created_at:%Y-%m-%d %H:%M}",
            *[one_line(tags_text(run), 60)] * has_tags,
        )
        for run, metrics in runs
    ]
    return table((*header, "created (UTC)", *["tags"] * has_tags), rows, right={5, 6, 7, 8})


def episodes_table(
    episodes: Iterable[tuple[int, Episode]], labels: Mapping[int, str] | None = None
) -> str:
    return table(*episodes_cells(episodes, labels))


def episodes_cells(
    episodes: Iterable[tuple[int, Episode]], labels: Mapping[int, str] | None = None
) -> Table:
    """Without the columns that no episode has. `labels` name each episode's run."""
    rows = [_episode_cells(*numbered, labels or {}) for numbered in episodes]
    names = [name for name in _EPISODE_COLUMNS if any(row[name] != MISSING for row in rows)]
    right = {index for index, name in enumerate(names) if name in _NUMBER_COLUMNS}
    return names, [[row[name] for name in names] for row in rows], right


def _episode_cells(episode_id: int, episode: Episode, labels: Mapping[int, str]) -> dict[str, str]:
    results = {"reward": episode.total_reward, "success": episode.success, "score": episode.score}
    answer = strip_reasoning(episode.turns[-1].completion or "") if episode.turns else ""
    texts = {
        "run": labels.get(episode_id),
        "task": episode.task,
        "group": episode.group,
        # An environment's episode is told by its steps.
        "last reply": None if episode.seed is not None else " ".join(answer.split()),
    }
    return {
        **{name: one_line(text or MISSING, 40) for name, text in texts.items()},
        **{name: number(None if episode.status == "error" else v) for name, v in results.items()},
        "episode": str(episode_id),
        "train step": number(episode.train_step),
        "seed": number(episode.seed),
        "sample": number(episode.sample),
        "status": episode.status,
        "steps": number(len(episode.steps) or (None if episode.seed is None else 0)),
        "error": one_line(episode.error or MISSING, 100),
    }


def _count(value: float | None) -> str:
    return number(None if value is None else int(value))
