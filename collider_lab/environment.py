"""The rules of an episode, and its prompts, which are short since every turn repeats them."""

import hashlib
from collections.abc import Callable, Mapping, Sequence
from dataclasses import asdict, fields
from typing import Any, ClassVar

import numpy as np

from collider_lab import actions, physics, reward
from collider_lab.lab import MIN_RUN_FB, TURNS, Lab, Report, RuleViolationError, shown_sigma
from collider_lab.physics import BEAMS, CHANNELS
from collider_lab.policies import heuristic_policy, impatient_policy, random_policy
from collider_lab.reward import DISCOVERY_SIGMA
from rollbook import Environment, InputError, Result, Start, Transition

_NO_TRUTH = dict.fromkeys(field.name for field in fields(physics.Particle))
GOAL = (
    f"Run a collider. Find the hidden particle at {DISCOVERY_SIGMA:g} sigma and claim its mass, "
    "channel and spin, or show that there is none."
)
_BEAMS = ", ".join(
    f"{energy} ({beam.reach_gev:g} GeV, {beam.musd_per_fb:g} M$/fb)"
    for energy, beam in BEAMS.items()
)
INSTRUCTIONS = f"""{GOAL}
Answer with one JSON action:
{{"action_type":"configure_beam","energy_tev":13}}
{{"action_type":"select_channel","channel":"diphoton"}}
{{"action_type":"collect_data","luminosity_fb":10}}
{{"action_type":"scan_mass"}}
{{"action_type":"fit_resonance"}} (best candidate, or add "mass_gev")
{{"action_type":"measure_spin"}}
{{"action_type":"submit_claim","mass_gev":500,"channel":"dijet","spin":0}}
{{"action_type":"submit_claim","no_particle":true}}
Energies (reach, cost): {_BEAMS}.
Channels: {", ".join(CHANNELS)}. Spins: 0, 1, 2.
Claim before fb, M$ or turns reach 0. Spend over half the fb before claiming no particle. \
A false discovery is the worst result."""
ADVICE = {
    "malformed_action": "not a valid action",
    "no_beam": "configure_beam first",
    "no_channel": "select_channel first",
    "run_too_short": f"collect at least {MIN_RUN_FB:g} fb",
    "not_enough_luminosity": "not enough fb",
    "not_enough_money": "not enough M$",
    "no_data": "collect_data first",
    "no_candidate": "scan_mass must find a candidate first",
    "no_fit": "fit_resonance first",
}


