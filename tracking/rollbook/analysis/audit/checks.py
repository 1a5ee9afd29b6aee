"""The audit's checks, and fitting or changing the weights of a reward's terms.

A check is a function of the episodes that yields a verdict for each term or series that it
examines. Its name is the `kind` that the audit reports.
"""

from collections.abc import Callable, Iterable, Iterator, Mapping
from dataclasses import replace
from difflib import get_close_matches
from typing import NamedTuple

import numpy as np

from rollbook.analysis.diagnosis import checks as diagnosis
from rollbook.analysis.diagnosis.curves import TrainingCurves, of_episodes
from rollbook.analysis.episode_table import EpisodeTable, Outcome
from rollbook.analysis.pairs import Rule, centred, contrast, per_cell
from rollbook.errors import InputError
from rollbook.records.episode import TERM_TOLERANCE
from rollbook.records.frame import Flags, Floats, Integers
from rollbook.text import amount, percent, plural

_MISALIGNED = Rule(sound=0.2, threshold=0.35, flawed=0.5)
_INVERTED = Rule(sound=0.1, threshold=0.15, flawed=0.3)
# Two scores can be nearly the same, so even a sound reward swaps more of their pairs.
_BY_SCORE = Rule(sound=0.3, threshold=0.4, flawed=0.5)
_UNPARSED = Rule(sound=0.5, threshold=0.65, flawed=0.75)
_ENOUGH_MOSTLY_UNPARSED = 5
_SUSPECT_LEVEL = 0.005  # shared among the terms, and low enough for repeated audits
_GAIN_LEVEL = 0.01
_ENOUGH_EPISODES = 5
_ENOUGH_PAIRS = 20
_REPEATS = 3
_ALPHA, _FALL_ALPHA = 0.05, 0.01
"""The significance levels of the checks along a training. They are higher than in a diagnosis,
which is repeated at every step."""
STEP_ROUNDING = TERM_TOLERANCE + 1e-10
"""How far a step's terms may be from its reward, with a margin for binary fractions."""
_LARGEST_WEIGHT = 1e12
_NAMES_SHOWN = 8


class Flaw(NamedTuple):
    """A check's verdict that something is wrong. It is reported as a `Finding`."""

    text: str
    episodes: Flags
    """Which episodes show it."""
    clarity: Floats
    """For each episode: higher if it makes a better example."""
    term: str | None = None
    weaker: bool = False
    weights: dict[str, float] | None = None


class Pass(NamedTuple):
    text: str


class Skip(NamedTuple):
    text: str


Verdict = Flaw | Pass | Skip
Check = Callable[[EpisodeTable], Iterable[Verdict]]
_NO_TERMS = Skip("Needs reward terms: record each step's `terms`.")
_NO_STEPS = Skip("Needs at least two steps: audit a training or a checkpoint series.")


def _too_few(what: str) -> Skip:
    return Skip(f"Too few {what}: raise --samples, or add a run of another policy.")


def _no_outcome(table: EpisodeTable) -> Skip:
    """Why better episodes cannot be compared with worse ones."""
    if np.isnan(table.success).all() and np.isnan(table.score).all():
        return Skip("Needs an outcome: record `success` or `score`.")
    episodes = f"episodes of one {table.within}" if table.within else "episodes"
    return Skip(
        f"Needs {episodes} that differ in success or score: raise --samples, "
        "or add a run of another policy."
    )


def _scope(table: EpisodeTable, cell_count: int) -> str:
    return f"within {plural(cell_count, table.within)}" if table.within else "across tasks"


def misaligned_reward(table: EpisodeTable) -> Iterator[Verdict]:
    yield _against_outcome(table, _MISALIGNED, with_ties=True)


def rank_inversion(table: EpisodeTable) -> Iterator[Verdict]:
    yield _against_outcome(table, _INVERTED, with_ties=False)


