"""Audit real stellarator episodes: the reference plans, the heuristic and garbled answers.

python -m benchmarks.stellarator_audit
"""

import json
import tempfile
from typing import Any

import rollbook
from benchmarks.common import ROOT
from fusion_lab.demo import guesser

GARBLED = ("I would raise the triangularity a little.", '[{"intent": "run", ', "Let me think.")


def main() -> None:
    lines = (ROOT / "tests" / "data" / "stellarator-episodes.jsonl").read_text().splitlines()
    plans: list[list[Any]] = [[], [], []]
    for episode in map(json.loads, lines):
        plans[episode["seed"] % 3].append(episode["plan"])
    # Each plan is run once, from the start for which it was written.
    seeds = [start + 3 * index for start, own in enumerate(plans) for index in range(len(own))]

    def reference(seed: int) -> str:
        return json.dumps(plans[seed % 3][seed // 3])

    def garbled(sample: int) -> str:
        return GARBLED[sample]

    with tempfile.TemporaryDirectory() as home:
        common: dict[str, Any] = {"home": home, "mlflow": False}
        runs = [
            rollbook.evaluate(policy=reference, seeds=seeds, mode="plan", label="plans", **common),
            rollbook.evaluate(policy=garbled, samples=3, mode="plan", label="garbled", **common),
            rollbook.evaluate(policy="heuristic", label="heuristic", **common),
        ]
        print(rollbook.audit(*runs), end="\n\n")
        guesses = rollbook.evaluate(policy=guesser, samples=100, label="guesser", **common)
        print(rollbook.audit(guesses))


if __name__ == "__main__":
    main()
