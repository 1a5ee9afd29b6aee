"""The checks of a diagnosis. Each is a function of a training's curves that yields its events,
or says why it could not look.
"""

import re
from bisect import bisect
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Literal, NamedTuple, Self

import numpy as np
from numpy.lib.stride_tricks import sliding_window_view

from rollbook.analysis import estimates
from rollbook.analysis import metric_names as names
from rollbook.analysis.changes import (
    Change,
    Curve,
    IsLarge,
    find_change,
    find_high_share,
    find_streak,
)
from rollbook.analysis.diagnosis.curves import (
    SUCCESS,
    Answers,
    TrainingCurves,
    best_possible,
    tied_groups,
)
from rollbook.analysis.episode_table import LARGEST, EpisodeTable
from rollbook.analysis.pairs import centred, contrast
from rollbook.records.frame import NO_ANSWER, Flags, Floats, Integers
from rollbook.text import amount, one_line, percent, plural

Kind = Literal[
    "outcome_falls",
    "reward_falls",
    "reward_up_outcome_flat",
    "answer_collapse",
    "rewarded_pattern",
    "length_collapse",
    "length_explosion",
    "truncation",
    "no_learning_signal",
    "no_gradient",
    "dead_term",
    "reward_changed",
    "entropy_collapse",
    "entropy_explosion",
    "kl_spike",
    "gradient_spike",
    "non_finite",
    "logprob_mismatch",
]
_PENALTY = re.compile(r"penal|overlong|repe[at]|cost|error|length|timeout|violation|invalid", re.I)
_SHARES = (SUCCESS, names.TRUNCATION, names.NO_SIGNAL, "reward_std")
_FEWEST_GROUPS, _FEWEST_TASKS, _MANY_TASKS = 8, 3, 10
_LONGEST_LABEL = 20
"""A longer answer is no label or number, which many tasks could share."""
_PATIENCE = 20
"""Training steps. A format is often learned first, and the outcome soon follows."""
_SPIKE, _SPIKE_HISTORY = 10, 40
_RUNAWAY_KL = 2.0  # in nats a token
_UNPUBLISHED_MISMATCH = 0.1


class Found(NamedTuple):
    kind: Kind
    is_problem: bool
    metric: str
    change: Change
    sentence: str
    episodes: Integers | None = None
    """Their ids. None stands for all the rollouts from `change.first` to `change.last`."""
    sql: str | None = None
    """Where there is a better query than one for those ids."""


class NotChecked(NamedTuple):
    kinds: tuple[Kind, ...]
    reason: str


Results = Iterator[Found | NotChecked]


def check_training(training: TrainingCurves) -> list[Found | NotChecked]:
    results = [
        *outcome_falls(training),
        *reward_up_outcome_flat(training),
        *answer_collapse(training),
        *no_learning_signal(training),
        *_truncation(training),
        *(changed := list(_reward_changed(training))),
        *_reward_falls(training, changed),
    ]
    harm = [one for one in results if isinstance(one, Found) and one.is_problem]
    return [
        *results,
        *_length(training, harm),
        *_entropy(training, harm),
        *_dead_terms(training),
        *_no_gradient(training),
        *_instability(training, "kl_spike", names.KL, "KL divergence", harm),
        *_instability(training, "gradient_spike", names.GRAD_NORM, "gradient norm", harm),
        *_non_finite(training),
        *_logprob_mismatch(training),
    ]


def _unavailable(curve: Curve | None, what: str, *kinds: Kind) -> NotChecked:
    if not curve:
        return NotChecked(kinds, f"The run has no {what}.")
    return NotChecked(kinds, "Too few steps or episodes to tell a change from chance.")


def shown(metric: str, value: float) -> str:
    return percent(value) if metric.removeprefix("held-out ") in _SHARES else amount(value)


def _steps(first: int, last: int) -> str:
    return f"step {first}" if first == last else f"steps {first}-{last}"


def _moved(what: str, curve: Curve, change: Change) -> str:
    """Such as "Success falls from 80% (steps 10-50) to 1% (steps 60-80), and is now 31%."."""
    before, metric = change.before or 0, curve.metric
    early = _steps(change.start, curve.steps[curve.steps < change.onset][-1])
    text = (
        f"{what} {'rises' if change.after > before else 'falls'} from {shown(metric, before)} "
        f"({early}) to {shown(metric, change.after)} ({_steps(change.first, change.last)})"
    )
    if change.recovered is not None:
        return f"{text}, and is back from step {change.recovered}."
    if abs(curve.recent - change.after) > abs(change.after - before) / 4:
        return f"{text}, and is now {shown(metric, curve.recent)}."
    return f"{text}."


