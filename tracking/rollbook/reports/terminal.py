"""Run summaries, and lists of runs and episodes, for the terminal."""

import math
from collections.abc import Iterable, Iterator, Mapping, Sequence

from rollbook.analysis.estimates import PassRate
from rollbook.analysis.slices import SliceSummary, slice_name
from rollbook.analysis.summary import (
    COST_PLACES,
    CUTOFF_RATE,
    HEADLINE,
    JUDGE_RATE,
    LABEL_COUNT,
    MEAN_REWARD,
    SCORED_REWARD,
    SCORED_SUCCESS,
    SUCCESS_RATE,
    TERM_PREFIX,
    TOTAL_COST,
    UNSCORED_COUNT,
    Summary,
    how_to_complete,
)
from rollbook.records.episode import Episode
from rollbook.records.reasoning import strip_reasoning
from rollbook.records.run import INFERRED_SUCCESS, NOTE, STOPPED_ON, Run, overlaps_training
from rollbook.results.training import Progress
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
    without_blank_columns,
)

Metrics = Mapping[str, float | None]

_MEDIAN_REWARD = "median_total_reward"
_USUAL_VALUES = {"mean_n_steps": (0, 1), "parsed_rate": (1,), CUTOFF_RATE: (0,)}
_RUN_COUNTS = ("episode_count", "error_episode_count", UNSCORED_COUNT)
_MANY_CUTOFFS = 0.1
_TERMS_NAMED = 6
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
    facts["Stopped on"] = run.provenance.get(STOPPED_ON)
    facts["Success means"] = success_rule(run)
    facts |= {"Tags": tags_text(run), "Note": run.tags.get(NOTE)}
    if stop := run.early_stop:
        facts["Stopped early"] = (
            f"after {plural(stop.tasks, 'task')}, against run {stop.against}; "
            f"'rollbook resume {run.run_id}' runs the rest"
        )
    if overlaps_training(run):
        facts["Tasks"] = "not held out, since some or all were also trained on"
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


def training_text(run: Run, progress: Progress, summary: Summary, overview: str) -> str:
    """It gives neither one step's reward, which is noisy, nor a mean over different policies."""
    heading = f"{run_heading(run)}\nProgress: {progress_text(progress._replace(reward=None))}"
    parts = [f"{heading}\n{episode_counts(summary)}" if progress.rollouts else heading, overview]
    if count := progress.eval_rollouts:
        parts.append(
            f"The metrics exclude the trainer's own evaluation: {plural(count, 'rollout')}."
        )
    return paragraphs(*parts)


def episode_counts(summary: Summary) -> str:
    errors, overflows = map(summary.count, ("error_episode_count", "context_overflow_count"))
    parts = [plural(summary.count("episode_count"), "episode")]
    if summary.tasks:
        parts[0] += f" of {plural(summary.tasks, 'task')}"
    if errors:
        parts.append(f"{errors:,} errored")
    if others := summary.count(UNSCORED_COUNT) - errors:
        parts.append(f"{others:,} got no score")
    if truncated := summary.count("truncated_episode_count"):
        parts.append(f"{truncated:,} truncated")
    if overflows:
        parts.append(plural(overflows, "context overflow"))
    return ", ".join(parts)


def summary_text(run: Run, summary: Summary) -> str:
    terms = [
        (
            one_line(name, 60),
            number(mean, signed=True),
            interval(summary.intervals.get(TERM_PREFIX + name), signed=True),
        )
        for name, mean in sorted(summary.terms.items(), key=lambda item: -abs(item[1] or 0))
    ]
    means = list(summary.terms.values())
    if len(means) == 1 and _are_equal(means[0], summary.metrics[MEAN_REWARD]):
        terms = []
    return paragraphs(
        episode_counts(summary),
        table(*summary_table(summary)),
        table(*pass_table(summary)) if summary.short_tasks else "",
        table(("reward term", "per episode", "95% interval"), terms, {1, 2}) if terms else "",
        "\n".join(summary_notes(run, summary)),
    )


def summary_table(summary: Summary) -> Table:
    """The means and rates that say something, beginning with the reward and success."""
    metrics, silent = summary.metrics, _uninformative(summary)
    names = [
        *(MEAN_REWARD, SCORED_REWARD, SUCCESS_RATE, SCORED_SUCCESS, _MEDIAN_REWARD),
        *(*summary.correlations, "parsed_rate", "mean_n_steps", *summary.usage),
    ]
    correlations = {
        name: number(metrics[correlation])
        for name, correlation in summary.correlations.items()
        if correlation not in silent
    }
    rows = [
        (
            name,
            number(metrics[name]),
            interval(summary.intervals.get(name)),
            correlations.get(name, ""),
        )
        for name in dict.fromkeys(names)
        if name in metrics and name not in silent
    ]
    if unscored := summary.count(UNSCORED_COUNT):
        rows.append((UNSCORED_COUNT, f"{unscored:,}", "", ""))
    if (cost := metrics.get(TOTAL_COST)) is not None:
        rows.append((TOTAL_COST, _dollars(cost), "", ""))
    header = ("metric", "value", "95% interval", "correlation with reward")
    return without_blank_columns(header, rows, {1, 2, 3})


