"""Solving a design with VMEC++. Its settings are part of the cache key and of the version."""

import hashlib
import json
from importlib.metadata import version
from typing import Any

FIELD_PERIODS = 3
METHOD = 1
"""Increase this when the way that the boundary or a result is computed changes."""

SETTINGS: dict[str, Any] = {
    "nfp": FIELD_PERIODS,
    "mpol": 4,
    "ntor": 3,
    "ntheta": 14,
    "nzeta": 10,
    "ns_array": [25, 71],
    # ConStellaration's are (1e-17, 1e-13), which take longer for results within 0.1% of these.
    "ftol_array": [1e-10, 1e-11],
    "niter_array": [2000, 20000],
    "delt": 0.7,
    "ncurr": 1,
    "curtor": 0.0,
    "am": [1.0, -1.0],
    "pres_scale": 1.0,
}


def solver_version() -> str:
    digest = hashlib.sha256(json.dumps([METHOD, SETTINGS], sort_keys=True).encode()).hexdigest()
    return f"vmecpp-{version('vmecpp')}-settings-{digest[:8]}"
