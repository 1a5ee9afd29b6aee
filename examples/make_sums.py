"""Write sums.jsonl: easy sums, of which a very small model gets some right."""

import itertools
import json
import random
from pathlib import Path

pairs = random.Random(0).sample(list(itertools.product(range(2, 40), repeat=2)), 100)
rows = [{"id": f"{a}+{b}", "prompt": f"What is {a} + {b}?", "answer": a + b} for a, b in pairs]
Path("sums.jsonl").write_text("".join(json.dumps(row) + "\n" for row in rows))