def _uninformative(summary: Summary) -> set[str]:
    """The metrics that have no value, have their usual one, or only repeat another."""
    metrics = summary.metrics
    silent = {name for name, value in metrics.items() if value is None} - {MEAN_REWARD}
    silent |= {name for name, usual in _USUAL_VALUES.items() if metrics.get(name) in usual}
    correlation = summary.correlations.get(SUCCESS_RATE, "")
    if _are_equal(metrics.get(correlation), 1):  # the reward is success, by another name
        silent |= {correlation, _MEDIAN_REWARD}
    if _are_equal(metrics[_MEDIAN_REWARD], metrics[MEAN_REWARD]):
        silent.add(_MEDIAN_REWARD)
    return silent


def _are_equal(one: float | None, other: float | None) -> bool:
    return one is not None and other is not None and math.isclose(one, other)


def pass_table(summary: Summary) -> Table:
    def cells(rate: PassRate) -> tuple[str, ...]:
        name = rate.metric
        return name, number(summary.metrics[name]), interval(summary.intervals.get(name))

    rows = [(*cells(PassRate(k, False)), *cells(PassRate(k, True))) for k in summary.short_tasks]
    columns = "value", "95% interval"
    return ("any of k succeeds", *columns, "all k succeed", *columns), rows, {1, 2, 4, 5}


def unscored_note(run: Run, summary: Summary) -> str:
    if not (count := summary.count(UNSCORED_COUNT)):
        return ""
    text = "Each counts as a failure, and as a reward of 0."
    if summary.is_reward_withheld:
        text = (
            f"Each counts as a failure. {MEAN_REWARD} is withheld: other rewards are negative, so "
            "a 0 could raise it."
        )
    return f"No score: {plural(count, 'episode')}. {text} {how_to_complete(run)}"


def _success_note(run: Run, summary: Summary) -> str:
    is_declined = run.params.get("success") == "none" and INFERRED_SUCCESS not in run.provenance
    has_reward = summary.metrics[_MEDIAN_REWARD] is not None
    if is_declined or not has_reward or summary.metrics[SUCCESS_RATE] is not None:
        return ""
    terms = [one_line(name, 40) for name in summary.terms]
    names = ", ".join(["total_reward", *terms[:_TERMS_NAMED]])
    return (
        f"Nothing says what success is. To name it: rollbook rescore {run.run_id} --success "
        f"'NAME>=X', with {'one of ' if terms else ''}{names} for NAME."
    )


def summary_notes(run: Run, summary: Summary) -> Iterator[str]:
    """What a reader must know before trusting the metrics."""
    yield from filter(None, [unscored_note(run, summary), _success_note(run, summary)])
    if summary.several_prompts and not summary.several_prompts.is_mixed_up:  # that is a warning
        yield summary.several_prompts.describe()
    has_reward = summary.metrics["mean_total_reward"] is not None
    if summary.has_mixed_up_tasks:
        yield "There are no intervals and no pass@k, since the task ids do not follow the prompts."
    elif summary.tasks == 1:
        yield "A mean needs at least 2 tasks to have an interval."
    elif has_reward and "mean_total_reward" not in summary.intervals:
        yield "mean_total_reward has no interval: that needs tasks whose mean rewards differ."
    if (parsed := summary.metrics["parsed_rate"]) is not None and parsed < 0.5:
        yield (
            f"Of the completions, {percent(1 - parsed)} could not be parsed. Read one with "
            "'rollbook show RUN --episode ID'; if it is cut off, raise --max-tokens."
        )
    if CUTOFF_RATE in summary.usage and (cut := summary.metrics[CUTOFF_RATE] or 0) >= _MANY_CUTOFFS:
        yield f"Of the turns, {percent(cut)} were cut off at the token limit."
    if short := {k: tasks for k, tasks in summary.short_tasks.items() if tasks}:
        yield _short_tasks_text(short)
    if summary.known_cost is not None and (count := summary.unknown.get(TOTAL_COST)):
        yield (
            f"{TOTAL_COST} is unknown, since no cost was recorded for {plural(count, 'episode')}. "
            f"The rest cost {_dollars(summary.known_cost)}."
        )
    yield from dict.fromkeys(_metric_notes(summary))
    if count := summary.count("non_finite_count"):
        yield f"Taken as missing: {plural(count, 'NaN or infinite value')}."


