"""Small bonuses that are each paid once, small penalties, and a grade that outweighs them all."""

from collider_lab.claims import DISCOVERY_SIGMA, Verdict
from collider_lab.lab import Lab

# Honest failures share one grade, so that giving up at once never beats searching.
GRADES: dict[Verdict, float] = {
    "discovery": 10.0,
    "wrong_spin": 6.0,
    "weak_evidence": 3.0,
    "missed": -3.0,
    "hasty": -3.0,
    "no_claim": -3.0,
    "false_discovery": -10.0,
}
PENALTY = -0.04
BONUSES = {
    "configure_beam": ("beam_bonus", 0.05),
    "select_channel": ("channel_bonus", 0.05),
    "collect_data": ("data_bonus", 0.05),
    "scan_mass": ("scan_bonus", 0.05),
    "fit_resonance": ("fit_bonus", 0.15),
    "measure_spin": ("spin_bonus", 0.15),
}
EVIDENCE_BONUS = 0.2
_PER_CHANNEL = ("collect_data", "scan_mass")


class Shaping:
    """Pays for one episode's progress. It never looks at the truth."""

    def __init__(self) -> None:
        self._paid: set[tuple[str, str | None]] = set()

    def bonuses(self, action_type: str, lab: Lab) -> dict[str, float]:
        """What an action that was carried out earns."""
        terms: dict[str, float] = {}
        if action_type in BONUSES:
            name, value = BONUSES[action_type]
            terms |= self._once(name, value, lab.channel if action_type in _PER_CHANNEL else None)
        if (lead := lab.lead) and lead[1].significance >= DISCOVERY_SIGMA:
            terms |= self._once("evidence_bonus", EVIDENCE_BONUS)
        return terms

    def _once(self, name: str, value: float, channel: str | None = None) -> dict[str, float]:
        if (name, channel) in self._paid:
            return {}
        self._paid.add((name, channel))
        return {name: value}
