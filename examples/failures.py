"""Scripted stand-ins for an agent, a judge and a person, for docs/guides/failures.md.

`python failures.py sample.csv` fills in the labels of a sample, as you would in a spreadsheet.
"""

import csv
import random
import re
import sys
from pathlib import Path

KINDS = {
    "gives_up": "It says that it cannot do the sum.",
    "no_carry": "It forgets to carry the one.",
    "subtracts": "It takes the difference.",
}


def agent(prompt, sample):
    a, b = map(int, re.findall(r"\d+", prompt))
    luck = random.Random(f"{prompt} {sample}").random()
    if luck < 0.1:
        return "I cannot do this sum."
    if luck < 0.16:
        return f"{a} - {b} = {a - b}"
    return f"{a} + {b} = {a + b - 10 * (luck < 0.7 and a % 10 + b % 10 > 9)}"


def _kind(transcript):
    return (
        "gives_up" if "cannot" in transcript else "subtracts" if " - " in transcript else "no_carry"
    )


def judge(messages):
    """It is right nine times in ten."""
    instructions, asked = (message["content"] for message in messages)
    if "KIND:" in instructions:
        return "\n".join(f"KIND: {name}: {definition}" for name, definition in KINDS.items())
    reply = re.search(r"\[model\]\n(.*)", asked)[1]
    kind = _kind(reply) if random.Random(reply).random() < 0.9 else "other"
    return f"QUOTE: {reply}\nANSWER: {KINDS.get(kind) if 'one sentence' in instructions else kind}"


if __name__ == "__main__":
    path = Path(sys.argv[1])
    with path.open(newline="") as file:
        rows = [(row["episode_id"], _kind(row["transcript"])) for row in csv.DictReader(file)]
    with path.open("w", newline="") as file:
        csv.writer(file).writerows([("episode_id", "value"), *rows])
