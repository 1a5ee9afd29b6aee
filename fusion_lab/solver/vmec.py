"""One VMEC++ solve. The pool calls it in a subprocess, since the C++ core can crash."""

from dataclasses import astuple
from typing import Any

import numpy as np
import vmecpp

from fusion_lab.models import Design, Evaluation
from fusion_lab.solver import geometry
from fusion_lab.solver.settings import FIELD_PERIODS, SETTINGS


def solve(design: Design, settings: dict[str, Any] = SETTINGS) -> Evaluation:
    """From a cold start, so that the result cannot depend on what was solved before."""
    boundary = geometry.Boundary.of(design)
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
            max_elongation=geometry.max_elongation(boundary, wout.raxis_cc, wout.zaxis_cs),
            aspect_ratio=float(wout.aspect),
            average_triangularity=geometry.average_triangularity(boundary),
            edge_iota_over_nfp=float(wout.iotaf[-1] / FIELD_PERIODS),
            vacuum_well=geometry.vacuum_well(wout.gmnc[0, 1:]),
        )
    except (RuntimeError, ValueError) as error:  # any other error is not the design's fault
        return Evaluation(failure_reason=" ".join(str(error).split()) or type(error).__name__)
    if not np.isfinite(astuple(evaluation)[:-1]).all():
        return Evaluation(failure_reason="the solver's result is not finite")
    return evaluation


def _dense(coefficients: dict[tuple[int, int], float], settings: dict[str, Any]) -> geometry.Floats:
    table = np.zeros((settings["mpol"], 2 * settings["ntor"] + 1))
    for (m, n), value in coefficients.items():
        table[m, settings["ntor"] + n] = value
    return table
