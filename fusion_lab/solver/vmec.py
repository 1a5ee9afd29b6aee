"""One VMEC++ solve: the plasma's boundary, and the metrics that are measured on it.

The pool calls this in a subprocess, since the C++ core can crash.
"""

from collections.abc import Callable
from dataclasses import astuple, dataclass
from typing import Any, Self

import numpy as np
import vmecpp
from numpy.typing import NDArray

from fusion_lab.models import Design, Evaluation
from fusion_lab.solver import FIELD_PERIODS, SETTINGS

Floats = NDArray[np.float64]
Flags = NDArray[np.bool_]
Angles = Floats | float


def solve(design: Design, settings: dict[str, Any] = SETTINGS) -> Evaluation:
    """From a cold start, so that the result cannot depend on what was solved before."""
    boundary = Boundary.of(design)
    problem = vmecpp.VmecInput(
        **{
            name: np.array(value) if isinstance(value, list) else value
            for name, value in settings.items()
        },
        phiedge=np.pi / design.aspect_ratio**2,
        raxis_c=np.zeros(settings["ntor"] + 1),
        zaxis_s=np.zeros(settings["ntor"] + 1),
        rbc=_dense(boundary.rbc, settings),
        zbs=_dense(boundary.zbs, settings),
    )
    try:
        wout = vmecpp.run(problem, max_threads=1, verbose=False).wout
        evaluation = Evaluation(
            max_elongation=max_elongation(boundary, wout.raxis_cc, wout.zaxis_cs),
            aspect_ratio=float(wout.aspect),
            average_triangularity=average_triangularity(boundary),
            edge_iota_over_nfp=float(wout.iotaf[-1] / FIELD_PERIODS),
            vacuum_well=vacuum_well(wout.gmnc[0, 1:]),
        )
    except (RuntimeError, ValueError) as error:  # any other error is not the design's fault
        return Evaluation(failure_reason=" ".join(str(error).split()) or type(error).__name__)
    if not np.isfinite(astuple(evaluation)[:-1]).all():
        return Evaluation(failure_reason="the solver's result is not finite")
    return evaluation


def _dense(coefficients: dict[tuple[int, int], float], settings: dict[str, Any]) -> Floats:
    table = np.zeros((settings["mpol"], 2 * settings["ntor"] + 1))
    for (m, n), value in coefficients.items():
        table[m, settings["ntor"] + n] = value
    return table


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
    """The inward shift of the top, in half widths, averaged over the two symmetry planes."""
    theta = np.linspace(0, 2 * np.pi, 201)
    shifts = []
    for phi in (0.0, np.pi / FIELD_PERIODS):
        radius, height = boundary.radius(theta, phi), boundary.height(theta, phi)
        shifts.append((radius.mean() - radius[height.argmax()]) / (np.ptp(radius) / 2))
    return float(np.mean(shifts))


def vacuum_well(jacobian: Floats) -> float:
    """The relative fall of dV/ds from the axis to the edge, given on the half grid."""
    slope = np.abs(jacobian)
    on_axis, at_edge = 1.5 * slope[0] - 0.5 * slope[1], 1.5 * slope[-1] - 0.5 * slope[-2]
    return float((on_axis - at_edge) / on_axis)


def max_elongation(boundary: Boundary, raxis: Floats, zaxis: Floats) -> float:
    """The largest elongation of ten cuts through the boundary, normal to the magnetic axis."""
    phi = np.linspace(0, 2 * np.pi / FIELD_PERIODS, 10)
    centres, normals = _axis_at(raxis, zaxis, phi)
    polygons = _cuts(boundary, centres, normals, phi)
    perimeters = np.linalg.norm(np.diff(polygons, axis=0), axis=-1).sum(axis=0)
    areas = np.abs(np.vecdot(np.cross(polygons[:-1], polygons[1:]).sum(axis=0), normals)) / 2
    return float(ellipse_axis_ratio(areas, perimeters).max())


def ellipse_axis_ratio(area: Floats, perimeter: Floats) -> Floats:
    """Of the ellipses that have these areas and perimeters."""
    # On a periodic curve the midpoint rule is exact to rounding, and saves each solver process
    # the half second that importing SciPy takes.
    angle = (np.arange(512)[:, None] + 0.5) * np.pi / 1024

    def is_too_long(log_ratio: Floats) -> Flags:
        speed = np.hypot(np.exp(log_ratio) * np.sin(angle), np.cos(angle))
        minor = np.sqrt(area / np.pi / np.exp(log_ratio))
        return np.asarray(2 * np.pi * minor * speed.mean(axis=0) > perimeter)

    return np.exp(_bisect(is_too_long, np.zeros_like(area), np.full_like(area, 10)))


def _axis_at(raxis: Floats, zaxis: Floats, phi: Floats) -> tuple[Floats, Floats]:
    """The magnetic axis's positions and directions."""
    modes = FIELD_PERIODS * np.arange(len(raxis))
    cos, sin = np.cos(np.outer(phi, modes)), np.sin(np.outer(phi, modes))

    def cartesian(outward: Floats, along: Angles, up: Floats) -> Floats:
        x = outward * np.cos(phi) - along * np.sin(phi)
        y = outward * np.sin(phi) + along * np.cos(phi)
        return np.stack([x, y, up], axis=-1)

    tangents = cartesian(-sin @ (modes * raxis), cos @ raxis, -cos @ (modes * zaxis))
    positions = cartesian(cos @ raxis, 0.0, -sin @ zaxis)
    return positions, tangents / np.linalg.norm(tangents, axis=-1, keepdims=True)


def _cuts(boundary: Boundary, centres: Floats, normals: Floats, phi: Floats) -> Floats:
    """Where 14 lines of constant theta cross each plane, at the crossing nearest to its `phi`."""
    theta = np.linspace(0, 2 * np.pi, 14)[:, None]

    def is_ahead(offset: Floats) -> Flags:
        return np.asarray(np.vecdot(boundary.points(theta, phi + offset) - centres, normals) > 0)

    grid = np.linspace(-np.pi, np.pi, 181)
    side = is_ahead(grid[:, None, None])
    distance = np.where(side[:-1] != side[1:], np.abs(grid[:-1] + grid[1:])[:, None, None], np.inf)
    if np.isinf(distance.min(axis=0)).any():
        raise ValueError("the plane normal to the magnetic axis does not cut the boundary")
    nearest = distance.argmin(axis=0)
    return boundary.points(theta, phi + _bisect(is_ahead, grid[nearest], grid[nearest + 1]))


def _bisect(test: Callable[[Floats], Flags], low: Floats, high: Floats) -> Floats:
    """Where a test changes its answer, for a whole array of brackets at once."""
    at_low = test(low)
    for _ in range(50):
        middle = (low + high) / 2
        is_same = test(middle) == at_low
        low, high = np.where(is_same, middle, low), np.where(is_same, high, middle)
    return (low + high) / 2
