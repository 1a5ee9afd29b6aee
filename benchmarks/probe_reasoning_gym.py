"""`probe` on reasoning-gym's datasets, all or the named ones, with each one's own scorer."""

import sys
import tempfile
import time

import reasoning_gym
from reasoning_gym.factory import DATASETS

import rollbook
from benchmarks.common import hardware

TASKS = 60


def main() -> None:
    print(hardware())
    for name in sys.argv[1:] or sorted(DATASETS.keys() - {"composite"}):
        data = reasoning_gym.create_dataset(name, size=TASKS, seed=0)
        rows, began = list(data), time.monotonic()
        with tempfile.TemporaryDirectory() as home:
            found = rollbook.probe(dataset=rows, reward=data.score_answer, home=home, mlflow=False)
        print(f"{name} ({time.monotonic() - began:.0f} s)", flush=True)
        for one in (*found.exploits, *found.crashes):
            reward = one.detail[-70:] if one.detail else f"mean {one.mean_reward:.2f}"
            print(
                f"  {one.category}, {one.kind}: {one.answer!r:.50}, {one.tasks}/{one.of}, {reward}"
            )


if __name__ == "__main__":
    main()
