"""Three stellarator seeds, whole command and MLflow included, beside the 18-solve baseline."""

from collections.abc import Iterator
from pathlib import Path

from benchmarks.speed.table import Line, require
from benchmarks.stellarator_speed import one_round


def measure(folder: Path, scale: float) -> Iterator[Line]:
    times, traces = one_round(folder)
    require(all(found == traces[0] for found in traces), "the cache changed a result")
    (baseline, reference), *cases = times.items()
    for case, seconds in cases:
        yield Line(f"three stellarator seeds: {case}", seconds, baseline, reference, "s")
