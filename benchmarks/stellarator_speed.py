"""Three stellarator seeds, whole command and MLflow included, beside the old script's way."""

import json
import shutil
import statistics
import sys
import tempfile
from collections import defaultdict
from pathlib import Path
from typing import Any

from benchmarks.common import ROLLBOOK, ROOT, hardware, timed

COMMAND = "cat plan.json"
ROUNDS = 3
HOMES = {
    "empty cache, new home": "first",
    "warm cache, new home": "second",
    "warm cache, used home": "first",
}


def evaluate(folder: Path, home: str, cache: str, *options: str) -> tuple[float, Any]:
    command = [ROLLBOOK, "evaluate", "--completion-command", COMMAND, "--seeds", "0,1,2"]
    command += ["--label", "first", "--home", home, "--json", *options]
    seconds, output = timed(command, folder, ROLLBOOK_CACHE_DIR=str(folder / cache))
    run = json.loads(output)
    if run["mlflow_run_id"] is None:
        sys.exit("the run was not published")
    episodes = json.loads(Path(run["file"]).read_text())["episodes"]
    return seconds, [episode["trace"] | {"episode_id": None} for episode in episodes]


def one_round(folder: Path) -> tuple[dict[str, float], list[Any]]:
    """The seconds of the baseline and then of each case, and each case's traces."""
    folder.mkdir(exist_ok=True)
    shutil.copy(ROOT / "examples" / "plan.json", folder)
    baseline = [sys.executable, "-m", "benchmarks.stellarator_baseline", COMMAND]
    seconds, output = timed(baseline, folder, PYTHONPATH=str(ROOT), OMP_NUM_THREADS="1")
    times, results = {f"baseline, {json.loads(output)['solves']} solves": seconds}, []
    for case, home in HOMES.items():
        times[case], traces = evaluate(folder, home, "cache")
        results.append(traces)
    return times, results


def main() -> None:
    times = defaultdict(list)
    results = []
    with tempfile.TemporaryDirectory() as name:
        for turn in range(ROUNDS):
            folder = Path(name, str(turn))
            seconds, traces = one_round(folder)
            results += traces
            for case, value in seconds.items():
                times[case].append(value)
        for workers in ("1", "2"):
            for _ in ("empty", "warm"):
                results.append(evaluate(folder, "more", f"own-{workers}", "--workers", workers)[1])

    print(f"{hardware()}; medians of {ROUNDS} rounds")
    reference = statistics.median(next(iter(times.values())))
    for case, values in times.items():
        median = statistics.median(values)
        spread = f"{min(values):.1f} to {max(values):.1f}"
        print(f"{case:24} {median:5.1f} s ({spread})  {reference / median:4.1f} times as fast")
    if any(traces != results[0] for traces in results):
        sys.exit("the results differ between runs")
    print(f"The traces of all {len(results)} runs are equal: 1 to 3 workers, cached or not.")


if __name__ == "__main__":
    main()
