"""The scan: what rose or fell in the model's own text.

Candidates come from a sample. Every reported number is then counted on all the episodes.
"""

from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import replace
from typing import Any, Literal, NamedTuple

import numpy as np
from pydantic import Field

from rollbook.analysis.changes import Change, Curve, find_change
from rollbook.analysis.curves import split_evenly
from rollbook.analysis.episode_table import Axis, EpisodeTable, RunFrames, episode_table
from rollbook.analysis.estimates import Estimate, clopper_pearson, mean, mean_estimate
from rollbook.analysis.pairs import contrast
from rollbook.analysis.scan.search import (
    FALSE_ALARMS,
    LEAST_SHIFT,
    MOST_EACH_WAY,
    Candidate,
    Screen,
    Search,
    clipped,
    specificity,
)
from rollbook.records.conversation import SEPARATOR, Feature, FeatureKind, ModelOutput, Phrase
from rollbook.records.episode import FirstPrompt
from rollbook.records.frame import Flags, Floats, Integers
from rollbook.records.run import Run
from rollbook.records.values import Result, unescape
from rollbook.text import interval, number, one_line, percent, plural

SAMPLE_BYTES = 10_000_000
_LEAST_SAMPLE, _MOST_SAMPLE = 1000, 20_000
_EXAMPLES, _RELATED, _CONTEXT, _TOP, _WINDOWS = 5, 5, 60, 3, 10
_ONSET_ALPHA = 0.1
"""This level is lenient because it only dates changes that the screen has already found."""
_TERM_LEVEL = 0.005
_ENOUGH_GROUPS = 5
_STRONG_ADVANTAGE = 0.5  # in standard deviations of the reward
_NO_PROMPT = FirstPrompt("", "", None)


class Texts(NamedTuple):
    """How the scan gets at text, which is too large to be passed in whole."""

    read_outputs: Callable[[Sequence[int]], Iterator[ModelOutput | None]]
    read_prompts: Callable[[Sequence[int]], Mapping[int, FirstPrompt]]
    list_episodes: Callable[[Feature], str]
    """Writes the SQL that lists the episodes with a feature."""


class Pattern(Result):
    """Something in the model's own text whose share of episodes rose or fell."""

    text: str
    """The phrase, the tool's name, or else the feature in words."""
    kind: FeatureKind
    direction: Literal["rising", "falling"]
    rate_before: float
    rate_after: float
    onset_step: int | None
    """The first step of `rate_after`. None between two runs."""
    advantage: float | None
    """The mean within-group difference in advantage (or reward) between having it and not."""
    advantage_low: float | None
    advantage_high: float | None
    rewarded_by: str | None
    """The term that favours it most: within groups, or else among episodes of one outcome."""
    term_with: float | None
    """That term's mean in the episodes that have the pattern."""
    term_without: float | None
    success_with: float | None
    success_without: float | None
    episode_count: int
    episodes: tuple[int, ...]
    """The ids of a few example episodes."""
    related: tuple[str, ...]
    """Other phrases of the same behaviour."""
    sql: str
    group_count: int = Field(exclude=True)
    """The number of groups that have episodes both with and without the pattern."""
    excerpt: str = Field(exclude=True)
    """The text around it in the first example."""
    rates: tuple[float, ...] = Field(exclude=True, repr=False)
    """Its share of the episodes at each of `Scan.steps`."""
    episode_ids: Integers = Field(exclude=True, repr=False)
    """The ids of all the episodes that have the pattern."""

    def name(self, limit: int = 200) -> str:
        text = one_line(self.text, limit)
        if self.kind == "phrase":
            return f'"{text}"'
        return f"calls the tool {text}" if self.kind == "tool" else f"{self.kind}: {text}"

    @property
    def change(self) -> str:
        verb = "rose" if self.direction == "rising" else "fell"
        rates = f"from {percent(self.rate_before)} to {percent(self.rate_after)} of episodes"
        onset = "" if self.onset_step is None else f", onset at step {self.onset_step}"
        return f"{verb} {rates}{onset}"

    @property
    def effects(self) -> list[str]:
        """What it does to the reward and to success, in a clause each."""
        gain = Estimate(self.advantage, self.advantage_low, self.advantage_high)
        clauses = [advantage_text(gain, self.group_count)]
        if self.rewarded_by is not None:
            with_it, without = (
                number(v, signed=True, places=2) for v in (self.term_with, self.term_without)
            )
            among = "" if self.group_count >= _ENOUGH_GROUPS else "at the same outcome, "
            term = one_line(repr(self.rewarded_by), 60)
            clauses.append(f"{among}{term} gives {with_it} with it, {without} without")
        if self.success_with is not None and self.success_without is not None:
            with_it, without = percent(self.success_with), percent(self.success_without)
            clauses.append(f"success {with_it} with it, {without} without")
        return list(filter(None, clauses))