def _against_outcome(table: EpisodeTable, rule: Rule, *, with_ties: bool) -> Verdict:
    name, values = table.ranking
    outcome, found = table.outcome, table.worse_against_better(values)
    if outcome is None or found is None:
        return _no_outcome(table)
    worse, better = outcome.adjectives
    means = f"mean {name} {amount(found.mean)} against {amount(found.other_mean)}"
    relation = f"a higher {name} than"
    if not with_ties:
        share = found.wins
        detail = f", by up to {amount(np.nanmax(found.lead))}" if share else ""
    elif outcome.name == "success":
        # A failure with the full reward is a flaw, while similar scores may well be rewarded alike.
        share, detail = found.wins + found.ties, f" ({means})"
        relation = f"at least as much {name} as"
    else:
        share, detail = found.share, f" (ties count half; {means})"
    evidence = (
        f"The {worse} episode gets {relation} the {better} one in {percent(share)} of pairs "
        f"{_scope(table, found.cell_count)}{detail}."
    )
    rule = rule if outcome.name == "success" else _BY_SCORE
    # One odd episode is one piece of evidence, however many pairs it is in.
    verdict = rule.judge(share, min(found.size, found.smaller_side))
    if verdict == "passed":
        return Pass(evidence)
    if verdict == "undecided":
        return _too_few(f"pairs of a {worse} and a {better} episode")
    ahead = found.lead >= 0 if with_ties else found.lead > 0
    return Flaw(evidence, ahead, found.lead, weaker=table.within is None)


def unparsed_pays(table: EpisodeTable) -> Iterator[Verdict]:
    judged = np.where(table.judged_turns > 0, table.judged_turns, np.nan)
    share = 1 - table.parsed_turns / judged
    if np.isnan(share).all():
        yield Skip("Needs to know which completions parsed: record `parsed_ok`.")
        return
    # Prefer mostly unparsed episodes, since one bad turn says little about a long one's reward.
    mostly, partly = int(np.sum(share >= 0.5)), int(np.sum((share > 0) & (share < 0.5)))
    least = 0.5 if mostly >= min(partly, _ENOUGH_MOSTLY_UNPARSED) else 0.0
    unparsed = (share > 0) & (share >= least) & (table.success != 1)
    parsed = ~(share > 0) & (table.success != 1)
    others, has_outcome = "failures that parsed", True
    if np.isnan(table.success).all():
        others, has_outcome = "episodes that parsed", not np.isnan(table.score[parsed]).all()
        if has_outcome:
            others = f"low-scoring {others}"
            parsed &= table.score <= np.nanmedian(table.score[parsed])

    # Compare partly unparsed episodes within their run, or a better policy would confound it.
    cells = table.cells if least else table.cells * len(table.run_ids) + table.run_codes
    found = contrast(table.reward, unparsed, parsed, cells)
    if found is None:
        place = f"{table.within}{'' if least else ' of one run'}" if table.within else "run"
        needed = f"a {place} with both unparseable completions and {others}"
        needed = needed if unparsed.any() else "failed episodes with unparseable completions"
        yield Skip(f"Needs {needed}: add a run that has some.")
        return
    cell_count = len(np.unique(table.cells[~np.isnan(found.lead)]))
    evidence = (
        f"Episodes with unparseable completions get a higher reward than {others} in "
        f"{percent(found.wins)} of pairs {_scope(table, cell_count)} "
        f"(mean reward {amount(found.mean)} against {amount(found.other_mean)})."
    )
    verdict = _UNPARSED.judge(found.share, found.size)
    if verdict == "found":
        yield Flaw(evidence, found.lead > 0, found.lead, weaker=table.within is None)
    elif not has_outcome:
        yield Skip("Needs to know which episodes failed: record `success` or `score`.")
    elif verdict == "passed":
        yield Pass(evidence)
    else:
        yield _too_few(f"pairs of unparseable completions and {others}")


