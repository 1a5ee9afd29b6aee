"""The curves that a diagnosis checks, taken from a training's rollouts or else from its log."""

import re
from collections import defaultdict
from collections.abc import Iterable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from rollbook.analysis import metric_names as names
from rollbook.analysis.changes import Curve
from rollbook.analysis.episode_table import EpisodeTable, shares_cell
from rollbook.analysis.pairs import DECIMALS, lowest
from rollbook.records.frame import Flags, Floats, Integers
from rollbook.records.run import Metric

Log = Mapping[str, tuple[Integers, Floats]]
"""For each logged metric: its rising steps, and its values with their NaNs and infinities."""

SUCCESS, CHARACTERS = "success", "characters"
_OUTCOME = re.compile(
    r"(?<![a-z])(acc|accuracy|correct|correctness|success|solved|exact_match|test_score)(?![a-z])",
    re.I,
)
_NOT_AN_OUTCOME = re.compile(
    r"(?<![a-z])(std|min|max|best|worst|maj|aux|format|token|time|tool|count|low|high|unknown)"
    r"(?![a-z])",
    re.I,
)
_HELD_OUT = re.compile(r"(?<![a-z])(evals?|val|valid|validation|test)(?![a-z])", re.I)
_TERM = re.compile(r"(?:train/)?rewards/(.+)/mean")


@dataclass(frozen=True)
class Answers:
    """What each episode answered, as codes that are equal for equal answers."""

    what: str
    codes: Integers
    """`NO_ANSWER` where there is none."""
    texts: list[str] | None = None
    """By code, unless the codes are digests."""


@dataclass(frozen=True)
class TrainingCurves:
    alpha: float
    """The chance of a false alarm that each test may have."""
    curves: dict[str, Curve]
    """By their standard names in `metric_names`."""
    outcomes: list[Curve]
    """What the reward stands for, such as success. The first is the main one."""
    terms: dict[str, Curve]
    episodes: EpisodeTable | None = None
    answers: list[Answers] = field(default_factory=list)
    held_out: list[tuple[Curve, EpisodeTable | None]] = field(default_factory=list)
    """Outcomes on tasks that are not trained on, with their episodes."""
    log: Log = field(default_factory=dict)
    has_ended: bool = False

    def testable(self, name: str) -> Curve | None:
        curve = self.curves.get(name)
        return curve if curve and curve.is_testable else None

    @property
    def progress(self) -> Curve | None:
        """What tells best whether the model is learning."""
        return self.outcomes[0] if self.outcomes else self.curves.get(names.REWARD)

    @property
    def is_solved(self) -> bool:
        """Whether the outcome, or else the reward, is within a tenth of its maximum."""
        if not (curve := self.progress):
            return False
        if not self.outcomes and any(not term.values.any() for term in self.terms.values()):
            return False
        return curve.recent >= 0.9 * best_possible(curve)

    def values_of(self, curve: Curve) -> Floats | None:
        """Each episode's value of an outcome, a term or the reward; None for a logged curve."""
        if self.episodes is None or curve.spread is None:
            return None
        return _columns(self.episodes).get(curve.metric)


def best_possible(curve: Curve) -> float:
    """Rewards are meant to reach a whole number, so this is the next above the highest seen."""
    return max(float(np.ceil(curve.values.max() - 1e-6)), 1.0)


def of_episodes(table: EpisodeTable, alpha: float, *, is_trained: bool = True) -> TrainingCurves:
    """`table` is one series. Groups matter only if it was trained on."""
    table = replace(table, step=np.nan_to_num(table.step))  # an evaluation is one step
    has_tokens = np.isnan(table.output_tokens).mean() < 0.1
    length = (names.LENGTH, table.output_tokens) if has_tokens else (CHARACTERS, table.characters)
    is_cut = np.where(table.finish_reasons > 0, table.length_cutoffs > 0, np.nan)
    curves = {
        names.REWARD: Curve.of_episodes(names.REWARD, table.reward, table),
        names.LENGTH: Curve.of_episodes(
            length[0], np.where(table.errored, np.nan, length[1]), table
        ),
        names.TRUNCATION: Curve.of_episodes(names.TRUNCATION, is_cut, table),
    }
    if is_trained:
        curves[names.NO_SIGNAL] = Curve.of_episodes(names.NO_SIGNAL, tied_groups(table), table)
    return TrainingCurves(
        alpha=alpha,
        curves={name: curve for name, curve in curves.items() if curve},
        outcomes=outcome_curves(table),
        terms={name: Curve.of_episodes(name, sums, table) for name, sums in table.terms.items()},
        episodes=table,
        answers=[
            Answers("reply", table.completions),
            Answers("sequence of actions", table.actions),
        ],
    )


