"""One run: its summary, curves, checkpoints, findings and slices."""

from collections import defaultdict
from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress
from functools import partial
from typing import Any

import numpy as np

from rollbook.analysis import metric_names
from rollbook.analysis.chart_data import (
    Window,
    logged_windows,
    rate_windows,
    reward_bins,
    rollout_windows,
)
from rollbook.analysis.diagnosis import Event
from rollbook.analysis.estimates import Estimate
from rollbook.analysis.summary import (
    NOT_HELD_OUT,
    SCORED_SUCCESS,
    SUCCESS_RATE,
    TERM_PREFIX,
    UNSCORED_COUNT,
    Summary,
    summarize,
)
from rollbook.errors import InputError
from rollbook.records.annotation import PREFIX, choices_of, question_of
from rollbook.records.frame import Frame
from rollbook.records.run import CHECKPOINTS, PROBE_FINDINGS, TRAINING, Run, overlaps_training
from rollbook.reports.evidence import words
from rollbook.reports.pages import charts
from rollbook.reports.pages.charts import Chart, Mark
from rollbook.reports.pages.request import PageRequest, url
from rollbook.reports.terminal import unscored_note
from rollbook.results.slices import sliceable, summarize_slices
from rollbook.results.training import Training, read_best_checkpoint
from rollbook.store.annotations import read_judge_scorers
from rollbook.store.runs import find_run, read_metrics, with_checkpoints
from rollbook.store.selection import Selection
from rollbook.text import number, plural

Link = Callable[..., str]
_LOGGED_AT_FIRST, _SCATTERED = 12, 300


def run_page(request: PageRequest) -> str:
    """The findings take seconds for a large run, so the page first comes without them, and then
    asks for /runs/RUN/findings, which is the same page with them."""
    [run], store = request.runs, request.store
    frame, link = request.frame(run), _episodes_link(run)
    summary = request.remember("summary", [run], lambda: summarize(frame, run.env_traits))
    by, slices, problem = request.get("by"), [], None
    try:
        slices = summarize_slices(store, run, frame, by) if by else []
    except InputError as error:
        problem = str(error)
    is_asked = request.site.is_saved or request.path.endswith("/findings")
    findings = None
    if is_asked or request.is_remembered("findings", run):
        findings = request.remember("findings", [run], lambda: _findings(request, run))
    metrics = request.get("metrics")
    events = findings["events"] if findings else []
    draw = partial(_curves, request, run, metrics, events)
    curves, undrawn = request.remember("curves", [run], draw, metrics, bool(events))
    return request.render(
        "run.html",
        is_live=run.status == "running" or run.kind in (TRAINING, CHECKPOINTS),
        run=run,
        parent=find_run(store, run.parent_run_id) if run.parent_run_id else None,
        summary=summary,
        link=link,
        metric_links=dict(_metric_links(frame, link)),
        findings=findings,
        caveats=[NOT_HELD_OUT if overlaps_training(run) else "", unscored_note(run, summary)],
        probe=_probe_findings(run),
        judged=_judged_tables(request, run, frame, summary),
        curves=curves,
        undrawn=undrawn,
        reward_charts=reward_charts(run, frame, summary),
        has_steps=not np.isnan(frame.train_step).all(),
        columns=[] if request.site.is_saved else sliceable(store, [frame]),
        slices=slices,
        problem=problem,
    )


def reward_charts(run: Run, frame: Frame, summary: Summary) -> list[Chart | None]:
    link = _episodes_link(run)
    bars = [
        charts.Bar(
            f"{plural(count, 'episode')} from {low:.4g} to below {high:.4g}",
            *(low, high, count, succeeded),
            link(**{"from": low, "below": high}),
        )
        for low, high, count, succeeded in reward_bins(frame)
    ]
    terms = [
        Mark(name, Estimate(value, *summary.intervals.get(TERM_PREFIX + name, ())), link(term=name))
        for name, value in sorted(summary.terms.items(), key=lambda term: -(term[1] or 0))
    ]
    solid = "Solid: succeeded." if summary.metrics[SUCCESS_RATE] is not None else ""
    return [
        charts.histogram("Episodes by reward", bars, "reward", solid),
        charts.intervals("Reward terms", terms, "reward per episode"),
        _score_chart(frame),
    ]