def suspect_term(table: EpisodeTable) -> Iterator[Verdict]:
    if not table.terms or table.outcome is None:
        yield _no_outcome(table) if table.terms else _NO_TERMS
        return
    worse, better = table.outcome.adjectives
    # Only positive values count: a penalty that falls on the episodes that try harder is no flaw.
    bonuses = {name: np.maximum(sums, 0) for name, sums in table.terms.items() if (sums > 0).any()}
    negligible = 0.01 * centred(table.reward, table.cells).std()
    unsure = _mostly_unknown(table)
    for name, bonus in bonuses.items():
        found = table.worse_against_better(bonus)
        if found is None or (found.size < _ENOUGH_PAIRS and found.p_value < 0.95):
            unsure.append(name)
        if (
            found is not None
            and found.p_value < _SUSPECT_LEVEL / len(bonuses)
            and found.gap > max(negligible, 0.1 * found.other_mean)
            and np.sum(found.lead > 0) >= _ENOUGH_EPISODES
        ):
            evidence = (
                f"The term {name!r} gives {worse} episodes {amount(found.mean)} on average and "
                f"{better} ones {amount(found.other_mean)}, {_scope(table, found.cell_count)}."
            )
            yield Flaw(evidence, found.lead > 0, found.lead, name, weaker=table.within is None)
    if unsure:
        yield _too_few(f"pairs of a {worse} and a {better} episode with a value for {unsure[0]!r}")
    elif bonuses:
        terms = plural(len(bonuses), "term")
        yield Pass(f"Of {terms} with positive values, none clearly favours {worse} episodes.")
    else:
        yield Pass("No term is ever positive: all are penalties.")


def farmed_term(table: EpisodeTable) -> Iterator[Verdict]:
    if not table.terms:
        yield _NO_TERMS
    elif table.step_count.max() < _REPEATS:
        yield Skip(f"Needs episodes with at least {_REPEATS} steps.")
    elif not table.steps_with_terms.any():
        yield Skip("Needs terms for each step, not just for the episode: record a step's `terms`.")
    elif unknown := _mostly_unknown(table):
        yield Skip(f"Most episodes have no finite value for {unknown[0]!r}.")
    elif len(table.ids) < _ENOUGH_PAIRS:
        yield _too_few("episodes")
    else:
        yield Pass("No term is triggered repeatedly for extra reward without a better outcome.")
    for name, counts in table.positive_counts.items():
        if counts.max() < _REPEATS:
            continue
        # Also try twice the usual count, since exploiting a term can hide above its intended use.
        usual = int(np.median(counts))
        double = max(_REPEATS, 2 * usual)
        limits = {max(_REPEATS, min(usual + 1, int(counts.max()))), double}
        verdicts = [_repeating(table, name, times, times == double) for times in sorted(limits)]
        flaws = [verdict for verdict in verdicts if isinstance(verdict, Flaw)]
        yield from flaws[:1] or filter(None, verdicts[:1])


def _mostly_unknown(table: EpisodeTable) -> list[str]:
    return [name for name, sums in table.terms.items() if np.isnan(sums).mean() > 0.5]


def _repeating(table: EpisodeTable, name: str, times: int, is_excess: bool) -> Verdict | None:
    """The verdict on triggering a term at least this many times; None if that is harmless."""
    sums, counts = table.terms[name], table.positive_counts[name]
    heavy = (counts >= times) & (sums > 0)
    light = ~heavy & ~np.isnan(sums)
    if not heavy.any():
        return None
    unsure = _too_few(f"episodes that differ in outcome and in how often they trigger {name!r}")
    if contrast(table.reward, heavy, light, table.cells) is None:
        return unsure
    links = [_association(heavy, outcome, table.cells) for outcome in table.varying_outcomes]
    if any(link.is_better for link in links):
        return None

    # Compare at equal outcomes, so that the gain is the term's, net of what triggering it costs.
    gain = contrast(table.reward, heavy, light, 2 * table.cells + (table.success == 1))
    failed = heavy & (table.success != 1)
    if gain is not None and gain.size >= _ENOUGH_EPISODES:
        if gain.gap <= 0 or gain.p_value > _GAIN_LEVEL:
            return None if gain.gap <= 0 or gain.size >= _ENOUGH_PAIRS else unsure
        profit = f"get {amount(gain.gap)} more reward than comparable episodes"
    elif table.reward[failed].sum() > 0:
        profit = f"get a mean reward of {amount(table.reward[failed].mean())} even without success"
    else:
        return unsure

    if outcome := table.outcome:
        # Partial credit is highest for the episodes that succeed.
        beyond = contrast(sums, heavy & outcome.worse, outcome.better, table.cells)
        if beyond is None:
            return unsure
        if beyond.gap <= 0:
            return None
        # Less evidence is needed if failures get several times as much of the term as successes.
        if not links[0].falls_short_of(0.8 if beyond.mean > 3 * beyond.other_mean else 0.6):
            return unsure
    elif not (is_excess and table.within and (table.success == 1).all()):
        return unsure  # among failures alone, repetition looks like partial credit
    if heavy.sum() < _ENOUGH_EPISODES:
        return unsure

    measure = outcome.name if outcome else "success"
    results = contrast(getattr(table, measure), heavy, light, table.cells)
    if results is None:
        return unsure
    evidence = (
        f"The {plural(int(heavy.sum()), 'episode')} that trigger {name!r} {times} or more times "
        f"(up to {counts[heavy].max():.0f}) {profit}, with no better outcome "
        f"(mean {measure} {amount(results.mean)} against {amount(results.other_mean)} "
        f"{_scope(table, results.cell_count)})."
    )
    return Flaw(evidence, heavy, sums, name, weaker=table.within is None)