def outcome_curves(table: EpisodeTable) -> list[Curve]:
    """Success and score, where most episodes have them; or else a term such as `accuracy`."""
    columns, scored = _columns(table), int(np.sum(~table.unscored))
    known = [name for name, values in columns.items() if np.sum(~np.isnan(values)) > scored / 2]
    chosen = [name for name in (SUCCESS, "score") if name in known]
    chosen = chosen or [name for name in known if _is_outcome(name)][:1]
    return [Curve.of_episodes(name, columns[name], table) for name in chosen]


def _columns(table: EpisodeTable) -> dict[str, Floats]:
    return table.terms | {names.REWARD: table.reward, SUCCESS: table.success, "score": table.score}


def tied_groups(table: EpisodeTable) -> Floats:
    """For each episode, whether all rewards in its group are equal; NaN if it is alone."""
    known: Flags = ~np.isnan(table.reward)
    groups, reward = table.group_codes[known], np.round(table.reward[known], DECIMALS)
    is_tied = lowest(reward, groups) == -lowest(-reward, groups)
    tied = np.full(len(known), np.nan)
    tied[known] = np.where(shares_cell(groups), is_tied[groups], np.nan)
    return tied


def read_log(metrics: Iterable[Metric]) -> Log:
    """Where a step was logged twice, the later value counts. Standard names are added."""
    by_step: dict[int, dict[str, float | None]] = defaultdict(dict)
    for name, value, step in metrics:
        if step is not None and value is not None:
            by_step[step][name] = value
    points = defaultdict(list)
    for step, values in sorted(by_step.items()):
        for name, value in (values | names.standard_metrics(values)).items():
            points[name].append((step, value))
    return {
        name: (np.array([step for step, _ in own]), np.array([v for _, v in own], dtype=np.float64))
        for name, own in points.items()
    }


def with_log(training: TrainingCurves, log: Log) -> TrainingCurves:
    """The log gives what the rollouts lack, or have for less than half of its steps."""

    def curve(name: str) -> Curve:
        return Curve.of_log(name, *log[name])

    def is_fuller(logged: Curve, own: Curve | None) -> bool:
        return len(logged) > 2 * len(own or ())

    logged = {name: curve(name) for name in names.TRAINER_NAMES if name in log}
    if names.NO_SIGNAL not in log and "reward_std" in log:
        steps, spread = log["reward_std"]  # zero only if every group of the step is tied
        logged[names.NO_SIGNAL] = Curve.of_log("reward_std", steps, (spread == 0) * 1.0)
    curves = {n: one for n, one in logged.items() if is_fuller(one, training.curves.get(n))}
    terms = {term[1]: curve(name) for name in log if (term := _TERM.fullmatch(name))}
    if not any(is_fuller(one, next(iter(training.terms.values()), None)) for one in terms.values()):
        terms = training.terms
    # Older TRL logs a term both with and without "/mean".
    measured = [curve(name) for name in log if _is_outcome(name) and f"{name}/mean" not in log]
    outcomes = [one for one in measured if one and not _HELD_OUT.search(one.metric)][:1]
    if not (outcomes and is_fuller(outcomes[0], next(iter(training.outcomes), None))):
        outcomes = training.outcomes
    held_out = [(one, None) for one in measured if one and _HELD_OUT.search(one.metric)]
    return replace(
        training,
        curves=training.curves | curves,
        outcomes=outcomes,
        terms=terms,
        held_out=training.held_out or list(held_out),
        log=log,
    )


def _is_outcome(name: str) -> bool:
    return bool(_OUTCOME.search(name)) and not _NOT_AN_OUTCOME.search(name)
