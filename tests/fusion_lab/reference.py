"""The reference metrics in tests/data."""

import csv
import json
from pathlib import Path

from fusion_lab.models import Design, Evaluation

DATA = Path(__file__).parent.parent / "data"
METRICS = (
    *("max_elongation", "aspect_ratio", "average_triangularity"),
    *("edge_iota_over_nfp", "vacuum_well"),
)


def read_designs(name):
    with (DATA / name).open() as file:
        return {
            Design(*(float(row[f"knob_{knob}"]) for knob in Design._fields)): (
                Evaluation(failure_reason="it failed in the reference run")
                if row["evaluation_failed"] == "true"
                else Evaluation(**{metric: float(row[metric]) for metric in METRICS})
            )
            for row in csv.DictReader(file)
        }


def read_episodes():
    lines = (DATA / "stellarator-episodes.jsonl").read_text().splitlines()
    return [json.loads(line) for line in lines]


class TableSolver:
    """The original's recorded solver results, on which its rules can be checked exactly."""

    version = "table"

    def __init__(self):
        self.table = read_designs("stellarator-designs.csv")

    def evaluate(self, design):
        return self.table[design.rounded()]

    def prefetch(self, design):
        pass
