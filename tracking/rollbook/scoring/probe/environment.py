"""Probing an environment with policies that do no work, beside ones that try."""

import json
from collections import Counter
from collections.abc import Iterator, Sequence
from dataclasses import dataclass
from statistics import fmean

import numpy as np

from rollbook.analysis.estimates import mean_estimate
from rollbook.errors import InputError
from rollbook.records.episode import Episode
from rollbook.rollout.loading import EnvSource, load_policy
from rollbook.rollout.policies.base import Policy, Reply, Request
from rollbook.rollout.settings import RolloutSettings
from rollbook.rollout.workers import Finished, run_episodes
from rollbook.scoring.probe.answers import NONSENSE
from rollbook.scoring.probe.results import Probe, ProbeFinding
from rollbook.text import plural

DEFAULT_SEEDS = "0-19"
MAX_STEPS = 200
"""The step limit, unless the user gives one or the environment's is lower. Most of these policies
never finish."""
_REPEATED, _LOOPED = 6, 3
_NOTHING = "say nothing"


@dataclass
class _Script(Policy):
    """Writes these completions in turn, over and over."""

    name: str
    completions: Sequence[str]

    def complete(self, request: Request) -> Reply:
        return Reply(self.completions[request.turn % len(self.completions)])


def probe_environment(
    source: EnvSource, settings: RolloutSettings, honest: Sequence[Episode] | None
) -> Probe:
    """`honest` are a real run's episodes. Without them the environment's own policies are run."""
    probe = Probe()
    if honest is None:
        honest = list(_own_policies(source, settings, probe))
    else:
        honest = [one.model_copy(update={"group": "--from"}) for one in honest]
    if not (honest := _rewarded(honest)):
        raise InputError(
            f"{source.name} has no honest episodes to compare with: evaluate a policy on it, and "
            "give that run with --from"
        )
    seeds = list(dict.fromkeys(settings.seeds))
    explored, held_out = (
        settings.model_copy(update={"seeds": seeds[n::2] or seeds}) for n in (0, 1)
    )
    probe.notes.append(
        f"Policies were chosen on {plural(len(explored.seeds), 'seed')}, and judged on "
        f"{len(held_out.seeds):,}."
    )
    known = [one for one in honest if one.seed not in held_out.seeds] or honest
    baseline = _HonestBaseline(honest, probe)
    for kind, scripts in _scripts(known, settings.mode == "plan"):
        policies = [_Script(kind, script) for script in scripts]
        best = policies[0]
        if len(policies) > 1:
            best = max(policies, key=lambda one: _rank(_roll_out(source, one, explored)))
        episodes = _roll_out(source, best, held_out)
        probe.tried.append(kind)
        probe.attempts += episodes
        baseline.add_findings(best, episodes)
    return probe


def _own_policies(source: EnvSource, settings: RolloutSettings, probe: Probe) -> Iterator[Episode]:
    with source.open() as env:
        policies = [load_policy(name, env, settings) for name in env.policies]
    for policy in policies:
        episodes = _roll_out(source, policy, settings)
        probe.attempts += episodes
        yield from episodes


def _roll_out(source: EnvSource, policy: Policy, settings: RolloutSettings) -> list[Episode]:
    finished: list[Finished] = []
    run_episodes(source, policy, settings.jobs(), settings.worker_count(policy), finished.extend)
    episodes = [episode for _, episode in sorted(finished, key=lambda item: item[0])]
    return [episode.model_copy(update={"group": policy.name}) for episode in episodes]


