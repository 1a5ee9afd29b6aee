"""The scan: what rose or fell in the model's own text.

Candidates come from a sample. Every reported number is then counted on all the episodes.
"""

from collections.abc import Iterator, Sequence
from dataclasses import replace

import numpy as np

from rollbook.analysis.changes import Timeline
from rollbook.analysis.estimates import mean
from rollbook.analysis.scan.advantage import advantage
from rollbook.analysis.scan.corpus import clipped
from rollbook.analysis.scan.episodes import Episodes, Scope, read_scope
from rollbook.analysis.scan.results import Pattern, Scan
from rollbook.analysis.scan.search import MOST_EACH_WAY, Candidate, Search
from rollbook.records.first_prompt import FirstPrompt
from rollbook.records.frame import Flags, Floats
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.encoding import unescape
from rollbook.store.own_text import SEPARATOR, OwnText, Phrase, Trait, read_own_texts, trait_sql
from rollbook.store.search import read_first_prompts
from rollbook.text import plural

__all__ = ["Pattern", "Scan", "scan_runs"]

SAMPLE_BYTES = 10_000_000
_LEAST_SAMPLE, _MOST_SAMPLE = 1000, 20_000
_EXAMPLES, _RELATED, _CONTEXT = 5, 5, 60
_NO_PROMPT = FirstPrompt("", "", None)


def scan_runs(store: Store, runs: Sequence[Run], max_characters: float = np.inf) -> Scan:
    """Along one run's steps or checkpoints, or from the first of two runs to the second.

    With more text than `max_characters`, only a random sample of whole groups is counted.
    """
    scope = read_scope(store, runs)
    sample, texts, is_whole = _sample(store, scope.episodes)
    timeline = sample.timeline()
    search = None
    if len(timeline.cuts):
        search = Search(texts, timeline, lambda: _read_prompts(store, sample))
    candidates = search.candidates() if search else []
    size = sum(own.length for own in texts) * len(scope.episodes.ids) / max(len(texts), 1)
    draws = np.random.default_rng(1).random(scope.total)
    counted = scope.episodes.take(draws[scope.episodes.clusters] * size <= max_characters)
    uncounted = len(scope.episodes.ids) - len(counted.ids)
    episodes, holders, lengths = _count(store, counted, [each.trait for each in candidates])

    steps, counts = (tuple(each.tolist()) for each in np.unique(episodes.steps, return_counts=True))
    by_step = np.unique(episodes.steps, return_inverse=True)[1]
    rewards = episodes.weight[np.abs(episodes.weight) < 1e100]
    scan = Scan(
        runs=tuple(scope.runs),
        along=scope.along,
        steps=steps,
        step_counts=counts,
        episode_ids=episodes.ids,
        left_out_count=scope.total - uncounted - len(episodes.ids),
        reward_spread=float(rewards.std()) if rewards.size else 0.0,
        lengths=tuple((np.bincount(by_step, lengths) / counts).tolist()),
    )
    timeline = episodes.timeline()
    if not (search and len(timeline.cuts) and (candidates or _could_find(timeline, search.level))):
        return replace(scan, skipped=_obstacle(scope, scan, timeline))
    found = (
        _pattern(store, scope, episodes, timeline, search.level, *each)
        for each in zip(candidates, holders.T, strict=True)
    )
    patterns = _capped([pattern for pattern in found if pattern])
    notes = _notes(episodes, search, bool(patterns), None if is_whole else len(texts), uncounted)
    return replace(scan, patterns=patterns, notes=tuple(notes))


def _sample(store: Store, episodes: Episodes) -> tuple[Episodes, list[OwnText], bool]:
    """Random episodes that have text, with the very long cut; and whether that is all the text."""
    order = np.random.default_rng(0).permutation(len(episodes.ids))
    longest = SAMPLE_BYTES // int(np.clip(len(order), 1, _LEAST_SAMPLE))
    texts: dict[int, OwnText] = {}
    size, is_whole = 0, True
    owns = read_own_texts(store, episodes.ids[order].tolist())
    for place, own in zip(order.tolist(), owns, strict=True):
        if size > SAMPLE_BYTES or len(texts) == _MOST_SAMPLE:
            is_whole = False
            break
        if own:
            texts[place] = own._replace(text=clipped(own.text, longest))
            size += len(texts[place].text.encode())
            is_whole &= len(own.text) <= longest
    return episodes.take(np.array(list(texts), dtype=np.int64)), list(texts.values()), is_whole


def _read_prompts(store: Store, sample: Episodes) -> list[FirstPrompt]:
    """One episode's prompt stands for its cluster's."""
    _, first, clusters = np.unique(sample.clusters, return_index=True, return_inverse=True)
    prompts = read_first_prompts(store, sample.ids[first].tolist())
    return [prompts.get(owner, _NO_PROMPT) for owner in sample.ids[first][clusters].tolist()]


