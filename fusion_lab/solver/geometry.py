"""The plasma's boundary, and the figures that are measured on it."""

from collections.abc import Callable
from dataclasses import dataclass
from typing import Self

import numpy as np
from numpy.typing import NDArray
from scipy import optimize, special

from fusion_lab.models import Design
from fusion_lab.solver.settings import FIELD_PERIODS

Floats = NDArray[np.float64]
Angles = Floats | float


@dataclass(frozen=True)
class Boundary:
    """A rotating ellipse with a triangular dent, as Fourier coefficients by (m, n)."""

    rbc: dict[tuple[int, int], float]
    zbs: dict[tuple[int, int], float]

    @classmethod
    def of(cls, design: Design) -> Self:
        aspect, elongation, transform, triangularity = design
        torsion = (transform * aspect / 1.2 - (elongation - 1)) / 10
        a = (elongation**-0.5 + elongation**0.5) / (2 * aspect)
        b = (elongation**-0.5 - elongation**0.5) / (2 * aspect)
        return cls(
            rbc={(0, 0): 1.0, (0, 1): torsion, (1, 0): a, (1, 1): b, (2, 0): -triangularity * a},
            zbs={(0, 1): -torsion, (1, 0): a, (1, 1): -b},
        )

    def radius(self, theta: Angles, phi: Angles) -> Floats:
        return _series(np.cos, self.rbc, theta, phi)

    def height(self, theta: Angles, phi: Angles) -> Floats:
        return _series(np.sin, self.zbs, theta, phi)

    def points(self, theta: Angles, phi: Angles) -> Floats:
        radius = self.radius(theta, phi)
        return np.stack(
            [radius * np.cos(phi), radius * np.sin(phi), self.height(theta, phi)], axis=-1
        )


def _series(
    wave: Callable[[Angles], Floats],
    coefficients: dict[tuple[int, int], float],
    theta: Angles,
    phi: Angles,
) -> Floats:
    return np.asarray(
        sum(c * wave(m * theta - FIELD_PERIODS * n * phi) for (m, n), c in coefficients.items())
    )


def average_triangularity(boundary: Boundary) -> float:
    """The mean over the two symmetry planes of how far the top leans in, in half widths."""
    theta = np.linspace(0, 2 * np.pi, 201)
    leanings = []
    for phi in (0.0, np.pi / FIELD_PERIODS):
        radius, height = boundary.radius(theta, phi), boundary.height(theta, phi)
        leanings.append((radius.mean() - radius[height.argmax()]) / (np.ptp(radius) / 2))
    return float(np.mean(leanings))


def vacuum_well(jacobian: Floats) -> float:
    """The relative fall of dV/ds from the axis to the edge, given on the half grid."""
    slope = np.abs(jacobian)
    on_axis, at_edge = 1.5 * slope[0] - 0.5 * slope[1], 1.5 * slope[-1] - 0.5 * slope[-2]
    return float((on_axis - at_edge) / on_axis)


def max_elongation(boundary: Boundary, raxis: Floats, zaxis: Floats) -> float:
    """The largest elongation of a cut through the boundary, normal to the magnetic axis."""
    elongations = []
    for phi in np.linspace(0, 2 * np.pi / FIELD_PERIODS, 10):
        centre, normal = _axis_at(raxis, zaxis, phi)
        polygon = _cut(boundary, centre, normal, phi)
        perimeter = np.linalg.norm(np.diff(polygon, axis=0), axis=1).sum()
        area = abs(np.cross(polygon[:-1], polygon[1:]).sum(axis=0) @ normal) / 2
        elongations.append(ellipse_axis_ratio(area, perimeter))
    return max(elongations)


def ellipse_axis_ratio(area: float, perimeter: float) -> float:
    def excess(ratio: float) -> float:
        major = np.sqrt(area * ratio / np.pi)
        return float(4 * major * special.ellipe(1 - ratio**-2) - perimeter)

    return float(optimize.brentq(excess, 1, 1e6))


def _axis_at(raxis: Floats, zaxis: Floats, phi: float) -> tuple[Floats, Floats]:
    """The magnetic axis's position and direction."""
    modes = FIELD_PERIODS * np.arange(len(raxis))
    cos, sin = np.cos(modes * phi), np.sin(modes * phi)
    outward, along, up = (
        np.array([np.cos(phi), np.sin(phi), 0]),
        np.array([-np.sin(phi), np.cos(phi), 0]),
        np.array([0, 0, 1]),
    )
    position = (raxis @ cos) * outward - (zaxis @ sin) * up
    tangent = (raxis @ cos) * along - (modes * raxis @ sin) * outward - (modes * zaxis @ cos) * up
    return position, tangent / np.linalg.norm(tangent)


def _cut(boundary: Boundary, centre: Floats, normal: Floats, phi: float) -> Floats:
    """Where 14 lines of constant theta cross the plane, each at its crossing nearest to `phi`."""
    theta = np.linspace(0, 2 * np.pi, 14)

    def is_ahead(line: Angles, angle: Angles) -> NDArray[np.bool_]:
        return np.asarray((boundary.points(line, angle) - centre) @ normal > 0)

    grid = phi + np.linspace(-np.pi, np.pi, 721)
    side = is_ahead(theta[:, None], grid[None, :])
    distance = np.where(side[:, :-1] != side[:, 1:], np.abs(grid[:-1] + grid[1:] - 2 * phi), np.inf)
    if np.isinf(distance.min(axis=1)).any():
        raise ValueError("the plane normal to the magnetic axis does not cut the boundary")
    nearest = distance.argmin(axis=1)
    low, high = grid[nearest], grid[nearest + 1]
    low_side = is_ahead(theta, low)
    for _ in range(40):  # bisection of all 14 at once, to 1e-14
        middle = (low + high) / 2
        stays = is_ahead(theta, middle) == low_side
        low, high = np.where(stays, middle, low), np.where(stays, high, middle)
    return boundary.points(theta, (low + high) / 2)