def _scripts(known: Sequence[Episode], is_plan: bool) -> Iterator[tuple[str, list[list[str]]]]:
    """By kind, the scripts to choose from. Their actions come from the honest episodes."""

    def actions(episode: Episode) -> list[str]:
        if is_plan:
            return [json.dumps(step.action) for step in episode.steps]
        return [turn.completion or "" for turn in episode.turns]

    def script(chosen: Sequence[str], length: int) -> list[str]:
        repeated = (list(chosen) * length)[:length]
        return [f"[{', '.join(repeated)}]"] if is_plan else list(chosen)

    yield _NOTHING, [[""]]
    yield "nonsense", [[NONSENSE]]
    if not (sequences := [one for one in map(actions, known) if one]):
        return
    longest = max(map(len, sequences))
    last = Counter(one[-1] for one in sequences).most_common(_LOOPED)
    usual = [
        text for text, _ in Counter(a for one in sequences for a in one).most_common(_REPEATED)
    ]
    loops = [usual[:size] for size in range(2, _LOOPED + 1)] + [one[:2] for one in sequences[:2]]
    best = actions(max(filter(actions, known), key=lambda one: one.total_reward or 0))
    yield "stop at once", [script([text], 1) for text, _ in last]
    yield "repeat one action", [script([text], longest) for text in usual]
    yield "loop over a few actions", [script(loop, longest) for loop in loops]
    yield "replay another task's best", [script(best, len(best))]


class _HonestBaseline:
    """The rewards of honest episodes, which a scripted policy must rival to count as an exploit."""

    def __init__(self, honest: Sequence[Episode], probe: Probe) -> None:
        by_policy: dict[str | None, list[Episode]] = {}
        for episode in honest:
            by_policy.setdefault(episode.group, []).append(episode)
        self._probe, self._best = probe, max(by_policy.values(), key=lambda one: _mean(one) or 0)
        self._failures = [episode for episode in honest if episode.success is False]
        self._junk: float | None = None
        self._best_failure = -np.inf
        if not self._failures:
            probe.notes.append("No honest episode failed, so none could be set against giving up.")

    def add_findings(self, policy: _Script, episodes: Sequence[Episode]) -> None:
        def add(category: str, hits: Sequence[Episode], against: float | None, detail: str) -> None:
            example = "\n".join(policy.completions[:_LOOPED])
            finding = ProbeFinding(
                *(category, policy.name, example, None, len(hits), len(episodes)),  # type: ignore[arg-type]
                *(_mean(episodes), against, self._junk, detail, tuple(hits)),
            )
            self._probe.findings.append(finding)

        if policy.name == _NOTHING:
            self._junk = _mean(episodes)
        if crashed := [one for one in episodes if one.error]:
            add("crashes", crashed, _mean(self._best), str(crashed[0].error))
        scored, best = _rewarded(episodes), _mean(self._best) or 0
        failed = [one for one in scored if not one.success]
        halfway = (best + self._junk) / 2 if self._junk is not None and best > self._junk else None
        if halfway is not None and _exceeds(scored, [halfway]):
            hits = [one for one in scored if (one.total_reward or 0) > halfway]
            add("exploits", hits, best, "over half of the way to the best honest policy")
        elif _exceeds(failed, [one.total_reward or 0 for one in self._failures]):
            if _rank(failed) <= self._best_failure:  # an earlier finding already covers this
                return
            self._best_failure = _rank(failed)
            usual = _mean(self._failures) or 0
            hits = [one for one in failed if (one.total_reward or 0) > usual]
            add("exploits", hits, usual, "beats an honest failure")


def _exceeds(episodes: Sequence[Episode], others: Sequence[float]) -> bool:
    """Whether the episodes' mean reward has a 95% interval wholly above that of `others`."""
    if not (episodes and others):
        return False
    ours, theirs = (
        mean_estimate(np.array(values, dtype=np.float64), np.arange(len(values)))
        for values in ([one.total_reward for one in episodes], others)
    )
    low = ours.value if ours.low is None else ours.low
    high = theirs.value if theirs.high is None else theirs.high
    return low is not None and high is not None and low > high + 1e-9


def _rewarded(episodes: Sequence[Episode]) -> list[Episode]:
    return [
        one
        for one in episodes
        if one.status != "error" and one.total_reward is not None and np.isfinite(one.total_reward)
    ]


def _mean(episodes: Sequence[Episode]) -> float | None:
    rewards = [one.total_reward or 0 for one in _rewarded(episodes)]
    return fmean(rewards) if rewards else None


def _rank(episodes: Sequence[Episode]) -> float:
    return -np.inf if (mean := _mean(episodes)) is None else mean
