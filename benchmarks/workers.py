"""One worker beside 32, with a policy that waits 200 ms a call as a model server would."""

import json
import sys
import tempfile
import time
from pathlib import Path

import rollbook
from benchmarks.common import ROLLBOOK, ROOT, hardware, timed
from collider_lab import ColliderEnvironment

SEEDS = "0-191"
TARGET = 20


def waiting_policy(messages: list[dict[str, str]]) -> str:
    time.sleep(0.2)
    return ColliderEnvironment.policies["heuristic"](messages)


def main() -> None:
    seconds, episodes = {}, {}
    with tempfile.TemporaryDirectory() as folder:
        for workers in (32, 1):
            command = [ROLLBOOK, "evaluate", "--env", "collider", "--seeds", SEEDS, "--json"]
            command += ["--policy", "benchmarks.workers:waiting_policy", "--no-mlflow"]
            command += ["--workers", str(workers), "--home", folder]
            seconds[workers], output = timed(command, ROOT)
            episodes[workers] = rollbook.query(
                "SELECT seed, step, action, reward, observation FROM episodes "
                "JOIN steps USING (episode_id, run_id) "
                f"WHERE run_id = '{json.loads(output)['run_id']}' ORDER BY seed, step",
                home=Path(folder),
            )
    ratio = seconds[1] / seconds[32]
    print(f"{hardware()}; seeds {SEEDS} of the collider, {len(episodes[1])} calls, whole command")
    print(f"1 worker {seconds[1]:.1f} s, 32 workers {seconds[32]:.1f} s: {ratio:.1f} times as fast")
    if episodes[1] != episodes[32]:
        sys.exit("the episodes differ")
    if ratio < TARGET:
        sys.exit(f"that is short of {TARGET} times")


if __name__ == "__main__":
    main()
