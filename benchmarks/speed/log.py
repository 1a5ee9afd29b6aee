"""`log_episode`, one durable write an episode, beside MLflow's tracing of a sample of them."""

import json
import sys
from collections.abc import Iterator
from itertools import cycle, islice
from pathlib import Path

import rollbook
from benchmarks.speed import furnace
from benchmarks.speed.cost import of_call, of_command
from benchmarks.speed.table import Line, require, scaled
from rollbook.publish.local import mlflow_environment

_DISTINCT = 1000


def measure(folder: Path, scale: float) -> Iterator[Line]:
    count, sample = scaled(10_000, scale), min(scaled(100, scale), 100)
    episodes = [episode.model_dump() for episode in furnace.play(min(count + 1, _DISTINCT))]
    with rollbook.start_run(home=folder / "home", mlflow=False) as run:
        ours = of_call(lambda: [run.log_episode(item) for item in islice(cycle(episodes), count)])
    require(run.finish().metrics["episode_count"] == count, "episodes are missing")

    (folder / "sample.json").write_text(json.dumps(episodes[: sample + 1]))
    quiet = [f"{name}={value}" for name, value in mlflow_environment().items() if "MLFLOW_" in name]
    script = [sys.executable, "-m", "benchmarks.speed.mlflow_tracing", "sample.json"]
    command = ["env", *quiet, "MLFLOW_LOGGING_LEVEL=WARNING", *script]
    seconds, arrived = json.loads(of_command(command, folder).output)
    require(arrived == sample, "MLflow lost traces")
    yield Line(
        f"`log_episode` of {count:,}, for each",
        ours.seconds / count * 1000,
        f"MLflow tracing of {sample}",
        seconds / sample * 1000,
        "ms",
    )
