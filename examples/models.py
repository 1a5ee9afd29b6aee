"""Six scripted stand-ins for models, and three small datasets to rank them on.

`python examples/models.py` writes add.jsonl, subtract.jsonl and multiply.jsonl.
"""

import json
import operator
import random
import re
from pathlib import Path

OPERATIONS = {
    "add": ("+", operator.add),
    "subtract": ("-", operator.sub),
    "multiply": ("*", operator.mul),
}


def _model(name, skill, at_multiplying=0.0):
    def answer(prompt):
        first, sign, second = re.search(r"(\d+) (.) (\d+)", prompt).groups()
        right = dict(OPERATIONS.values())[sign](int(first), int(second))
        chance = skill - 0.1 * len(first) + (at_multiplying - 0.2) * (sign == "*")
        return str(right + (random.Random(name + prompt).random() > chance))

    return answer


tiny, small, medium = _model("tiny", 0.6), _model("small", 0.75), _model("medium", 0.9)
large, tuned = _model("large", 1.1), _model("tuned", 1.12)
specialist = _model("specialist", 0.75, at_multiplying=0.6)

if __name__ == "__main__":
    for dataset, (sign, apply) in OPERATIONS.items():
        rng, rows = random.Random(dataset), []
        for digits in (2, 3, 4) * 60:
            a, b = (rng.randrange(10 ** (digits - 1), 10**digits) for _ in range(2))
            rows.append({"prompt": f"{a} {sign} {b} = ?", "answer": apply(a, b), "digits": digits})
        Path(f"{dataset}.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