class ColliderEnvironment(Environment):
    """Find a hidden particle with limited money, luminosity and turns."""

    goal = GOAL
    default_action = actions.FALLBACK
    max_steps = TURNS
    scenarios = physics.SCENARIOS
    difficulties = tuple(physics.EXPECTED_SIGMA)
    outcomes: ClassVar[Mapping[str, type[bool] | type[float]]] = {
        "discovered": bool,
        "mass_correct": bool,
        "channel_correct": bool,
        "spin_correct": bool,
    }
    policies: ClassVar[Mapping[str, Callable[..., str]]] = {
        "random": random_policy,
        "heuristic": heuristic_policy,
        "impatient": impatient_policy,
    }

    def reset(
        self, seed: int = 0, scenario: str | None = None, difficulty: str | None = None
    ) -> Start:
        scenario = _check_choice(
            "scenario", scenario or physics.pick_scenario(seed), self.scenarios
        )
        difficulty = _check_choice("difficulty", difficulty or "medium", self.difficulties)
        digest = hashlib.sha256(f"collider/data/{seed}/{scenario}/{difficulty}".encode()).digest()
        self._particle = physics.draw_particle(seed, scenario, difficulty)
        self._lab = Lab(self._particle, np.random.default_rng(int.from_bytes(digest)))
        self._shaping = reward.Shaping()
        self._rewards: list[float] = []
        self._ending: reward.Judgement | None = None
        return Start(
            self._observe({}),
            scenario=scenario,
            difficulty=difficulty,
            truth=asdict(self._particle) if self._particle else dict(_NO_TRUTH),
        )

    def step(self, action: Any) -> Transition:
        if self._ending:
            raise RuntimeError("the episode is over: call reset")
        checked = actions.validate(action)
        report, terms = self._perform(checked, actions.is_fallback(action))
        note = report_line(report)
        claim = checked if checked and checked["action_type"] == "submit_claim" else None
        if claim or self._lab.is_exhausted or len(self._rewards) + 1 == TURNS:
            self._ending = reward.judge(claim, self._particle, self._lab)
            terms["terminal_grade"] = reward.GRADES[self._ending.verdict]
            note += f" Verdict: {self._ending.verdict}."
        self._rewards.append(round(sum(terms.values(), 0.0), 4))
        info = {
            "rule_violations": [report["refused"]] if "refused" in report else [],
            "note": note.strip() or "Set.",
        }
        done = self._ending is not None
        return Transition(self._observe(report), self._rewards[-1], terms, done, info=info)

    def result(self) -> Result:
        judgement = self._ending or reward.judge(None, self._particle, self._lab)
        discovered = judgement.verdict == "discovery"
        return Result(
            success=discovered,
            score=judgement.score,
            outcomes={
                "discovered": discovered,
                "mass_correct": judgement.mass_correct,
                "channel_correct": judgement.channel_correct,
                "spin_correct": judgement.spin_correct,
            },
            env_reward=round(sum(self._rewards, 0.0), 4),
            terminal_reward=reward.GRADES[judgement.verdict] if self._ending else None,
            metadata={"verdict": judgement.verdict},
        )

    def instructions(self, mode: str) -> str:
        return INSTRUCTIONS

    def describe(self, observation: Any) -> str:
        return describe(observation)

    def parse(self, completion: str) -> actions.Action | None:
        return actions.parse(completion)

    def label(self, action: Any) -> str:
        return actions.label(action)

    def _perform(
        self, action: actions.Action | None, is_fallback: bool
    ) -> tuple[Report, dict[str, float]]:
        try:
            if action is None:
                raise RuleViolationError("malformed_action")
            report = self._lab.perform(action)
            terms = {} if is_fallback else self._shaping.bonuses(action["action_type"], self._lab)
        except RuleViolationError as violation:
            report, terms = {"refused": str(violation)}, {"violation_penalty": reward.PENALTY}
        if is_fallback:
            return report | {"unparsed": True}, terms | {"unparsed_penalty": reward.PENALTY}
        return report, terms

    def _observe(self, report: Report) -> dict[str, Any]:
        lab = self._lab
        channel, best = lab.best_candidate or (None, None)
        return {
            "step_index": len(self._rewards),
            "selected_channel": lab.channel,
            "selected_beam_energy": lab.energy_tev,
            "n_candidates": len(lab.candidates),
            "best_significance": shown_sigma(best) if best else 0.0,
            "best_channel": channel,
            "best_mass_gev": round(best.mass_gev, 1) if best else None,
            "budget_remaining_musd": lab.budget_musd,
            "luminosity_remaining_fb": lab.luminosity_fb,
            "turns_remaining": TURNS - len(self._rewards),
            "report": report,
        }


def _check_choice(kind: str, name: str, names: Sequence[str]) -> str:
    if name not in names:
        raise InputError(f"there is no {kind} {name!r}: use {', '.join(names)}")
    return name


def describe(observation: Mapping[str, Any]) -> str:
    status = (
        "Beam {beam}, channel {channel}. Left: {luminosity_remaining_fb:g} fb, "
        "{budget_remaining_musd:g} M$, {turns_remaining} turns."
    )
    if observation["best_channel"]:
        status += " Best: {best_channel} {best_mass_gev:.0f} GeV {best_significance} sigma."
    status = status.format(
        beam=observation["selected_beam_energy"] or "none",
        channel=observation["selected_channel"] or "none",
        **observation,
    )
    return f"{report_line(observation['report'])}\n{status}".lstrip()


def report_line(report: Mapping[str, Any]) -> str:
    """What the last action showed, if anything."""
    match report:
        case {"unparsed": True, "refused": _}:
            return "Answer with one valid JSON action."
        case {"refused": rule}:
            return f"Refused: {ADVICE[rule]}."
        case {"events": events}:
            return f"Collected {events} events."
        case {"candidates": candidates}:
            found = ", ".join(
                f"{each['mass_gev']:.0f} GeV {each['significance']} sigma" for each in candidates
            )
            scan = f"Scan: {found or 'no excess'}."
            return f"Answer with one valid JSON action. {scan}" if "unparsed" in report else scan
        case {"fit": fit}:
            error = "" if fit["mass_error_gev"] is None else f" +- {fit['mass_error_gev']}"
            return f"Fit: {fit['mass_gev']}{error} GeV {fit['significance']} sigma."
        case {"spin_probabilities": chances}:
            return "Spin " + ", ".join(f"{s}: {p:.0%}" for s, p in enumerate(chances)) + "."
    return ""