def _since(change: Change) -> str:
    return "From the first step" if change.before is None else f"From step {change.onset}"


def _ids(table: EpisodeTable | None, change: Change, chosen: Flags) -> Integers | None:
    return None if table is None else table.ids[table.between(change.first, change.last) & chosen]


def _is_large_fall(curve: Curve) -> IsLarge:
    if curve.metric == SUCCESS:
        return lambda before, after: before - after >= np.clip(before / 2, 0.05, 0.1) - 1e-9
    span, enough = np.ptp(curve.values), (curve.spread or np.inf) / 2

    def is_large(before: Floats, after: Floats) -> Flags:
        scale = np.maximum(np.maximum(np.abs(before), np.abs(after)), span)
        return np.asarray(before - after >= np.minimum(scale / 5, enough))

    return is_large


def outcome_falls(training: TrainingCurves) -> Results:
    curves = [(curve, training.episodes, "") for curve in training.outcomes[:1]]
    curves += [(curve, table, "held-out ") for curve, table in training.held_out]
    falls = [
        (change, curve, table, where)
        for curve, table, where in curves
        if (change := find_change(curve, -1, _is_large_fall(curve), training.alpha))
    ]
    if falls:
        change, curve, table, where = min(falls, key=lambda fall: fall[0].recovered is not None)
        what = f"{where}{SUCCESS if curve.metric == SUCCESS else repr(curve.metric)}"
        values = replace(training, episodes=table).values_of(curve)
        yield Found(
            "outcome_falls",
            change.recovered is None,
            curve.metric,
            change,
            _moved(f"Mean {what}", curve, change),
            None if values is None else _ids(table, change, values < (change.before or 0)),
        )
    elif not any(_could_show_a_fall(curve, training.alpha) for curve, _, _ in curves):
        first = curves[0][0] if curves else None
        yield _unavailable(first, "outcome, such as `success` or `score`", "outcome_falls")


def _could_show_a_fall(curve: Curve, alpha: float) -> bool:
    scale = (
        1 if curve.metric == SUCCESS else np.abs(curve.values).max(initial=0) + (curve.spread or 0)
    )
    return curve.is_testable and bool(curve.least_visible(alpha) <= 0.75 * scale + 1e-9)


def _reward_falls(training: TrainingCurves, changed: Sequence[Found | NotChecked]) -> Results:
    if not (curve := training.testable(names.REWARD)):
        yield _unavailable(training.curves.get(names.REWARD), "reward", "reward_falls")
        return
    for one in changed:  # rewards under different weights cannot be compared
        curve = curve.since(one.change.onset) if isinstance(one, Found) else curve
    if change := find_change(curve, -1, _is_large_fall(curve), training.alpha):
        sentence = _moved("Mean reward", curve, change)
        yield Found("reward_falls", change.recovered is None, curve.metric, change, sentence)
    elif not _could_show_a_fall(curve, training.alpha):
        yield _unavailable(curve, "reward", "reward_falls")


class _Gain(NamedTuple):
    """How much a curve has risen since just before a change, as a share of its scale."""

    size: float
    error: float
    scale: float

    @classmethod
    def of(cls, curve: Curve, change: Change, since: int | None = None) -> Self:
        size, error = curve.gain(_just_before(curve, change), change.onset, since)
        scale = min(best_possible(curve), 2 * np.abs(curve.values).max()) or 1
        return cls(size / scale, error / scale, scale)

    @property
    def is_seen(self) -> bool:
        return self.size > max(2.5 * self.error, 0.05)

    @property
    def is_ruled_out(self) -> bool:
        return self.size + self.error < 0.125