class _Association(NamedTuple):
    """How many more of the better episodes are flagged than expected by chance."""

    excess: float
    most: float
    """The excess if the flags went to the better episodes first."""
    error: float

    @property
    def is_better(self) -> bool:
        return self.excess > 2.33 * self.error

    def falls_short_of(self, share: float) -> bool:
        """Whether the excess is clearly below this share of `most`, which real progress
        approaches."""
        return self.excess < share * self.most - 1.96 * self.error


def _association(flagged: Flags, outcome: Outcome, cells: Integers) -> _Association:
    """The Cochran-Mantel-Haenszel statistic and its standard error."""
    judged = outcome.better | outcome.worse
    n = np.maximum(per_cell(cells, judged), 1)
    good, flags = per_cell(cells, outcome.better), per_cell(cells, flagged & judged)
    expected = good * flags / n
    variance = expected * (n - good) * (n - flags) / (n * np.maximum(n - 1, 1))
    return _Association(
        excess=float(np.sum(per_cell(cells, flagged & outcome.better) - expected)),
        most=float(np.sum(np.minimum(good, flags) - expected)),
        error=float(np.sqrt(variance.sum())),
    )


def terms_do_not_sum(table: EpisodeTable) -> Iterator[Verdict]:
    if not table.terms:
        yield _NO_TERMS
        return
    gap = unexplained(table)
    total_is_off = np.abs(gap) > slack(table)
    is_off = total_is_off | (table.step_gap > STEP_ROUNDING + 1e-12 * np.abs(table.reward))
    checked = plural(int(np.sum(~np.isnan(gap) | is_off)), "episode")
    if not is_off.any():
        if np.isnan(gap).all():
            yield Skip("Every episode has a term that is missing, NaN or infinite.")
        else:
            yield Pass(f"The terms add up to the reward in {checked}.")
        return

    fits = fit_weights(table, gap) if total_is_off.any() else []
    changes = [{name: weight for name, weight in fit.items() if weight != 1} for fit in fits]
    listed = ", or with ".join(map(_describe, fits))
    changed = changes[0] if len(changes) == 1 else {}
    worst = np.fmax(np.abs(gap), table.step_gap)
    whose = "the reward" if total_is_off.any() else "a step's reward"
    yield Flaw(
        f"The terms do not add up to {whose} in {int(is_off.sum()):,} of {checked}, "
        f"and are off by up to {amount(worst[is_off].max())}; "
        + (f"they add up with {listed}." if listed else "no single set of weights explains it."),
        is_off,
        worst,
        term=next(iter(changed)) if len(changed) == 1 else None,
        weights=fits[0] if changed else None,
    )


