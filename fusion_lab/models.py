"""Designs, the actions that change them, and the solver's results."""

from dataclasses import dataclass
from typing import Literal, NamedTuple, Self

from pydantic import BaseModel, ConfigDict

Parameter = Literal["aspect_ratio", "elongation", "rotational_transform", "triangularity_scale"]
Direction = Literal["increase", "decrease"]
Magnitude = Literal["small", "medium", "large"]

BUDGET = 6
MAX_ASPECT_RATIO = 4.0
MAX_TRIANGULARITY = -0.5
MIN_IOTA = 0.3
FEASIBILITY_TOLERANCE = 0.01
FAILED_FEASIBILITY = 1e6
FAILED_ELONGATION = 10.0
_DECIMALS = 6
_ROUNDING_NOISE = 1e-9


class Knob(NamedTuple):
    low: float
    high: float
    sizes: dict[Magnitude, float]


KNOBS: dict[Parameter, Knob] = {
    "aspect_ratio": Knob(3.2, 3.8, {"small": 0.05, "medium": 0.1, "large": 0.2}),
    "elongation": Knob(1.2, 1.8, {"small": 0.05, "medium": 0.1, "large": 0.2}),
    "rotational_transform": Knob(1.2, 1.9, {"small": 0.05, "medium": 0.1, "large": 0.2}),
    "triangularity_scale": Knob(0.4, 0.7, {"small": 0.02, "medium": 0.05, "large": 0.1}),
}


class Move(NamedTuple):
    parameter: Parameter
    direction: Direction
    magnitude: Magnitude


class StellaratorAction(BaseModel):
    """One of an episode's six actions. A `run` needs all three of the other fields."""

    model_config = ConfigDict(frozen=True)

    intent: Literal["run", "restore_best", "submit"]
    parameter: Parameter | None = None
    direction: Direction | None = None
    magnitude: Magnitude | None = None

    @property
    def move(self) -> Move | None:
        """The change that a complete `run` asks for."""
        if self.intent == "run" and self.parameter and self.direction and self.magnitude:
            return Move(self.parameter, self.direction, self.magnitude)
        return None


class Design(NamedTuple):
    """The four knobs."""

    aspect_ratio: float
    elongation: float
    rotational_transform: float
    triangularity_scale: float

    def rounded(self) -> Self:
        """Without floating-point noise, so that a design reached twice is solved only once."""
        return type(self)(*(round(float(value), _DECIMALS) for value in self))

    def moved(self, move: Move) -> tuple[Self, bool]:
        """The design after a move, and whether it was clamped to the knob's range."""
        knob = KNOBS[move.parameter]
        change = knob.sizes[move.magnitude] * (1 if move.direction == "increase" else -1)
        wanted = getattr(self, move.parameter) + change
        allowed = min(max(wanted, knob.low), knob.high)
        return self._replace(**{move.parameter: allowed}), allowed != wanted


@dataclass(frozen=True)
class Evaluation:
    """A solved design, or with a `failure_reason` one that has no equilibrium."""

    max_elongation: float = FAILED_ELONGATION
    aspect_ratio: float = 0.0
    average_triangularity: float = 0.0
    edge_iota_over_nfp: float = 0.0
    vacuum_well: float = 0.0
    failure_reason: str = ""

    @property
    def failed(self) -> bool:
        return bool(self.failure_reason)

    @property
    def violations(self) -> dict[str, float]:
        """Each constraint's violation, relative to its limit."""
        return {
            "aspect_ratio": max(self.aspect_ratio - MAX_ASPECT_RATIO, 0) / MAX_ASPECT_RATIO,
            "average_triangularity": max(self.average_triangularity - MAX_TRIANGULARITY, 0)
            / -MAX_TRIANGULARITY,
            "edge_iota_over_nfp": max(MIN_IOTA - abs(self.edge_iota_over_nfp), 0) / MIN_IOTA,
        }

    @property
    def feasibility(self) -> float:
        return FAILED_FEASIBILITY if self.failed else max(self.violations.values())

    @property
    def dominant_constraint(self) -> str:
        if self.failed or self.feasibility == 0:
            return "none"
        return max(self.violations, key=self.violations.__getitem__)

    @property
    def feasible(self) -> bool:
        return self.feasibility <= FEASIBILITY_TOLERANCE

    @property
    def score(self) -> float:
        return 1 - min(max((self.max_elongation - 1) / 9, 0), 1) if self.feasible else 0.0

    def outranks(self, other: Self) -> bool:
        """Failed designs rank lowest, then infeasible ones, then feasible ones by their score."""
        if self.feasible != other.feasible:
            return self.feasible
        gain = self.score - other.score if self.feasible else other.feasibility - self.feasibility
        return gain > _ROUNDING_NOISE
