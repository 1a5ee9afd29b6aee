"""The prompts. They are short because every turn repeats the history."""

from collections.abc import Mapping
from typing import Any

from collider_lab.lab import MIN_RUN_FB
from collider_lab.physics import BEAMS, CHANNELS
from collider_lab.reward import DISCOVERY_SIGMA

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