def _score_chart(frame: Frame) -> Chart | None:
    known = np.flatnonzero(~np.isnan(frame.score + frame.reward))
    marks = [
        Mark(
            f"episode {frame.ids[at]}: score {number(score)}, reward {number(reward)}",
            Estimate(reward),
            url(f"/episodes/{frame.ids[at]}"),
            score,
            {1.0: "better", 0.0: "worse"}.get(float(frame.success[at]), ""),
        )
        for at in np.random.default_rng(0).permutation(known)[:_SCATTERED]
        for score, reward in [(float(frame.score[at]), float(frame.reward[at]))]
    ]
    caption = f"A sample of {_SCATTERED} episodes." if len(known) > _SCATTERED else ""
    return charts.scatter("Reward against score", marks, ("score", "reward"), caption)


def _judged_tables(
    request: PageRequest, run: Run, frame: Frame, summary: Summary
) -> Iterator[dict[str, Any]]:
    """For each annotation of a judge: its question, and its flag or kinds, the most common first.
    Each row has its metric, its kind, and its number of episodes."""
    found = defaultdict(list)
    keys = sorted(frame.judged & frame.flags | frame.reviews.keys())
    for key in sorted(keys, key=lambda key: -(summary.metrics.get(key) or 0)):
        name, _, kind = key.removeprefix(PREFIX).partition("=")
        found[name].append((key, kind or "yes", int(np.nansum(frame.outcomes[key]))))
    for name, rows in sorted(found.items()):
        scorer = next(iter(read_judge_scorers(request.store, name, Selection([run.run_id]))), "")
        key = rows[0][0]
        yield {
            "name": name,
            "rows": rows,
            "question": question_of(scorer),
            "definitions": choices_of(scorer),
            "answered": int(np.sum(~np.isnan(frame.outcomes[key]))),
            "unanswered": int(np.sum(frame.no_verdicts.get(key, 0))),
        }


def _probe_findings(run: Run) -> dict[str, list[dict[str, Any]]]:
    """The exploits, even if there are none, and the other kinds of finding that it has."""
    stored = run.provenance.get(PROBE_FINDINGS, {})
    return {
        name.replace("_", " ").capitalize(): own
        for name, own in stored.items()
        if own or name == "exploits"
    }


def _episodes_link(run: Run) -> Link:
    return partial(url, "/episodes", run=run.run_id, trained=1 if run.kind == TRAINING else None)


def _findings(request: PageRequest, run: Run) -> dict[str, Any]:
    """Only values, since other requests use them after this one's store is closed."""
    found: dict[str, Any] = dict.fromkeys(["audit", "scan", "diagnosis", "training"]) | {
        "events": []
    }
    is_training = run.kind in (TRAINING, CHECKPOINTS)
    if is_training or len(request.frame(run).ids):
        found["audit"] = request.audit(run)
    if is_training or len(np.unique(request.frame(run).train_step)) > 1:
        found["scan"] = scan = request.scan(run)
        series = {
            pattern.name(40): _marks(
                rate_windows(scan.steps, scan.step_counts, pattern.rates), None, True
            )
            for pattern in scan.top_patterns
        }
        found["pattern_chart"] = charts.curve("Share of episodes", series, is_rate=True)
    if found["scan"] or run.kind == "log":
        found["diagnosis"] = diagnosis = request.diagnosis(run)
        runs = [one.run_id for one in with_checkpoints(request.store, run)]
        for event in diagnosis.events:
            link = url("/episodes", run=runs, event=event.kind, of=event.metric)
            found["events"].append((event, link if event.episode_count else None))
    if is_training:
        found["training"] = _training(
            request.site.given.get("training") or Training(request.store, run)
        )
    return found