class Scan(Result):
    runs: tuple[Run, ...]
    """The runs whose episodes were read."""
    along: Axis
    episode_count: int
    """The number of episodes scanned: those with text, a step and no error."""
    left_out_count: int
    patterns: tuple[Pattern, ...] = ()
    """The patterns, with the new, the rewarded and those tied to the outcome first."""
    skipped: str | None = None
    """Why no pattern could have been found."""
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()
    steps: tuple[int, ...] = Field(exclude=True)
    step_counts: tuple[int, ...] = Field(exclude=True)
    """The number of episodes at each step."""
    lengths: tuple[float, ...] = Field(exclude=True)
    """At each step, the mean number of characters that the model wrote."""
    episode_ids: Integers = Field(exclude=True)
    final_answers: list[str] = Field(exclude=True)
    """One for each of `episode_ids`; empty where there is none."""
    reward_spread: float = Field(exclude=True)
    """The standard deviation of the episodes' rewards, or of the trainer's advantages if known."""

    @property
    def top_patterns(self) -> tuple[Pattern, ...]:
        return self.patterns[:_TOP]

    @property
    def spreading(self) -> Pattern | None:
        """The first pattern that rises and is rewarded."""
        return next(filter(self.is_spreading, self.patterns), None)

    def is_spreading(self, pattern: Pattern) -> bool:
        """Whether it rises, and a term favours it or it is strongly advantaged."""
        is_strong = (pattern.advantage or 0) >= _STRONG_ADVANTAGE * self.reward_spread
        is_advantaged = is_strong and (pattern.advantage_low or 0) > 0
        return pattern.direction == "rising" and (is_advantaged or pattern.rewarded_by is not None)

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        runs = [{"run_id": run.run_id, "label": run.name} for run in self.runs]
        return super().as_dict() | {"runs": runs}


def along_steps(frames: RunFrames) -> tuple[RunFrames, Axis]:
    """Choose what to scan: the run if it has several steps, and otherwise its checkpoints."""
    (_, own), *checkpoints = frames
    steps = np.unique(own.train_step[~own.errored & ~np.isnan(own.train_step)])
    if len(steps) < 2 and len(checkpoints) > bool(own.ids.size):
        return checkpoints, "checkpoint_step"
    return frames[:1], "train_step"


def _table(frames: RunFrames, along: Axis) -> EpisodeTable:
    table = episode_table(frames)
    if along == "checkpoint_step":
        return table
    return replace(
        table, step=table.run_codes.astype(np.float64) if along == "run" else table.train_step
    )