def _metric_notes(summary: Summary) -> Iterator[str]:
    """The choices of one annotation give the same notes."""
    for metric, value in summary.metrics.items():
        name = metric.partition("=")[0] if metric in summary.of_annotations else metric
        shown = one_line(name, 60)
        if value is not None and (count := summary.unknown.get(metric)):
            yield f"{shown} excludes {plural(count, 'episode')} with no value."
        if labels := int(summary.metrics.get(metric + LABEL_COUNT) or 0):
            rate = number(summary.metrics[metric + JUDGE_RATE])
            own = f" The judge's own rate is {rate}." if name == metric else ""
            yield f"{shown} is corrected by {plural(labels, 'label')} of a random sample.{own}"
        elif metric + LABEL_COUNT in summary.metrics:
            yield uncorrected_note(name, f"{metric}_episode_count" in summary.metrics)


def uncorrected_note(metric: str, is_flag: bool) -> str:
    if not is_flag:
        return f"{one_line(metric, 60)} is the judge's mean, and includes its errors."
    return (
        f"{one_line(metric, 60)} is the judge's rate, and includes its errors: "
        "'rollbook review' corrects it with a few labels."
    )


def _short_tasks_text(short: Mapping[int, int]) -> str:
    first_k = {tasks: k for k, tasks in reversed(list(short.items()))}
    listed = [f"{plural(tasks, 'task')} from k = {k}" for tasks, k in sorted(first_k.items())]
    return f"pass@k and pass^k leave out tasks with fewer than k samples: {', '.join(listed)}."


def _dollars(amount: float) -> str:
    if abs(amount) >= 1:
        return f"${amount:,.2f}"
    return f"${number(amount, places=COST_PLACES if abs(amount) < 0.01 else 3)}"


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
    header = (
        *("run", "label", "kind", "env", "status", "episodes", "errors", "reward", "success"),
        *("unscored", "scored reward", "scored success", "created (UTC)", "tags"),
    )
    counted = {name for name in _RUN_COUNTS if any(metrics.get(name) for _, metrics in runs)}

    def count(metrics: Metrics, name: str) -> str:
        value = metrics.get(name)
        return f"{value:,.0f}" if value is not None and name in counted else MISSING

    rows = [
        (
            *(run.run_id, one_line(run.name, 40), run.kind, one_line(run.env or MISSING, 30)),
            "stopped early" if run.early_stop and run.status == "finished" else run.status,
            *(count(metrics, name) for name in ("episode_count", "error_episode_count")),
            *(number(metrics.get(name)) for name in HEADLINE),
            count(metrics, UNSCORED_COUNT),
            *(number(metrics.get(name)) for name in (SCORED_REWARD, SCORED_SUCCESS)),
            f"{run.created_at:%Y-%m-%d %H:%M}",
            one_line(tags_text(run), 60),
        )
        for run, metrics in runs
    ]
    return table(*without_blank_columns(header, rows, range(5, 12)))


def episodes_table(
    episodes: Iterable[tuple[int, Episode]], labels: Mapping[int, str] | None = None
) -> str:
    return table(*episodes_cells(episodes, labels))


def episodes_cells(
    episodes: Iterable[tuple[int, Episode]], labels: Mapping[int, str] | None = None
) -> Table:
    """Without the columns that say nothing. `labels` name each episode's run."""
    rows = [_episode_cells(*numbered, labels or {}) for numbered in episodes]
    names = [
        name
        for name in _EPISODE_COLUMNS
        if any(row[name] not in (MISSING, _usual_cell(name, row)) for row in rows)
    ]
    right = {index for index, name in enumerate(names) if name in _NUMBER_COLUMNS}
    return names, [[row[name] for name in names] for row in rows], right


def _usual_cell(column: str, row: Mapping[str, str]) -> str | None:
    usual = {"status": "ok", "sample": "0", "steps": "1", "group": row["task"]}
    return row["task"].removeprefix("seed-") if column == "seed" else usual.get(column)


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


def slices_cells(slices: Sequence[SliceSummary]) -> Table:
    shown = {"mean_total_reward": "reward", "success_rate": "success"}
    names = [name for name in shown if any(one.summary.metrics[name] is not None for one in slices)]
    rows = [
        [
            slice_name(value),
            f"{summary.tasks:,}",
            *(f"{summary.count(name):,}" for name in ("episode_count", UNSCORED_COUNT)),
            *(
                cell
                for name in names
                for cell in (number(summary.metrics[name]), interval(summary.intervals.get(name)))
            ),
        ]
        for _, value, summary in slices
    ]
    header = [one_line(slices[0].by, 40), "tasks", "episodes", "unscored"]
    header += [cell for name in names for cell in (shown[name], "95% interval")]
    return header, rows, range(1, len(header))


def slices_text(slices: Sequence[SliceSummary]) -> str:
    text = table(*slices_cells(slices))
    if any(one.summary.tasks == 1 for one in slices):
        text += "\nA slice with one task says next to nothing about other tasks."
    return text
