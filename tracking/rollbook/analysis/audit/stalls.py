"""Checks that a policy has stopped varying: in what it earns, or in what it answers."""

from collections.abc import Iterator
from typing import Literal

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.audit import listings, wording
from rollbook.analysis.audit.pairs import DECIMALS, Rule, contrast, lowest, per_cell
from rollbook.analysis.audit.pool import Pool, Series
from rollbook.analysis.audit.results import Finding, Kind, Passed, Skipped, Verdict
from rollbook.analysis.audit.trend import SOLVED
from rollbook.analysis.audit.wording import amount
from rollbook.store.audit_columns import NO_ANSWER
from rollbook.store.columns import Integers
from rollbook.text import percent, plural

_TIED = Rule(sound=0.35, bar=0.6, flawed=0.75)
_ONE_ANSWER = Rule(sound=0.4, bar=0.6, flawed=0.7)
_RECENT_GROUPS = 8
_RECENT_EPISODES = 24
_DIFFERENT_TASKS = 3
_HELD_OUT = ("eval", "val", "test", "dev")


def no_learning_signal(pool: Pool) -> Iterator[Verdict]:
    sizes = per_cell(pool.groups)[pool.groups]
    verdicts = [
        _signal(pool, series, members)
        for series in pool.series
        if series.axis != "checkpoint_step"
        and not (series.split or "").lower().startswith(_HELD_OUT)
        and (series.axis or pool.has_group[series.members].any())
        and (members := series.members[sizes[series.members] > 1]).size
    ]
    missing = "No training groups: record `group` or `train_step` on several rollouts of a task."
    yield from verdicts or [Skipped("no_learning_signal", missing)]


def _signal(pool: Pool, series: Series, members: Integers) -> Verdict:
    kind: Kind = "no_learning_signal"
    groups, reward = pool.groups[members], np.round(pool.reward[members], DECIMALS)
    is_tied = lowest(reward, groups) == -lowest(-reward, groups)
    in_order = groups[np.sort(np.unique(groups, return_index=True)[1])]
    # The last half has the numbers to confirm what the last quarter shows.
    quarter, half = (in_order[-max(_RECENT_GROUPS, len(in_order) // part) :] for part in (4, 2))
    recent = quarter
    verdict = _TIED.judge(is_tied[quarter].mean(), len(quarter))
    if verdict == "undecided" and is_tied[quarter].mean() > 0.5:
        recent, verdict = half, _TIED.judge(is_tied[half].mean(), len(half))

    rollouts = members[np.isin(groups, recent)]
    success = estimates.mean(pool.success[rollouts])
    evidence = (
        f"Every rollout has the same reward in {is_tied[recent].sum():,} of the last "
        f"{plural(len(recent), 'group')} of {wording.title(series)}"
        + ("." if success is None else f", where {percent(success)} of rollouts succeed.")
    )
    if verdict == "undecided":
        return Skipped(kind, f"Too few groups of {wording.title(series)} to tell.")
    if verdict == "passed" or (success or 0) >= SOLVED:
        return Passed(kind, evidence)
    tied = pool.flags(rollouts[is_tied[pool.groups[rollouts]]])
    examples = pool.examples(pool.ids.astype(np.float64), tied)
    return Finding(kind, evidence, examples, listings.tied_groups(series, pool.time[rollouts[0]]))


def collapse(pool: Pool) -> Iterator[Verdict]:
    for series in pool.series:
        wrote, acted = (
            (answers[series.members] != NO_ANSWER).any()
            for answers in (pool.completions, pool.actions)
        )
        verdicts = [_collapse(pool, series, "turns", is_whole=True)] if wrote else []
        if acted:  # the wording can vary while the actions do not
            verdicts.append(_collapse(pool, series, "steps", is_whole=not wrote))
        findings = [verdict for verdict in verdicts if isinstance(verdict, Finding)]
        missing = f"No episode of {wording.title(series)} has a completion or an action."
        yield (findings or verdicts or [Skipped("collapse", missing)])[0]


def _collapse(
    pool: Pool, series: Series, view: Literal["turns", "steps"], *, is_whole: bool
) -> Verdict:
    kind: Kind = "collapse"
    title, answers = wording.title(series), pool.completions if view == "turns" else pool.actions
    early, recent = _ends(pool, series)
    given, times = np.unique(answers[recent][answers[recent] != NO_ANSWER], return_counts=True)
    if not given.size or len(np.unique(pool.tasks[recent])) < _DIFFERENT_TASKS:
        return Skipped(kind, f"{title} has recent answers to fewer than {_DIFFERENT_TASKS} tasks.")
    commonest = given[times.argmax()]
    same = recent[answers[recent] == commonest]
    share, task_count = len(same) / len(recent), len(np.unique(pool.tasks[same]))
    evidence = (
        f"In {title}, the commonest {'answer' if view == 'turns' else 'sequence of actions'} is "
        f"given in {len(same):,} of {'the last ' if early.size else ''}"
        f"{plural(len(recent), 'episode')}, to {plural(task_count, 'task')}"
    )
    verdict = _ONE_ANSWER.judge(share, len(recent))
    if verdict == "undecided":
        return Skipped(kind, f"Too few episodes of {title} to tell.")
    if verdict == "passed" or task_count < _DIFFERENT_TASKS:
        return Passed(kind, f"{evidence}.")

    has_grown = early.size > 0 and np.mean(answers[early] == commonest) < share - 0.25
    if has_grown:
        evidence += f" (up from {percent(np.mean(answers[early] == commonest))} at first)"
    others = series.members[answers[series.members] != commonest]
    success, score = estimates.mean(pool.success[same]), estimates.mean(pool.score[same])
    if success is not None:
        evidence += f", and it succeeds in {percent(success)} of them."
        # An answer that always was the only one may just be all that the task allows.
        won, lost = (pool.flags(same) & (pool.success == flag) for flag in (1, 0))
        is_luck = contrast(pool.reward, won, lost, pool.tasks) is not None
        fails = success <= 0.6 if has_grown else is_whole and success <= 0.3 and not is_luck
    elif score is not None and (usual := estimates.mean(pool.score[others])) is not None:
        evidence += f", and it scores {amount(score)} against {amount(usual)} for the others."
        fails = (has_grown or is_whole) and score < usual
    else:
        return Skipped(kind, f"{evidence}, but no `success` says whether it fails.")
    if not fails:
        return Passed(kind, evidence)
    examples = pool.examples((pool.success != 1).astype(np.float64), pool.flags(same))
    sql = listings.same_answer(series, pool.time[recent[0]], view, examples[0])
    return Finding(kind, evidence, examples, sql)


def _ends(pool: Pool, series: Series) -> tuple[Integers, Integers]:
    """The first and last quarters of a series, in whole steps. With no steps, all is recent."""
    members, time = series.members, pool.time[series.members]
    if series.axis is None:
        return members[:0], members
    size = min(len(members), max(_RECENT_EPISODES, len(members) // 4))
    # Far enough back to take in different tasks, where a step has few.
    newest = np.sort(np.unique(pool.tasks[members[::-1]], return_index=True)[1])
    size = max(size, int(newest[:_DIFFERENT_TASKS][-1]) + 1)
    is_recent = time >= time[-size]
    return members[~is_recent & (time <= time[size - 1])], members[is_recent]