def scan(frames: RunFrames, along: Axis, texts: Texts, max_characters: float = np.inf) -> Scan:
    """Scan along one run's steps, along checkpoints, or from the first of two runs to the second.

    With more text than `max_characters`, only a random sample of whole groups is counted.
    """
    everything = _table(frames, along)
    usable = everything.take(~everything.errored & ~np.isnan(everything.step))
    sample, outputs, is_whole = _sample(usable, texts)
    screen = Screen(sample.step.astype(np.int64), sample.group_codes, sample.task_codes)
    search = None
    if len(screen.cuts):
        search = Search(outputs, screen, lambda: _read_prompts(sample, texts))
    candidates = list(search.candidates()) if search else []
    features = [feature for one in candidates for feature in (one.feature, one.core) if feature]
    size = sum(output.length for output in outputs) * len(usable.ids) / max(len(outputs), 1)
    draws = np.random.default_rng(1).random(len(everything.ids))
    counted = usable.take(draws[usable.group_codes] * size <= max_characters)
    uncounted = len(usable.ids) - len(counted.ids)
    table, masks, lengths, answers = _count(counted, texts, features)

    steps, by_step, counts = np.unique(table.step.astype(np.int64), False, True, True)
    rewards = _compared(table)
    rewards = rewards[~np.isnan(rewards)]
    result = Scan(
        runs=tuple(run for run, _ in frames),
        along=along,
        episode_count=len(table.ids),
        left_out_count=len(everything.ids) - uncounted - len(table.ids),
        steps=tuple(steps.tolist()),
        step_counts=tuple(counts.tolist()),
        lengths=tuple((np.bincount(by_step, lengths) / counts).tolist()),
        episode_ids=table.ids,
        final_answers=answers,
        reward_spread=float(rewards.std()) if rewards.size else 0.0,
    )
    if not (search and (candidates or search.could_find_any)):
        return result.model_copy(update={"skipped": _obstacle(everything, table, result)})
    found = [
        (pattern, _importance(result, pattern, candidate))
        for candidate in candidates
        if (pattern := _pattern(table, along, texts, candidate, masks))
    ]
    ranked = [pattern for pattern, _ in sorted(found, key=lambda one: -round(one[1], 6))]
    patterns = _kept(ranked)
    notes = _notes(table, search, bool(patterns), None if is_whole else len(outputs), uncounted)
    return result.model_copy(update={"patterns": patterns, "notes": tuple(notes)})


def _sample(table: EpisodeTable, texts: Texts) -> tuple[EpisodeTable, list[ModelOutput], bool]:
    """Sample episodes and their outputs, clipping long ones. Also returns whether nothing was
    cut."""
    order = np.random.default_rng(0).permutation(len(table.ids))
    longest = SAMPLE_BYTES // int(np.clip(len(order), 1, _LEAST_SAMPLE))
    kept: dict[int, ModelOutput] = {}
    size, is_whole = 0, True
    outputs = texts.read_outputs(table.ids[order].tolist())
    for position, output in zip(order.tolist(), outputs, strict=True):
        if size > SAMPLE_BYTES or len(kept) == _MOST_SAMPLE:
            is_whole = False
            break
        if output:
            kept[position] = output._replace(text=clipped(output.text, longest), last_reply="")
            size += len(kept[position].text.encode())
            is_whole &= len(output.text) <= longest
    return table.take(np.array(list(kept), dtype=np.int64)), list(kept.values()), is_whole


def _read_prompts(sample: EpisodeTable, texts: Texts) -> list[FirstPrompt]:
    """The first prompt of each sampled episode, read once for each group."""
    _, first, groups = np.unique(sample.group_codes, return_index=True, return_inverse=True)
    prompts = texts.read_prompts(sample.ids[first].tolist())
    return [prompts.get(owner, _NO_PROMPT) for owner in sample.ids[first][groups].tolist()]


def _count(
    table: EpisodeTable, texts: Texts, features: Sequence[Feature]
) -> tuple[EpisodeTable, dict[Feature, Flags], Floats, list[str]]:
    """The episodes that have text, each with its features, its length and its final answer."""
    masks = np.zeros((len(table.ids), 1 + len(features)), dtype=np.bool_)
    lengths, answers, tests = [], [], [feature.holds for feature in features]
    for position, output in enumerate(texts.read_outputs(table.ids.tolist())):
        if output:
            masks[position] = [True, *[holds(output) for holds in tests]]
            lengths.append(output.length)
            answers.append(output.final_answer)
    by_feature = dict(zip(features, masks[masks[:, 0], 1:].T, strict=True))
    return table.take(masks[:, 0]), by_feature, np.array(lengths, dtype=float), answers


def _find_shift(table: EpisodeTable, mask: Flags, sign: int, alpha: float) -> Change | None:
    def is_large(before: Floats, after: Floats) -> Flags:
        return np.abs(after - before) > LEAST_SHIFT - 1e-9

    return find_change(Curve.of_episodes("share", mask, table), sign, is_large, alpha)