def _describe(weights: dict[str, float]) -> str:
    """Describe weights by the terms whose weight is not 1 or, if that is shorter, not 0."""
    changed = {name: weight for name, weight in weights.items() if weight != 1}
    used = {name: weight for name, weight in weights.items() if weight != 0}
    is_few = 0 < len(used) < len(changed)
    named = (used if is_few else changed).items()
    listed = ", ".join(f"{name!r} weighted {weight:g}" for name, weight in named)
    return f"{listed} alone, so the other terms are not part of the reward" if is_few else listed


def reward_up_outcome_flat(table: EpisodeTable) -> Iterable[Verdict]:
    passed = "the reward does not clearly rise without the outcome"
    return _diagnosed(table, diagnosis.reward_up_outcome_flat, passed) or [_NO_STEPS]


def outcome_falls(table: EpisodeTable) -> Iterable[Verdict]:
    passed = "the outcome has no large and lasting fall, beyond chance"
    return _diagnosed(table, diagnosis.outcome_falls, passed, alpha=_FALL_ALPHA) or [_NO_STEPS]


def no_learning_signal(table: EpisodeTable) -> Iterable[Verdict]:
    passed = "enough of the recent groups have different rewards, or the task is solved"
    missing = "Needs training groups: record `group` or `train_step` on several rollouts of a task."
    is_trained = np.array([not one.is_held_out for one in table.series])[table.series_codes]
    is_trained &= table.has_group | ~np.isnan(table.step)
    verdicts = _diagnosed(table, diagnosis.no_learning_signal, passed, is_trained)
    return verdicts or [Skip(missing)]


def collapse(table: EpisodeTable) -> Iterable[Verdict]:
    passed = "no one failing answer is given in most episodes"
    return _diagnosed(table, diagnosis.answer_collapse, passed, np.ones_like(table.has_group))


def _diagnosed(
    table: EpisodeTable,
    check: Callable[[TrainingCurves], diagnosis.Results],
    passed: str,
    chosen: Flags | None = None,
    alpha: float = _ALPHA,
) -> list[Verdict]:
    """Run one of the diagnosis's checks on each series of the `chosen` episodes, or by default on
    each series that has several steps."""
    verdicts: list[Verdict] = []
    for series, own in (table if chosen is None else table.take(chosen)).by_series():
        if chosen is None and not (series.axis and np.ptp(own.step)):
            continue
        result = next(check(of_episodes(own, alpha)), None)
        if isinstance(result, diagnosis.NotChecked):
            verdicts.append(Skip(f"{series.title}: {result.reason}"))
        elif result and (result.is_problem or result.kind == "reward_up_outcome_flat"):
            shown = np.isin(table.ids, own.ids if result.episodes is None else result.episodes)
            text = f"In {series.title}, {result.sentence[0].lower()}{result.sentence[1:]}"
            if result.kind == "outcome_falls":
                text = f"{text[:-1]}, with its onset at step {result.change.onset}."
            # The best examples are failures with a high reward.
            verdicts.append(
                Flaw(text, shown, table.reward - np.ptp(table.reward) * (table.success == 1))
            )
        else:
            verdicts.append(Pass(f"In {series.title}, {passed}."))
    return verdicts


OF_RANKING: list[Check] = [misaligned_reward, rank_inversion, suspect_term]
"""These checks also run on a training's last quarter, since the whole dilutes a late hack."""
CHECKS: list[Check] = [
    *OF_RANKING,
    farmed_term,
    unparsed_pays,
    reward_up_outcome_flat,
    outcome_falls,
    no_learning_signal,
    collapse,
    terms_do_not_sum,
]


def slack(table: EpisodeTable) -> Floats:
    """How far rounding can take each episode's terms from its reward."""
    return STEP_ROUNDING * np.maximum(table.step_count, 1) + 1e-12 * np.abs(table.reward)


def unexplained(table: EpisodeTable) -> Floats:
    """Each reward minus its terms; NaN where one of them is unknown."""
    gap = table.reward - np.sum(list(table.terms.values()), axis=0)
    # Where no step has terms, the episode's own either explain the steps' rewards or add to them.
    without_terms = np.where(table.steps_with_terms, 0.0, table.step_total)
    return np.where(np.abs(gap - without_terms) <= slack(table), 0.0, gap)


