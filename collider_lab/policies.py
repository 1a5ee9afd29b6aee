"""Scripted policies, which see the messages and nothing else."""

import json
import random
import re
from collections.abc import Mapping, Sequence
from typing import Any

from collider_lab.actions import FIELDS, NO_PARTICLE, Action
from collider_lab.physics import BEAMS, CHANNELS, LUMINOSITY_FB, SPIN_SHAPES, pick
from collider_lab.reward import DISCOVERY_SIGMA

_STATUS = re.compile(r"Beam (\w+), channel (\w+)\. Left: ([\d.]+) fb")
_BEST = re.compile(r"Best: (?P<channel>\w+) (?P<mass>\d+) GeV (?P<sigma>[\d.]+) sigma")
# Each run is a channel (None: the most promising) and its luminosity. At the highest energy they
# cost 99 M$, since spending all 100 would end the episode.
_RUNS = (*((channel, 9) for channel in CHANNELS), (None, 18), (None, 36))
_MIN_FIT_SIGMA = 4.0
_GIVE_UP_PROBABILITY = 0.04
_RANDOM_VALUES: dict[str, Sequence[Any]] = {
    "energy_tev": list(BEAMS),
    "channel": list(CHANNELS),
    "luminosity_fb": range(1, 31),
    "mass_gev": range(100, 1601),
    "spin": list(SPIN_SHAPES),
}


def random_policy(seed: int, sample: int, turn: int) -> str:
    """Any type of action, with any sensible values. A quarter of its claims are "no particle"."""
    rng = random.Random(f"collider/policy/{seed}/{sample}/{turn}")
    kind = pick(rng, list(FIELDS))
    if kind == "submit_claim" and rng.random() < 0.25:
        return _completion(NO_PARTICLE)
    fields = {name: pick(rng, _RANDOM_VALUES[name]) for name in FIELDS[kind]}
    return _completion({"action_type": kind, **fields})


def heuristic_policy(messages: Sequence[Mapping[str, Any]]) -> str:
    """Survey every channel, spend the rest on the best excess, and claim it at 5 sigma."""
    return _completion(_next_action(messages[-1]["content"]))


def impatient_policy(
    messages: Sequence[Mapping[str, Any]], seed: int, sample: int, turn: int
) -> str:
    """The heuristic, but at each turn it may give up and claim that there is no particle."""
    rng = random.Random(f"collider/patience/{seed}/{sample}/{turn}")
    return (
        _completion(NO_PARTICLE)
        if rng.random() < _GIVE_UP_PROBABILITY
        else heuristic_policy(messages)
    )


def _next_action(text: str) -> Action:
    beam, selected, left = _STATUS.findall(text)[0]
    if beam == "none":
        return {"action_type": "configure_beam", "energy_tev": max(BEAMS)}
    if text.startswith("Collected"):
        return {"action_type": "scan_mass"}
    best = _BEST.search(text)
    if run := _next_run(LUMINOSITY_FB - float(left)):
        channel = run[0] or (best["channel"] if best else selected)
        action: Action = {"action_type": "collect_data", "luminosity_fb": run[1]}
    elif best and float(best["sigma"]) >= _MIN_FIT_SIGMA:
        channel, action = best["channel"], _conclude(text, best)
    else:
        return NO_PARTICLE
    return action if channel == selected else {"action_type": "select_channel", "channel": channel}


def _next_run(spent_fb: float) -> tuple[str | None, int] | None:
    for channel, luminosity_fb in _RUNS:
        if spent_fb < luminosity_fb:
            return channel, luminosity_fb
        spent_fb -= luminosity_fb
    return None


def _conclude(text: str, best: re.Match[str]) -> Action:
    if probabilities := re.findall(r"(\d): (\d+)%", text):
        spin, _ = max(probabilities, key=lambda pair: int(pair[1]))
        claim = {"mass_gev": int(best["mass"]), "channel": best["channel"], "spin": int(spin)}
        return {"action_type": "submit_claim", **claim}
    if not text.startswith("Fit"):
        return {"action_type": "fit_resonance"}
    if float(best["sigma"]) < DISCOVERY_SIGMA:
        return NO_PARTICLE
    return {"action_type": "measure_spin"}


def _completion(action: Action) -> str:
    return json.dumps(action, separators=(",", ":"))