def _pattern(
    table: EpisodeTable,
    along: Axis,
    texts: Texts,
    candidate: Candidate,
    masks: Mapping[Feature, Flags],
) -> Pattern | None:
    feature, mask = candidate.feature, masks[candidate.feature]
    if not (change := _find_shift(table, mask, candidate.sign, _ONSET_ALPHA)):
        return None
    core = candidate.core and _find_shift(
        table, masks[candidate.core], candidate.sign, _ONSET_ALPHA
    )
    onset = min(change.onset, core.onset) if core else change.onset
    is_after = table.step >= onset
    before, after = float(mask[~is_after].mean()), float(mask[is_after].mean())
    if (after - before) * candidate.sign <= 0:  # a few huge groups outweigh the rest
        return None
    gain, group_count = advantage(table, mask)
    term, term_with, term_without = _rewarding_term(table, mask, group_count)
    typical = np.flatnonzero(mask & (is_after == (after > before)))
    typical = typical[np.unique(table.group_codes[typical], return_index=True)[1]]
    spread = np.unique(np.linspace(0, len(typical) - 1, _EXAMPLES).astype(int))
    examples = table.ids[typical[spread]].tolist()
    by_step = np.unique(table.step, return_inverse=True)[1]
    return Pattern(
        text=str(feature),
        kind=feature.kind,
        direction="rising" if after > before else "falling",
        rate_before=before,
        rate_after=after,
        onset_step=None if along == "run" else onset,
        advantage=gain.value,
        advantage_low=gain.low,
        advantage_high=gain.high,
        rewarded_by=term,
        term_with=term_with,
        term_without=term_without,
        success_with=mean(table.success[mask]),
        success_without=mean(table.success[~mask]),
        episode_count=int(mask.sum()),
        episodes=tuple(examples),
        related=tuple(map(str, candidate.related[:_RELATED])),
        sql=texts.list_episodes(feature),
        group_count=group_count,
        excerpt=_excerpt(next(texts.read_outputs(examples[:1])), feature),
        rates=tuple((np.bincount(by_step, mask) / np.bincount(by_step)).tolist()),
        episode_ids=table.ids[mask],
    )


def _compared(table: EpisodeTable) -> Floats:
    """The trainer's own advantage if every group has it, and else the reward."""
    own = table.advantage[table.has_group & ~np.isnan(table.reward)]
    return table.advantage if own.size and not np.isnan(own).any() else table.reward


def advantage(table: EpisodeTable, mask: Flags) -> tuple[Estimate, int]:
    """The mean within-group difference in advantage (or reward) between episodes with and without a
    feature, and the number of groups that have both."""
    known = table.has_group & ~np.isnan(table.reward)
    reward, all_tasks = _compared(table)[known], table.task_codes[known]
    _, first, groups = np.unique(table.group_codes[known], return_index=True, return_inverse=True)
    cells, size = 2 * groups + mask[known], 2 * len(first)
    counts = np.bincount(cells, minlength=size).reshape(-1, 2)
    has_both = counts.all(axis=1)
    means = np.bincount(cells, reward, size).reshape(-1, 2)[has_both] / counts[has_both]
    gains, tasks = means[:, 1] - means[:, 0], all_tasks[first[has_both]]
    units = tasks if len(np.unique(all_tasks)) > 1 else np.arange(len(gains))
    gain, low, high = mean_estimate(gains, units, is_paired=True)
    if gain is not None and low is None and (count := len(np.unique(units))) > 1:
        # The gains all agree, so bound the share of unseen groups whose gain could be anything.
        share, reach = clopper_pearson(0, count)[1], float(np.ptp(reward))
        low, high = gain - share * (reach + gain), gain + share * (reach - gain)
    return Estimate(gain, low, high), len(gains)


def advantage_text(gain: Estimate, group_count: int) -> str:
    value, low, high = gain
    if value is None:
        return ""
    bounds = "" if low is None or high is None else f" ({interval((low, high), signed=True)})"
    return f"advantage {number(value, signed=True)}{bounds} within {plural(group_count, 'group')}"