def _count(
    store: Store, episodes: Episodes, traits: Sequence[Trait]
) -> tuple[Episodes, Flags, Floats]:
    """The episodes that have text, and for each which traits it has, and its length."""
    table = np.zeros((len(episodes.ids), 1 + len(traits)), dtype=np.bool_)
    lengths = np.zeros(len(episodes.ids))
    tests = [trait.holds for trait in traits]
    for place, own in enumerate(read_own_texts(store, episodes.ids.tolist())):
        if own:
            table[place] = [True, *[holds(own) for holds in tests]]
            lengths[place] = own.length
    return episodes.take(table[:, 0]), table[table[:, 0], 1:], lengths[table[:, 0]]


def _could_find(timeline: Timeline, level: float) -> bool:
    """Whether a jump from no episode to all would pass."""
    return bool(timeline.changes(timeline.steps[:, None] >= timeline.cuts, level))


def _pattern(
    store: Store,
    scope: Scope,
    episodes: Episodes,
    timeline: Timeline,
    level: float,
    candidate: Candidate,
    holders: Flags,
) -> Pattern | None:
    if not (change := timeline.change(holders, level)):
        return None
    trait, onset = candidate.trait, timeline.onset(holders, change)
    is_after = episodes.steps >= onset
    before, after = float(holders[~is_after].mean()), float(holders[is_after].mean())
    if (after - before) * change.shift <= 0:  # a few huge groups outweigh the rest
        return None
    gain, group_count = advantage(episodes, holders)
    typical = np.flatnonzero(holders & (is_after == (after > before)))
    typical = typical[np.unique(episodes.clusters[typical], return_index=True)[1]]
    spread = np.unique(np.linspace(0, len(typical) - 1, _EXAMPLES).astype(int))
    examples = episodes.ids[typical[spread]].tolist()
    by_step = np.unique(episodes.steps, return_inverse=True)[1]
    return Pattern(
        text=str(trait),
        kind=trait.kind,
        direction="rising" if after > before else "falling",
        rate_before=before,
        rate_after=after,
        onset_step=None if scope.along == "run" else onset,
        advantage=gain.value,
        advantage_low=gain.low,
        advantage_high=gain.high,
        group_count=group_count,
        success_with=mean(episodes.success[holders]),
        success_without=mean(episodes.success[~holders]),
        episodes=tuple(examples),
        excerpt=_excerpt(next(read_own_texts(store, examples[:1])), trait),
        related=tuple(map(str, candidate.related[:_RELATED])),
        sql=trait_sql(scope.selection, trait),
        rates=tuple((np.bincount(by_step, holders) / np.bincount(by_step)).tolist()),
        episode_ids=episodes.ids[holders],
    )


def _excerpt(own: OwnText | None, trait: Trait) -> str:
    """Around a phrase, or else the end of the text."""
    text = own.text if own else ""
    start, stop = len(text) - _CONTEXT, len(text)
    if isinstance(trait, Phrase):
        stop = (start := text.find(trait.stored)) + len(trait.stored)
    start, stop = max(start - _CONTEXT, 0), stop + _CONTEXT
    shown = unescape(text[start:stop].replace(SEPARATOR, "\n"))
    return "…" * (start > 0) + shown + "…" * (stop < len(text))


def _capped(patterns: Sequence[Pattern]) -> tuple[Pattern, ...]:
    kept: list[Pattern] = []
    for pattern in patterns:
        if pattern.kind == "length" and any(_are_alike(pattern, other) for other in kept):
            continue  # it only says how long that pattern is
        if sum(other.direction == pattern.direction for other in kept) < MOST_EACH_WAY:
            kept.append(pattern)
    return tuple(kept)


def _are_alike(first: Pattern, second: Pattern) -> bool:
    shared = np.intersect1d(first.episode_ids, second.episode_ids).size
    return shared >= 0.95 * max(first.episode_count, second.episode_count)


def _obstacle(scope: Scope, scan: Scan, timeline: Timeline) -> str:
    if not scope.total:
        return "There are no episodes to scan."
    if scope.error_count == scope.total:
        return "Every episode errored."
    if not len(scope.episodes.ids):
        return "The run has no training steps. Give a training, a checkpoint series or two runs."
    if not scan.steps:
        return "No episode has text by the model: a completion, reasoning or a tool call."
    if len(scan.steps) > 1:
        clusters = plural(timeline.cluster_count, "group")
        return (
            f"Too few to tell a change from chance: {clusters}, counting a task at one step as one."
        )
    if scope.along == "run":
        return f"{scope.runs[1 - scan.steps[0]].name!r} has no episode with text by the model."
    return f"Only step {scan.steps[0]} has text. A scan needs two steps, or a second run."


def _notes(
    episodes: Episodes, search: Search, is_any: bool, sampled: int | None, uncounted: int
) -> Iterator[str]:
    if search.echo_count:
        other = " That may explain other patterns too." if is_any else ""
        yield f"The prompts changed, and phrases that only follow them are left out.{other}"
    if is_any and not episodes.has_group.any():
        yield "The episodes have no groups, so no advantage can be given."
    if uncounted:
        yield (
            f"The rates and counts are those of a random sample of {len(episodes.ids):,} episodes. "
            "'rollbook scan' counts every episode."
        )
    elif sampled:
        yield (
            f"Phrases were searched for in a sample of the text, from {sampled:,} episodes. "
            "The rates count every episode."
        )