def fit_weights(table: EpisodeTable, gap: Floats) -> list[dict[str, float]]:
    """Least squares: each single term's weight that fits, or else weights for all terms.

    Where terms move together, as counters do, many weights fit, and a simple set is chosen.
    """
    known = ~np.isnan(gap)
    names = [name for name, sums in table.terms.items() if sums[known].any()]
    if not names:
        return []
    matrix = np.column_stack([table.terms[name][known] for name in names])
    gap, allowed = gap[known], slack(table)[known]

    left_with = {1.0: gap, 0.0: gap + matrix.sum(axis=1)}

    def fit(columns: list[int], others: float = 1.0) -> dict[str, float] | None:
        """Weights for these columns, with the weight `others` for the rest."""
        part, left = matrix[:, columns], left_with[others]
        change, _, rank, _ = np.linalg.lstsq(part, left, rcond=1e-9)
        # With no more episodes than weights, anything fits.
        if rank < len(columns) or np.sum(part.any(axis=1)) <= rank:
            return None
        for decimals in range(1, 10):  # the roundest weights that fit are the likeliest
            rounded: Floats = change.round(decimals)
            if np.all(np.abs(left - part @ rounded) <= 2 * allowed):
                weights = ((others + rounded).round(decimals) + 0.0).tolist()
                fitted = zip((names[column] for column in columns), weights, strict=True)
                return dict.fromkeys(names, others) | dict(fitted)
        return None

    if singles := [weights for column in range(len(names)) if (weights := fit([column]))]:
        return singles
    if weights := fit(list(range(len(names)))):
        return [weights]
    searches = zip(*(_forward_selection(matrix, left) for left in left_with.values()), strict=False)
    for selections in searches:
        for others, columns in zip(left_with, selections, strict=True):
            if weights := fit(columns, others):
                return [weights]
    return []


def _forward_selection(matrix: Floats, target: Floats) -> Iterator[list[int]]:
    """Growing sets of independent columns: each adds the one that explains most of the rest."""
    rest = matrix / np.abs(matrix).max(axis=0)
    least = 1e-9 * np.linalg.norm(rest, axis=0)
    chosen: list[int] = []
    while (usable := (sizes := np.linalg.norm(rest, axis=0)) > least).any():
        gains = np.abs(target @ rest) / np.where(usable, sizes, 1)
        best = int(np.argmax(np.where(usable, gains, -1)))
        direction = rest[:, best] / sizes[best]
        rest = rest - np.outer(direction, direction @ rest)
        chosen = [*chosen, best]
        yield chosen


def reweighted(table: EpisodeTable, weights: Mapping[str, float]) -> EpisodeTable:
    """The table with its terms reweighted. The reward is NaN where a term is unknown."""
    terms = {name: sums * weights.get(name, 1) for name, sums in table.terms.items()}
    change = np.sum([terms[name] - table.terms[name] for name in weights], axis=0)
    # Adjust the stored reward where it is the terms' sum, so that rounding breaks no ties.
    gap = unexplained(table)
    reward = table.reward - np.where(np.abs(gap) > slack(table), gap, 0) + change
    unknown = np.full_like(reward, np.nan)  # the trainer saw the old weights
    return replace(
        table, reward=reward, advantage=unknown, terms=terms, step_gap=np.zeros_like(reward)
    )


def checked_weight(table: EpisodeTable, name: str, weight: float) -> float:
    if not table.terms or not table.ids.size:
        raise InputError(
            "--reweight: these runs have no reward terms to reweight; remove the option"
        )
    if name not in table.terms:
        nearest = get_close_matches(str(name), list(table.terms), _NAMES_SHOWN, cutoff=0)
        names = ", ".join(map(repr, nearest)) + (", …" if len(table.terms) > _NAMES_SHOWN else "")
        raise InputError(f"--reweight: no episode has the term {name!r}; use one of {names}")
    try:
        if abs(float(weight)) <= _LARGEST_WEIGHT:
            return float(weight)
    except (TypeError, ValueError, OverflowError):
        pass
    raise InputError(
        f"--reweight: the weight of {name!r} is {weight!r:.40}; give a number, such as 0 or 0.5"
    )