def _rewarding_term(
    table: EpisodeTable, mask: Flags, group_count: int
) -> tuple[str, float, float] | tuple[None, None, None]:
    """The term that adds most to these episodes' reward, by van Elteren's test; and its means."""
    cells = table.group_codes
    if group_count < _ENOUGH_GROUPS:
        cells = np.nan_to_num(table.success, nan=2).astype(np.int64)
    known = ~np.isnan(table.reward + sum(table.terms.values()))
    if not (table.terms and known.any()):
        return None, None, None
    # A term can be stored before it is weighted, or be a counter that is no part of the reward.
    terms = np.column_stack([*table.terms.values(), known])[known]
    weights = np.linalg.lstsq(terms, table.reward[known], rcond=1e-9)[0]
    most = 0.01 * table.reward[known].std()
    best: tuple[str, float, float] | tuple[None, None, None] = None, None, None
    for (name, values), weight in zip(table.terms.items(), weights, strict=False):
        sign = float(np.sign(weight))
        found = contrast(sign * values, mask, ~mask, cells)
        if found and found.p_value < _TERM_LEVEL / len(weights) and abs(weight) * found.gap > most:
            most, best = abs(weight) * found.gap, (name, sign * found.mean, sign * found.other_mean)
    return best


def _importance(scan: Scan, pattern: Pattern, candidate: Candidate) -> float:
    """The size of its shift, raised for being new, rewarded, tied to success or specific."""
    is_new = pattern.direction == "rising" and pattern.rate_before <= pattern.rate_after / 10
    tie = abs((pattern.success_with or 0) - (pattern.success_without or 0))
    weight = (
        (1 if pattern.direction == "rising" else 0.5) + is_new + scan.is_spreading(pattern) + tie
    )
    return abs(pattern.rate_after - pattern.rate_before) * weight * specificity(candidate.feature)


def _kept(ranked: Sequence[Pattern]) -> tuple[Pattern, ...]:
    kept: list[Pattern] = []
    for pattern in ranked:
        if pattern.kind == "length" and any(_are_alike(pattern, other) for other in kept):
            continue  # the length merely reflects that other pattern
        if sum(other.direction == pattern.direction for other in kept) < MOST_EACH_WAY:
            kept.append(pattern)
    return tuple(kept)


def _are_alike(first: Pattern, second: Pattern) -> bool:
    shared = np.intersect1d(first.episode_ids, second.episode_ids).size
    return shared >= 0.95 * max(first.episode_count, second.episode_count)


def _excerpt(output: ModelOutput | None, feature: Feature) -> str:
    """The text around a phrase, or the end of the text for any other feature."""
    text = output.text if output else ""
    start, stop = len(text) - _CONTEXT, len(text)
    if isinstance(feature, Phrase):
        stop = (start := text.find(feature.stored)) + len(feature.stored)
    start, stop = max(start - _CONTEXT, 0), stop + _CONTEXT
    shown = unescape(text[start:stop].replace(SEPARATOR, "\n"))
    return f"{'…' if start else ''}{shown}{'…' if stop < len(text) else ''}"


def _obstacle(everything: EpisodeTable, scanned: EpisodeTable, scan: Scan) -> str:
    if not everything.ids.size:
        return "There are no episodes to scan."
    if everything.errored.all():
        return "Every episode errored."
    if np.isnan(everything.step[~everything.errored]).all():
        return "The run has no training steps. Give a training, a checkpoint series or two runs."
    if not scan.steps:
        return "No episode has text by the model: a completion, reasoning or a tool call."
    if len(scan.steps) > 1:
        groups = plural(len(np.unique(scanned.group_codes)), "group")
        return (
            f"Too few to tell a change from chance: {groups}, counting a task at one step as one."
        )
    if scan.along == "run":
        return f"{scan.runs[1 - scan.steps[0]].name!r} has no episode with text by the model."
    return f"Only step {scan.steps[0]} has text. A scan needs two steps, or a second run."


