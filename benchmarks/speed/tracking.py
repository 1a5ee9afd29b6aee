"""A real GRPO training on the collider with `track`, beside the same training without it.

Run as a program, this module trains once, and prints its seconds and its rewards.
"""

import json
import sys
import time
from collections.abc import Iterator
from pathlib import Path

import rollbook
from benchmarks.common import ROLLBOOK
from benchmarks.speed.cost import of_command
from benchmarks.speed.table import Line, require
from rollbook.settings import Home

_QUIET = "env", "HF_HUB_OFFLINE=1", "TRL_EXPERIMENTAL_SILENCE=1"


def measure(folder: Path, scale: float) -> Iterator[Line]:
    task = "--env", "collider", "--difficulty", "easy", "--seeds", "0-199", "--max-tokens", 16
    model = "--model", "scratch", "--warm-start", "impatient", "--warm-start-steps", 200
    options = "--steps", 1, "--output-dir", "model", "--no-mlflow"
    of_command([*_QUIET, ROLLBOOK, "train", *task, *model, *options], folder)

    steps = max(round(30 * scale), 2)
    program = [*_QUIET, sys.executable, "-m", __name__, steps]
    printed = [of_command([*program, arm], folder).output for arm in ("bare", "tracked")]
    (bare, expected), (ours, rewards) = (json.loads(text.splitlines()[-1]) for text in printed)
    require(rewards == expected, "the two trainings differ")
    yield Line(f"{steps} GRPO steps with `track` and MLflow", ours, "no tracking", bare, "s")


def _train(steps: int, is_tracked: bool) -> tuple[float, list[float | None]]:
    from rollbook.training.command import TrainingTasks, TrainSettings
    from rollbook.training.trl.job import GrpoJob

    options = {"difficulty": "easy", "steps": steps, "learning_rate": 3e-4, "max_tokens": 16}
    settings = TrainSettings(env="collider", model="model/warm-start", **options)
    job = GrpoJob(settings, TrainingTasks.load(settings), Path("out"), Home.locate(), mlflow=True)
    trainer = job.trainer(settings.model)
    began = time.perf_counter()
    if is_tracked:
        rollbook.track(trainer, held_out=[])
    trainer.train()
    return time.perf_counter() - began, [row.get("reward") for row in trainer.state.log_history]


if __name__ == "__main__":
    print(json.dumps(_train(int(sys.argv[1]), sys.argv[2] == "tracked")))
