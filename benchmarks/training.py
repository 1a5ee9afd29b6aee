"""What tracking adds to the collider training of docs/train.md: python -m benchmarks.training MODEL

MODEL is the `warm-start` folder that the documented command leaves. The same GRPO steps are then
trained with and without tracking, each in a fresh process, with no held-out evaluation. Both
learn the same, so they do the same work.
"""

import argparse
import json
import os
import resource
import subprocess
import sys
import tempfile
import time
from pathlib import Path

from rollbook.publish.local import mlflow_environment
from rollbook.settings import Home
from rollbook.training.settings import TrainingTasks, TrainSettings


def timed(owner, name, spent, clock=time.perf_counter):
    """Add the seconds spent in a method to `spent`."""
    method = getattr(owner, name)

    def wrapper(*arguments, **options):
        began = clock()
        try:
            return method(*arguments, **options)
        finally:
            spent[name] = spent.get(name, 0.0) + clock() - began

    setattr(owner, name, wrapper)


def train(model, steps, is_tracked):
    import rollbook
    from rollbook.training.active import ActiveTraining
    from rollbook.training.trl.episodes import Converter
    from rollbook.training.trl.job import GrpoJob

    options = {"difficulty": "easy", "steps": steps, "learning_rate": 3e-4, "max_tokens": 16}
    settings = TrainSettings(env="collider", model=model, **options)
    job = GrpoJob(settings, TrainingTasks.load(settings), Path("out"), Home.locate(), mlflow=True)
    trainer = job.trainer(model)
    spent = {}
    if is_tracked:
        timed(Converter, "with_scores", spent)
        for name in ("__init__", "_add", "log_metrics", "__exit__"):
            timed(ActiveTraining, name, spent)
        rollbook.track(trainer, held_out=[])
    began = time.perf_counter()
    trainer.train()
    seconds = time.perf_counter() - began
    others = resource.getrusage(resource.RUSAGE_CHILDREN)
    return {
        "seconds": seconds,
        "spent": spent,
        "beside": others.ru_utime + others.ru_stime,
        "rewards": [entry.get("reward") for entry in trainer.state.log_history],
    }


def measure(model, steps, arm):
    quiet = mlflow_environment(HF_HUB_DISABLE_TELEMETRY="1", TRL_EXPERIMENTAL_SILENCE="1")
    with tempfile.TemporaryDirectory() as folder:
        printed = subprocess.check_output(
            [sys.executable, __file__, model, f"--steps={steps}", f"--arm={arm}"],
            cwd=folder,
            env=quiet | {"ROLLBOOK_HOME": os.fspath(Path(folder, "home"))},
        )
    return json.loads(printed.splitlines()[-1])


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("model", type=lambda path: str(Path(path).resolve()))
    parser.add_argument("--steps", type=int, default=30)
    parser.add_argument("--arm", help=argparse.SUPPRESS)
    given = parser.parse_args()
    if given.arm:
        print(json.dumps(train(given.model, given.steps, given.arm == "tracked")))
        return
    bare, tracked = (measure(given.model, given.steps, arm) for arm in ("bare", "tracked"))
    if bare["rewards"] != tracked["rewards"]:
        sys.exit("The two trainings differ, so their times cannot be compared.")
    base, waited = bare["seconds"], sum(tracked["spent"].values())
    print(f"untracked: {base:.1f} s")
    print(f"tracked: {tracked['seconds']:.1f} s ({tracked['seconds'] / base - 1:+.1%})")
    print(f"the trainer waited for tracking: {waited:.1f} s ({waited / base:.1%})")
    for name, seconds in tracked["spent"].items():
        print(f"  {name}: {seconds:.1f} s")
    print(f"CPU time of the watcher and MLflow: {tracked['beside'] - bare['beside']:.1f} s")


if __name__ == "__main__":
    main()