def _notes(
    table: EpisodeTable, search: Search, is_any: bool, sampled: int | None, uncounted: int
) -> Iterator[str]:
    if search.follows_prompts:
        other = " That may explain other patterns too." if is_any else ""
        yield f"The prompts changed, and phrases that only follow them are left out.{other}"
    if search.follows_length:
        yield "The length changed, and phrases that only come and go with it are left out."
    if is_any and not table.has_group.any():
        yield "The episodes have no groups, so no advantage can be given."
    if uncounted:
        yield (
            f"The rates and counts are those of a random sample of {len(table.ids):,} episodes. "
            "'rollbook scan' counts every episode."
        )
    elif sampled:
        yield (
            f"Phrases were searched for in a sample of the text, from {sampled:,} episodes. "
            "The rates count every episode."
        )


class Window(NamedTuple):
    first_step: int
    last_step: int
    episode_count: int
    rate: float | None
    no_verdict_count: int
    """Further episodes, on which the judge or the function gave no verdict."""


class Trend(NamedTuple):
    """How a flag that the user chose changed over training, measured as for a scan's pattern."""

    windows: tuple[Window, ...]
    onset_step: int | None
    """None unless the rate moved by 10 points or more, beyond chance and missing verdicts."""
    rate_before: float | None
    rate_after: float | None
    advantage: Estimate
    group_count: int


def follow_flag(frames: RunFrames, name: str, flags: Mapping[int, bool]) -> Trend | None:
    """How the share of flagged episodes changes over the training steps or the checkpoints.

    `flags` is by episode id. The onset and the advantage's interval hold whatever a judge's
    missing verdicts would have been. Returns None if there are fewer than two steps.
    """
    table = _table(*along_steps(frames))
    was_asked = np.isin(table.ids, list(flags)) | table.no_verdicts.get(name, False)
    asked = table.take(was_asked & ~table.errored & ~np.isnan(table.step))
    if len(steps := np.unique(asked.step).astype(np.int64)) < 2:
        return None
    values = np.array([flags.get(one, np.nan) for one in asked.ids.tolist()], dtype=np.float64)
    is_known = ~np.isnan(values)
    windows = []
    for part in split_evenly(len(steps), -(-len(steps) // _WINDOWS)):
        first, last = steps[part][[0, -1]].tolist()
        within = values[asked.between(first, last)]
        missing = int(np.isnan(within).sum())
        windows.append(Window(first, last, len(within) - missing, mean(within), missing))
    onset = _flag_onset(asked, values)
    before = after = None
    if onset is not None:
        before, after = mean(values[asked.step < onset]), mean(values[asked.step >= onset])
    gain, group_count = advantage(asked.take(is_known), values[is_known] == 1)
    if not is_known.all():
        gain = _widened_advantage(gain, asked, values)
    return Trend(tuple(windows), onset, before, after, gain, group_count)


def _flag_onset(table: EpisodeTable, values: Floats) -> int | None:
    """The first rise or fall that remains when every missing value is set against it."""
    is_known, onsets = ~np.isnan(values), []
    for sign in (1, -1) if is_known.any() else ():
        if change := _find_shift(table.take(is_known), values[is_known] == 1, sign, FALSE_ALARMS):
            against = np.where(is_known, values == 1, (table.step >= change.onset) == (sign < 0))
            shift, error = Curve.of_episodes("share", against, table).gain(*change[:3])
            if is_known.all() or sign * shift > max(LEAST_SHIFT, 2 * error):
                onsets.append(change.onset)
    return min(onsets, default=None)


def _widened_advantage(gain: Estimate, table: EpisodeTable, values: Floats) -> Estimate:
    """Allow for the missing values being true in each group's better episodes, or in its worse."""
    reward, groups = np.nan_to_num(_compared(table)), table.group_codes
    is_better = reward * np.bincount(groups)[groups] > np.bincount(groups, reward)[groups]
    fills = (np.where(np.isnan(values), fill, values == 1) for fill in (is_better, ~is_better))
    estimates = [gain, *(advantage(table, mask)[0] for mask in fills)]
    ends = [end for one in estimates for end in one if end is not None]
    return gain if gain.low is None else Estimate(gain.value, min(ends), max(ends))