def _training(training: Training) -> dict[str, Any]:
    table, ends = training.evaluations, training.before_after
    runs = {one.run.checkpoint_step or 0: one.run.run_id for one in training.checkpoints}
    links = {step: url("/episodes", run=run_id) for step, run_id in runs.items()}
    names = words.shown_metrics(table)
    drawn = []
    for name in names if len(table.rows) > 1 else ():
        marks = [
            Mark(f"checkpoint {row.step}", row.get(name), links.get(row.step), row.step)
            for row in table.rows
        ]
        is_rate = table.columns[name] == "rate"
        title = f"checkpoints: {words.title(name)}"
        drawn.append(charts.curve(title, {name: marks}, is_rate=is_rate))
    best = None
    if len(runs) > 1:
        with suppress(InputError):  # they cannot be compared, which the verdict says too
            best = read_best_checkpoint(training.store, training.run)
    return {
        "best": best,
        "verdict": words.verdict(training),
        "tone": ends.candidate.deciding.verdict if ends else "",
        "changes": ends.changes if ends else {},
        "comparison": ends and url("/compare", run=[arm.run.run_id for arm in ends.arms]),
        "tasks": words.which_tasks(training),
        "warnings": words.warnings(training),
        "rows": table.rows,
        "metrics": names,
        "runs": runs,
        "charts": drawn,
    }


def _metric_links(frame: Frame, link: Link) -> Iterator[tuple[str, str]]:
    """A rate opens the episodes that it counts. Any other metric opens them all."""
    yield from ((name, link(result="succeeded")) for name in (SUCCESS_RATE, SCORED_SUCCESS))
    yield UNSCORED_COUNT, link(result="unscored")
    for name in frame.flags:
        if name in frame.annotations:
            yield name, link(annotation=name.removeprefix(PREFIX))
        else:
            yield f"{name}_rate", link(outcome=f"{name}=1")


def _curves(
    request: PageRequest, run: Run, wanted: str | None, events: Sequence[tuple[Event, str | None]]
) -> tuple[list[Chart | None], list[str]]:
    """The rollouts' curves and the trainer's, and the names of logged metrics that are not drawn.

    `wanted` is one more metric to draw, or `all`. An event is marked on its own metric's curve,
    and a problem on the reward's too.
    """
    frame, link = request.frame(run), _episodes_link(run)

    def draw(title: str, name: str, marks: list[Mark], is_rate: bool = False) -> Chart | None:
        marked = [
            Mark(f"step {event.onset_step}: {event.kind}", Estimate(None), own, event.onset_step)
            for event, own in events
            if name in (event.metric, TERM_PREFIX + event.metric, f"{event.metric} written")
            or (name == metric_names.REWARD and event.severity == "problem")
        ]
        return charts.curve(title, {name: marks}, is_rate=is_rate, events=marked)

    measured = rollout_windows(frame)
    drawn = [
        draw(name, name, _marks(windows, link, True), is_rate)
        for name, (windows, is_rate) in measured.items()
    ]
    logged = logged_windows(read_metrics(request.store, run.run_id))
    notable = [*metric_names.TRAINER_NAMES, *(event.metric for event, _ in events)]
    first = [name for name in dict.fromkeys(notable) if name in logged]
    if not measured:  # otherwise most of the rest repeat what the rollouts' curves show
        first += [name for name in logged if name not in first][
            : max(_LOGGED_AT_FIRST - len(first), 0)
        ]
    first += [name for name in logged if name not in first and wanted in ("all", name)]
    for name in first:
        marks = _marks(logged[name], link if len(frame.ids) else None, False)
        drawn.append(draw(f"logged: {name}" if measured else name, name, marks))
    return drawn, [name for name in logged if name not in first]


def _marks(windows: Sequence[Window], link: Link | None, of_episodes: bool) -> list[Mark]:
    marks = []
    for first, last, count, estimate in windows:
        steps = f"{first}-{last}" if last > first else str(first)
        name = f"step {steps}, {plural(count, 'episode')}" if of_episodes else f"step {steps}"
        marks.append(Mark(name, estimate, link(step=steps) if link else None, (first + last) / 2))
    return marks