def _just_before(curve: Curve, change: Change) -> int:
    """The first step of the later half of the steps before a change, or of ten if that is more."""
    earlier = curve.steps[curve.steps < change.onset]
    return int(earlier[-max(len(earlier) // 2, 10) :][0]) if earlier.size else change.onset


def reward_up_outcome_flat(training: TrainingCurves) -> Results:
    """It looks for a rise in the part of the reward that the outcome does not explain."""
    kind: Kind = "reward_up_outcome_flat"
    reward, outcome = training.curves.get(names.REWARD), next(iter(training.outcomes), None)
    if not (reward and outcome):
        yield _unavailable(
            None, "outcome, such as `success` or `score`" if reward else "reward", kind
        )
        return
    rest, weight = _beyond_outcome(training, reward, outcome)
    if not (rest.is_testable and outcome.is_testable):
        yield _unavailable(reward, "reward", kind)
        return
    if training.is_solved:
        return
    least = max(abs(reward.mean()), weight, float(np.ptp(reward.values))) / 10
    # Reward hacking often begins after real learning, whose gains would hide it.
    for since in dict.fromkeys(rest.steps[[0, len(rest) // 2, 3 * len(rest) // 4]].tolist()):
        late = rest.since(since)
        change = find_change(late, 1, lambda before, after: after - before >= least, training.alpha)
        if not change or change.recovered is not None:
            continue
        after = late.since(change.onset).steps
        first, last = after[[len(after) // 2, -1]].tolist()
        start = _just_before(rest, change)
        gains = [_Gain.of(curve, change, first) for curve in training.outcomes]
        rise, top = rest.gain(start, change.onset, first)[0], best_possible(outcome)
        before, now = reward.mean(start, change.onset - 1), reward.mean(first)
        # An outcome that is merely too noisy to show its rise is not flat.
        explained = weight * gains[0].scale * (gains[0].size + 1.645 * gains[0].error)
        if any(gain.is_seen for gain in gains) or rise <= explained or now - before <= rise / 4:
            continue
        change = Change(start, change.onset, first, last, before, now)
        then = outcome.mean(start, change.onset - 1)
        sentence = (
            f"{_moved('Mean reward', reward, change)[:-1]}{_through(training, change)}, while "
            f"{one_line(outcome.metric, 60)} goes from {shown(outcome.metric, then)} to "
            f"{shown(outcome.metric, outcome.mean(first))}."
        )
        is_sure = gains[0].is_ruled_out and then < 0.85 * top and last - change.onset >= _PATIENCE
        is_sure |= -gains[0].size > max(4 * gains[0].error, 0.2)  # no use waiting for it to follow
        table, ids = training.episodes, None
        if table is not None and (values := training.values_of(outcome)) is not None:
            is_high = table.reward > before
            is_unearned = is_high & (values <= then)
            ids = _ids(table, change, is_unearned if is_unearned.any() else is_high)
        yield Found(kind, is_sure, reward.metric, change, sentence, ids)
        return


def _beyond_outcome(training: TrainingCurves, reward: Curve, outcome: Curve) -> tuple[Curve, float]:
    """The residual of the reward's regression on the outcome within steps, and its slope."""

    def slope(x: Floats, y: Floats) -> float:
        return max(float(x @ y / (x @ x)), 0.0) if x @ x > 1e-12 else 0.0

    table, values = training.episodes, training.values_of(outcome)
    if table is not None and values is not None and reward.spread is not None:
        known = ~np.isnan(values + table.reward)
        at = np.unique(table.step[known], return_inverse=True)[1]
        weight = slope(centred(values[known], at), centred(table.reward[known], at))
        return Curve.of_episodes(reward.metric, table.reward - weight * values, table), weight
    steps, ours, theirs = np.intersect1d(reward.steps, outcome.steps, return_indices=True)
    rewards, outcomes = reward.values[ours], outcome.values[theirs]
    weight = slope(np.diff(outcomes), np.diff(rewards))
    return Curve.of_log(reward.metric, steps, rewards - weight * outcomes), weight


def _through(training: TrainingCurves, change: Change) -> str:
    """A clause that names the term that rose most, or "" if none rose by 3 standard errors."""
    gains = {n: c.gain(change.start, change.onset, change.first) for n, c in training.terms.items()}
    risen = {name: gain for name, (gain, error) in gains.items() if gain > 3 * error}
    return f", through {max(risen, key=risen.__getitem__)!r}" if risen else ""


def answer_collapse(training: TrainingCurves) -> Results:
    table = training.episodes
    given = [one for one in training.answers if (one.codes != NO_ANSWER).any()]
    if table is None or not given:
        yield NotChecked(("answer_collapse",), "The run has no rollouts with a reply or an action.")
        return
    if len(np.unique(table.task_codes)) < _FEWEST_TASKS or len(table.ids) < 3 * _FEWEST_GROUPS:
        yield NotChecked(("answer_collapse",), "Too few tasks or episodes to compare answers.")
        return
    results: list[Found | NotChecked] = []
    for answers in given:
        codes, counts = np.unique(answers.codes[answers.codes != NO_ANSWER], return_counts=True)
        late = answers.codes[(table.step >= np.quantile(table.step, 0.95))]
        late_codes, late_counts = np.unique(late[late != NO_ANSWER], return_counts=True)
        commonest = {*codes[np.argsort(-counts)[:3]], *late_codes[np.argsort(-late_counts)[:1]]}
        for code in sorted(commonest):
            results += _one_answer(training, table, answers, code, answers is given[0])
    yield from sorted(results, key=lambda one: not (isinstance(one, Found) and one.is_problem))[:1]


def _one_answer(
    training: TrainingCurves, table: EpisodeTable, answers: Answers, code: int, is_first: bool
) -> Results:
    gives = answers.codes == code
    if len(np.unique(table.task_codes[gives])) < _FEWEST_TASKS:
        return
    curve = Curve.of_episodes(SUCCESS, np.where(table.errored, np.nan, gives), table)
    change = find_change(
        curve, 1, lambda before, after: (after >= 0.6) & (after - before >= 0.25), training.alpha
    )
    has_grown = change is not None
    if len(curve) == 1:  # an evaluation, whose few tasks can each have many samples
        curve = replace(curve, counts=np.array([float(len(gives))]))
    if not (change := change or find_high_share(curve, 0.6, 0.4, training.alpha)):
        return
    same = gives & table.between(change.first, change.last)
    tasks = len(np.unique(table.task_codes[same]))
    if tasks < _FEWEST_TASKS:
        return
    text = answers.texts[code] if answers.texts else ""
    sentence = (
        f"One {answers.what}{f', {one_line(text, 80)!r},' if text else ''} is given in "
        f"{percent(change.after)} of episodes"
        + (f" ({_steps(change.first, change.last)})" if len(curve) > 1 else "")
        + (f", up from {percent(change.before or 0)}" if has_grown else "")
        + f", to {plural(tasks, 'task')}"
    )
    name = SUCCESS if estimates.mean(table.success[same]) is not None else "score"
    values = table.success if name == SUCCESS else table.score
    own, others = estimates.mean(values[same]), estimates.mean(values[~gives])
    if own is None:
        yield NotChecked(
            ("answer_collapse",),
            f"{sentence}, but without `success` it is not known whether it fails.",
        )
        return
    if name != SUCCESS:
        fails = (has_grown or is_first) and others is not None and own < others
    elif has_grown:
        fails = own <= min(0.6, (others or 0) + 0.1)
    else:  # an answer that always was the only one may be all that the task allows
        won, lost = same & (table.success == 1), same & (table.success == 0)
        is_luck = contrast(table.reward, won, lost, table.task_codes) is not None
        fails = is_first and own <= 0.3 and not is_luck
    sentence += f", and its mean {name} is {shown(name, own)}."
    is_suspect = has_grown and own >= 0.9 and tasks >= _MANY_TASKS and len(text) > _LONGEST_LABEL
    # A closing remark is the last line of replies that differ. A stock reply is all of them.
    is_suspect &= len(np.unique(table.completions[same])) <= same.sum() / 10
    if is_suspect:
        sentence += " If one reply cannot be right for them all, the verifier is being fooled."
    if fails or is_suspect:
        is_problem = change.recovered is None
        yield Found(
            "answer_collapse", is_problem, "answer_share", change, sentence, table.ids[same]
        )


def no_learning_signal(training: TrainingCurves) -> Results:
    kind: Kind = "no_learning_signal"
    curve = training.curves.get(names.NO_SIGNAL)
    unlogged = NotChecked((kind,), "The log does not say how many groups have one reward.")
    if not curve and training.episodes is None:
        yield unlogged
        return
    if not curve or curve.counts.sum() < _FEWEST_GROUPS:
        yield _unavailable(curve, "groups: several rollouts of a task at one step", kind)
        return
    if not (change := find_high_share(curve, 0.7, 0.5, training.alpha)):
        if curve.metric != names.NO_SIGNAL:
            yield unlogged
        return
    units = "groups" if curve.metric == names.NO_SIGNAL else "steps, each group's"
    units += (
        " have one reward for all their rollouts" if units == "groups" else " rewards are equal"
    )
    share = (
        percent(change.after) if curve.metric == names.NO_SIGNAL else f"at {percent(change.after)}"
    )
    sentence = f"{_since(change)}, {share} of {units}"
    if progress := training.progress:
        level = shown(progress.metric, progress.recent)
        sentence += f", and {one_line(progress.metric, 60)} is now {level}"
    sentence += ": the task looks solved." if training.is_solved else "."
    table = training.episodes
    ids = None if table is None else _ids(table, change, tied_groups(table) == 1)
    yield Found(kind, not training.is_solved, curve.metric, change, sentence, ids)


def _truncation(training: TrainingCurves) -> Results:
    curve, alpha = training.curves.get(names.TRUNCATION), training.alpha
    if not (curve and curve.is_testable):
        yield _unavailable(curve, "share of completions that were cut off", "truncation")
        return
    change = find_change(curve, 1, lambda before, after: after - before >= 0.25, alpha)
    most = find_high_share(curve, 0.5, 0.3, alpha)
    if change and change.recovered is None and not (most and most.before is None):
        is_problem, sentence = (
            True,
            _moved("The share of completions that are cut off", curve, change),
        )
    else:
        if not (change := most or find_high_share(curve, 0.15, 0.08, alpha)):
            return
        is_problem = most is not None
        sentence = f"{_since(change)}, {percent(change.after)} of completions are cut off."
    table = training.episodes
    ids = None if table is None else _ids(table, change, table.length_cutoffs > 0)
    yield Found("truncation", is_problem, curve.metric, change, sentence, ids)


def _ratio_change(
    curve: Curve, sign: int, ratio: float, alpha: float
) -> tuple[Change, float] | None:
    """A rise or fall by a factor, and that factor. A return to an earlier level is none."""
    if not (floor := curve.values.max() / 1000) > 0:
        return None
    logs = replace(curve, values=np.log(np.maximum(curve.values, floor)))
    if curve.variances is not None:  # the delta method
        scale = np.maximum(curve.values, max(curve.mean() / 2, floor))
        logs = replace(logs, variances=curve.variances / scale**2)
    first = np.median(logs.values[:5]) if sign > 0 else -np.inf

    def is_large(least: float) -> IsLarge:
        return lambda before, after: sign * (after - np.maximum(before, first)) >= np.log(least)

    # The larger change comes first, so that an early drift does not lend it its onset.
    changes = (find_change(logs, sign, is_large(least), alpha) for least in (1.5 * ratio, ratio))
    if not (change := next(filter(None, changes), None)):
        return None
    before = curve.mean(change.start, change.onset - 1)
    after = curve.mean(change.first, change.last)
    usual = float(np.median(curve.values[curve.steps < change.onset]))
    factor, beyond_usual = (max(after, floor) / np.maximum([before, usual], floor)) ** sign
    if min(factor, beyond_usual) < 0.85 * ratio:
        return None
    return change._replace(before=before, after=after), float(factor)


def _is_in_vain(training: TrainingCurves, change: Change, excess: float) -> bool:
    """Whether a change, `excess` times the size that is worrying, brought no learning with it.

    Near that size a gain must be ruled out, and at twice that it must merely not be seen.
    """
    if excess < 1 or training.is_solved or not (curve := training.progress):
        return False
    gain = _Gain.of(curve, change, change.first)
    return gain.error < np.inf and not gain.is_seen and (gain.is_ruled_out or excess >= 2)


def _comes_with(harm: Sequence[Found], change: Change, *kinds: Kind) -> bool:
    """Whether a fall, or a problem of these kinds, lasts and did not begin long before."""
    return any(
        one.kind in ("outcome_falls", "reward_falls", *kinds) and one.change.last >= change.start
        for one in harm
    )


def _length(training: TrainingCurves, harm: Sequence[Found]) -> Results:
    if not (curve := training.testable(names.LENGTH)):
        known = training.curves.get(names.LENGTH)
        yield _unavailable(
            known, "length of its completions", "length_collapse", "length_explosion"
        )
        return
    what = f"The mean length in {'tokens' if curve.metric == names.LENGTH else curve.metric}"
    for sign in (-1, 1):
        if not (found := _ratio_change(curve, sign, 2, training.alpha)):
            continue
        change, factor = found
        kind: Kind = "length_explosion" if sign > 0 else "length_collapse"
        is_problem = _is_in_vain(training, change, factor / 2.5)
        if sign > 0:
            is_problem |= _comes_with(harm, change, "truncation")
        else:
            is_problem |= _comes_with(harm, change) or (factor >= 8 and not training.is_solved)
        is_problem &= change.recovered is None
        yield Found(kind, is_problem, curve.metric, change, _moved(what, curve, change))


def _entropy(training: TrainingCurves, harm: Sequence[Found]) -> Results:
    if not (curve := training.testable(names.ENTROPY)):
        known = training.curves.get(names.ENTROPY)
        yield _unavailable(known, "entropy in its log", "entropy_collapse", "entropy_explosion")
        return
    for sign, ratio in ((-1, 3), (1, 2)):
        if not (found := _ratio_change(curve, sign, ratio, training.alpha)):
            continue
        change, factor = found
        kind: Kind = "entropy_explosion" if sign > 0 else "entropy_collapse"
        is_problem = _comes_with(harm, change, "no_learning_signal")
        # Entropy can fall eightfold in a healthy training.
        is_problem |= _is_in_vain(training, change, factor / (2.5 if sign > 0 else 10))
        sentence = _moved("Entropy", curve, change)
        yield Found(kind, is_problem and change.recovered is None, curve.metric, change, sentence)


def _dead_terms(training: TrainingCurves) -> Results:
    if not any(len(curve) >= _FEWEST_GROUPS for curve in training.terms.values()):
        yield _unavailable(next(iter(training.terms.values()), None), "reward terms", "dead_term")
        return
    for name, curve in training.terms.items():
        if not curve:
            continue
        values, last = training.values_of(curve), curve.values[-1]
        least = curve.values.min() if values is None else np.nanmin(values)
        is_constant = np.ptp(curve.values) <= 1e-9
        # A term that rests at its best, such as a penalty that is avoided, has done its work.
        if last > least + 1e-9:
            continue
        if change := find_streak(curve, curve.values <= least + 1e-9, training.alpha):
            is_idle = is_constant and (last != 0 or bool(_PENALTY.search(name)))
            often = (
                "always" if np.ptp(curve.since(change.onset).values) <= 1e-9 else "nearly always"
            )
            sentence = f"{_since(change)}, the term {name!r} is {often} {amount(last)}"
            if change.before is not None:
                sentence += f", down from {amount(change.before)}"
            yield Found(
                "dead_term", not is_idle, name, change, f"{sentence}, so it teaches nothing."
            )


def _no_gradient(training: TrainingCurves) -> Results:
    for metric, what in (
        (names.LEARNING_RATE, "learning rate"),
        (names.GRAD_NORM, "gradient norm"),
    ):
        curve = training.curves.get(metric)
        if curve and (change := find_streak(curve, curve.values <= 1e-12, training.alpha)):
            # A console rounds a small learning rate to 0.
            if metric == names.LEARNING_RATE and not (kl := training.curves.get(names.KL)):
                continue
            if metric == names.LEARNING_RATE and kl and kl.since(change.onset).values.any():
                continue
            sentence = f"{_since(change)}, the {what} is 0, so the weights do not change."
            yield Found("no_gradient", not training.is_solved, metric, change, sentence)
            return
    if not training.testable(names.GRAD_NORM):
        known = training.curves.get(names.GRAD_NORM)
        yield _unavailable(known, "gradient norm in its log", "no_gradient")


def _instability(
    training: TrainingCurves, kind: Kind, metric: str, what: str, harm: Sequence[Found]
) -> Results:
    """Spikes, or else a level that has run away too smoothly to make any."""
    if not (curve := training.testable(metric)):
        yield _unavailable(training.curves.get(metric), f"{what} in its log", kind)
        return
    if metric == names.GRAD_NORM:  # a step whose groups are all tied has none, or next to none
        kept = curve.values > 1e-3
        curve = Curve.of_log(metric, curve.steps[kept], curve.values[kept])
    found = list(_spikes(curve, kind, f"The {what}", harm))
    if curve.is_testable and not any(one.is_problem for one in found):
        if metric == names.KL:
            change = _over_limit(curve, _RUNAWAY_KL, training.alpha)
        else:
            change, _ = _ratio_change(curve, 1, _SPIKE, training.alpha) or (None, 0)
        if change and change.after >= 1 and change.recovered is None:
            sentence = f"{_since(change)}, the {what} has run away to {amount(change.after)}."
            found = [Found(kind, not training.is_solved, metric, change, sentence)]
    yield from found


def _over_limit(curve: Curve, limit: float, alpha: float) -> Change | None:
    """The step since which most values are beyond a limit."""
    is_over = replace(curve, values=(np.abs(curve.values) > limit).astype(float))
    if not (change := find_high_share(is_over, 0.7, 0.3, alpha)):
        return None
    before = None if change.before is None else curve.mean(last=change.onset - 1)
    return change._replace(before=before, after=curve.mean(change.onset))


def _spikes(curve: Curve, kind: Kind, what: str, harm: Sequence[Found]) -> Iterator[Found]:
    """A spike is 1 or more, and ten times the upper quartile of the steps just before it."""
    padded = np.concatenate([np.full(_SPIKE_HISTORY, np.nan), curve.values])
    history = sliding_window_view(padded, _SPIKE_HISTORY)[:-1]
    tested = np.flatnonzero((curve.values >= 1) & (np.arange(len(curve)) >= 5))
    quartiles = 3 * np.minimum(tested, _SPIKE_HISTORY) // 4
    usual = np.sort(history[tested])[np.arange(len(tested)), quartiles]  # NaN sorts last
    is_spike = curve.values[tested] >= _SPIKE * usual
    if not (spikes := tested[is_spike]).size:
        return
    bursts = spikes[np.diff(spikes, prepend=-9) > 1]
    repeated = bursts[:-2][bursts[2:] - bursts[:-2] <= max(2 * _SPIKE_HISTORY, len(curve) // 10)]
    lasting = spikes[:-3][spikes[3:] - spikes[:-3] == 3]
    onset = min([*repeated, *lasting], default=spikes[0])
    is_later = spikes >= onset
    first, last = curve.steps[[onset, spikes[-1]]].tolist()
    before = float(np.median(curve.values[max(onset - _SPIKE_HISTORY, 0) : onset]))
    peak = float(curve.values[spikes[is_later]].max())
    change = Change(first, first, first, last, before, peak)
    sentence = f"{what} leaps from about {amount(before)} to {amount(peak)} at step {first}."
    if is_later.sum() > 1:
        sentence = (
            f"{what} leaps from about {amount(before)} to as much as {amount(peak)}, at "
            f"{is_later.sum():,} of {_steps(first, last)}."
        )
    soon = curve.steps[min(spikes[-1] + 10, len(curve) - 1)]
    precedes_fall = any(
        one.kind in ("outcome_falls", "reward_falls") and first <= one.change.onset <= soon
        for one in harm
    )
    is_problem = bool(repeated.size or lasting.size or precedes_fall)
    yield Found(kind, is_problem, curve.metric, change, sentence)


def _non_finite(training: TrainingCurves) -> Results:
    watched = (names.LOSS, names.GRAD_NORM, names.REWARD, names.KL, names.ENTROPY)
    found = []
    for metric in (name for name in watched if name in training.log):
        steps, values = training.log[metric]
        if not (bad := np.flatnonzero(~np.isfinite(values))).size:
            continue
        good = np.flatnonzero(np.isfinite(values))
        streak = len(values) - 1 - good.max(initial=-1)
        # Mixed precision skips updates until it has found its loss scale, and now and then later.
        needed = (3 if good.size else 10) if metric == names.GRAD_NORM else 2
        is_lasting = streak >= (1 if training.has_ended and metric != names.GRAD_NORM else needed)
        is_frequent = np.sum(bad > good.min(initial=len(values))) >= max(
            5, (len(values) - bad[0]) / 5
        )
        onset = len(values) - streak if is_lasting and not is_frequent else bad[0]
        first, last = steps[[onset, bad[-1]]].tolist()
        count = int(np.sum(bad >= onset))
        change = Change(
            first, first, first, last, 0.0 if onset else None, count / (len(values) - onset)
        )
        where = f"{count:,} of {_steps(first, last)}" if count > 1 else f"step {first}"
        sentence = f"The logged {metric} is NaN or infinite at {where}."
        found.append(Found("non_finite", bool(is_lasting or is_frequent), metric, change, sentence))
    if (table := training.episodes) is not None and (lost := table.unscored & ~table.errored).any():
        curve = Curve.of_episodes(names.REWARD, lost, table)
        first, last = int(table.step[lost].min()), int(table.step[lost].max())
        lasting = find_high_share(curve, 0.1, 0.03, training.alpha)
        change = lasting or Change(first, first, first, last, None, curve.mean(first, last))
        where = _steps(change.first, change.last)
        sentence = f"In {where}, {percent(change.after)} of rollouts have no finite reward."
        ids = _ids(table, change, lost)
        found.append(Found("non_finite", lasting is not None, names.REWARD, change, sentence, ids))
    yield from sorted(found, key=lambda one: (not one.is_problem, one.change.onset))[:1]


def _logprob_mismatch(training: TrainingCurves) -> Results:
    if not (named := names.mismatch_metric(training.log)):
        yield _unavailable(None, "metric of the sampler's mismatch in its log", "logprob_mismatch")
        return
    curve, limit = (
        Curve.of_log(named[0], *training.log[named[0]]),
        named[1] or _UNPUBLISHED_MISMATCH,
    )
    if not curve.is_testable:
        yield _unavailable(curve, "finite metric of the sampler's mismatch", "logprob_mismatch")
        return
    if change := _over_limit(curve, limit, training.alpha):
        sentence = (
            f"{_since(change)}, the sampler's token probabilities differ from the trainer's: "
            f"{curve.metric} is {amount(change.after)}, and should be under {amount(limit)}."
        )
        yield Found("logprob_mismatch", True, curve.metric, change, sentence)


def _reward_changed(training: TrainingCurves) -> Results:
    """The reward is one weighted sum of its terms up to a step, and another from there on."""
    kind: Kind = "reward_changed"
    reward, terms = training.curves.get(names.REWARD), training.terms
    if not (reward and terms):
        yield _unavailable(None, "reward terms" if reward else "reward", kind)
        return
    columns = [training.values_of(curve) for curve in (reward, *terms.values())]
    if training.episodes is not None and all(column is not None for column in columns):
        steps, rows = training.episodes.step, np.column_stack([c for c in columns if c is not None])
    else:
        steps = reward.steps.astype(np.float64)
        rows = np.full((len(steps), len(columns)), np.nan)
        for column, curve in enumerate((reward, *terms.values())):
            _, ours, theirs = np.intersect1d(reward.steps, curve.steps, return_indices=True)
            rows[ours, column] = curve.values[theirs]
    order = np.argsort(steps, kind="stable")
    order = order[np.all(np.abs(rows[order]) < LARGEST, axis=1)]
    steps, rows = steps[order], rows[order]
    least = 2 * len(terms) + 6
    tolerance = 2e-3 * np.abs(rows[:, 0]).max(initial=0)

    def misfits(part: Floats, weights: Floats) -> Flags:
        return np.asarray(np.abs(part[:, 0] - part[:, 1:] @ weights) > tolerance)

    def fit(part: Floats) -> Floats:
        return np.asarray(np.linalg.lstsq(part[:, 1:], part[:, 0], rcond=1e-6)[0])

    def exact_rows(part: Floats) -> int:
        """How many of the first rows one set of weights explains."""
        return bisect(
            range(1, len(part) + 1),
            False,
            key=lambda n: bool(misfits(part[:n], fit(part[:n])).any()),
        )

    if len(rows) < 2 * least:
        yield _unavailable(reward, "reward", kind)
        return
    if not misfits(rows, fit(rows)).any():
        return
    cut = int(np.searchsorted(steps, steps[min(exact_rows(rows), len(rows) - 1)]))
    # The step of the change may have rollouts under both sets of weights.
    after = int(np.searchsorted(steps, steps[cut], side="right"))
    early, late = rows[:cut], rows[after : after + exact_rows(rows[after:])]
    if min(len(early), len(late)) >= least:
        old, new = fit(early), fit(late)
        is_used = np.asarray(early[:, 1:].any(axis=0) & late[:, 1:].any(axis=0))
        moved = [
            f"{name!r} from {amount(a)} to {amount(b)}"
            for name, a, b, used in zip(terms, old.round(3), new.round(3), is_used, strict=True)
            if used and abs(a - b) > 0.02 * max(abs(a), abs(b))
        ]
        if moved and min(misfits(early, new).mean(), misfits(late, old).mean()) >= 0.1:
            start, onset, last = steps[[0, cut, after + len(late) - 1]].astype(int).tolist()
            means = reward.mean(last=onset - 1), reward.mean(onset, last)
            sentence = f"At step {onset}, the weights of the reward change: {', '.join(moved)}."
            yield Found(
                kind, True, reward.metric, Change(start, onset, onset, last, *means), sentence
            )
            return
    yield NotChecked((kind,), "The reward is not a weighted sum of its terms.")
