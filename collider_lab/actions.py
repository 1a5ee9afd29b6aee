"""Parsing and validating an action. The lab decides whether it is allowed at this point."""

from collections.abc import Callable, Mapping
from typing import Any

from collider_lab.physics import BEAMS, CHANNELS, SPIN_SHAPES
from rollbook import find_json

Action = dict[str, Any]

NO_PARTICLE: Action = {"action_type": "submit_claim", "no_particle": True}
FALLBACK: Action = {"action_type": "scan_mass", "fallback": True}
"""Replaces an unparseable completion. A scan spends nothing and cannot end the search."""

FIELDS = {
    "configure_beam": ("energy_tev",),
    "select_channel": ("channel",),
    "collect_data": ("luminosity_fb",),
    "scan_mass": (),
    "fit_resonance": ("mass_gev",),
    "measure_spin": (),
    "submit_claim": ("mass_gev", "channel", "spin"),
}
_MAX_AMOUNT = 1e6


def _is_number(value: Any) -> bool:
    return isinstance(value, int | float) and not isinstance(value, bool)


def _amount(value: Any) -> float | None:
    return value if _is_number(value) and 0 < value < _MAX_AMOUNT else None


_READERS: dict[str, Callable[[Any], Any]] = {
    "energy_tev": lambda value: int(value) if _is_number(value) and value in BEAMS else None,
    "spin": lambda value: int(value) if _is_number(value) and value in SPIN_SHAPES else None,
    "channel": lambda value: value if isinstance(value, str) and value in CHANNELS else None,
    "luminosity_fb": _amount,
    "mass_gev": _amount,
}


def parse(completion: str) -> Action | None:
    return validate(find_json(completion, dict))


def validate(raw: Any) -> Action | None:
    """The action with only its own fields, or None if one of them is missing or invalid."""
    kind = raw.get("action_type") if isinstance(raw, Mapping) else None
    if not isinstance(kind, str) or kind not in FIELDS:
        return None
    if kind == "submit_claim" and raw.get("no_particle") is True:
        return dict(NO_PARTICLE)
    if kind == "fit_resonance" and raw.get("mass_gev") is None:
        return {"action_type": kind}
    fields = {name: _READERS[name](raw.get(name)) for name in FIELDS[kind]}
    return None if None in fields.values() else {"action_type": kind, **fields}


def is_fallback(raw: Any) -> bool:
    return isinstance(raw, Mapping) and raw.get("fallback") is True


def label(raw: Any) -> str:
    action = validate(raw)
    if action is None:
        return "(malformed)"
    if action == NO_PARTICLE:
        return "submit_claim no particle"
    words = [value if isinstance(value, str) else f"{value:g}" for value in action.values()]
    return " ".join([*words, "(fallback)"] if is_fallback(raw) else words)
