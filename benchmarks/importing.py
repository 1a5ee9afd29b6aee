"""The memory and time of an import, as a file grows tenfold.

python -m benchmarks.importing [--episodes 100000]
"""

import argparse
import json
import os
import random
import subprocess
import sys
import tempfile
from pathlib import Path
from typing import Any

from benchmarks.common import ROLLBOOK, hardware

STEPS = 6


def episode(seed: int) -> dict[str, Any]:
    """In the collector's format, with a prompt and a completion on each step."""
    rng = random.Random(seed)
    rewards = [round(rng.uniform(-1, 1), 4) for _ in range(STEPS)]
    steps = [
        {
            "step": index,
            "prompt": f"Turn {index}. The budget is {rng.random():.3f}. "
            + "Choose an action. " * 8,
            "completion": json.dumps({"action_type": "collect", "amount": rng.randrange(100)}),
            "action": {"action_type": "collect", "amount": rng.randrange(100)},
            "parsed_ok": True,
            "reward": reward,
            "done": index == STEPS - 1,
            "rule_violations": [],
            "observation_summary": {"step_index": index, "significance": rng.random()},
        }
        for index, reward in enumerate(rewards)
    ]
    flags = ("discovered", "correct_mass", "correct_channel", "correct_spin")
    return {
        "seed": seed,
        "scenario": "light",
        "difficulty": "medium",
        "truth": {"mass": 125.0},
        **dict.fromkeys(("total_reward", "cumulative_reward"), sum(rewards)),
        **{name: rng.random() < 0.5 for name in flags},
        "steps": steps,
    }


def measure(count: int) -> tuple[float, float, float]:
    """The file's megabytes, and the whole command's seconds of CPU and peak megabytes."""
    with tempfile.TemporaryDirectory() as folder:
        path = Path(folder, "episodes.jsonl")
        with path.open("w") as file:
            file.writelines(json.dumps(episode(seed)) + "\n" for seed in range(count))
        command = [
            ROLLBOOK,
            "import",
            path,
            "--home",
            Path(folder, "home"),
            "--no-mlflow",
            "--json",
        ]
        variables = {name: v for name, v in os.environ.items() if not name.startswith("ROLLBOOK_")}
        with subprocess.Popen(command, stdout=subprocess.PIPE, env=variables) as process:
            [run] = json.load(process.stdout)["runs"]
            usage = os.wait4(process.pid, 0)[2]
        if (run["summary"]["episode_count"], run["summary"]["mean_n_steps"]) != (count, STEPS):
            raise SystemExit(f"the import is incomplete: {run['summary']}")
        peak = usage.ru_maxrss * (1 if sys.platform == "darwin" else 1024)
        return path.stat().st_size / 1e6, usage.ru_utime + usage.ru_stime, peak / 1e6


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--episodes", type=int, default=100_000)
    largest = parser.parse_args().episodes
    print(f"{hardware()}\n\n| episodes | file, MB | CPU, s | peak memory, MB |\n|--:|--:|--:|--:|")
    seconds = []
    for count in (largest // 10, largest):
        size, cpu, peak = measure(count)
        seconds.append(cpu)
        print(f"| {count:,} | {size:.0f} | {cpu:.1f} | {peak:.0f} |", flush=True)
    print(f"\nTen times the episodes take {seconds[1] / seconds[0]:.1f} times as long.")


if __name__ == "__main__":
    main()
