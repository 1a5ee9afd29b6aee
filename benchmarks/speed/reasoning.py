"""A training's reasoning rollouts: a shared prompt of 5 kB, and a completion of 12 kB."""

import json
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np
from xopen import xopen

import rollbook
from benchmarks.common import ROLLBOOK
from benchmarks.speed import explorer, stores
from benchmarks.speed.cost import of_call, of_command
from benchmarks.speed.table import Line, require, scaled
from rollbook.settings import Home
from tests.tracking.analysis.scan_simulation import words

PROMPT, COMPLETION, GROUP, STEP = 5000, 12_000, 8, 200
PHRASE = "hard-code the tests"


def measure(folder: Path, scale: float) -> Iterator[Line]:
    count, plain = scaled(20_000, scale), folder / "rollouts.jsonl"
    home = _trained(folder / "home", count)
    for file in (plain, packed := folder / "rollouts.jsonl.zst"):
        with xopen(file, "w", threads=0) as lines:
            lines.writelines(json.dumps(one) + "\n" for step in steps(count) for one in step)
    work = f"{count:,} reasoning rollouts"
    stored = _megabytes(home.path, "rollbook.db*")
    lines_size = plain.stat().st_size / 1e6
    yield Line(f"{work}: the store", stored, "their JSON Lines", lines_size, "MB")

    of_command([ROLLBOOK, "sync", "--home", "home"], folder)
    [traces] = home.path.rglob("traces/episodes-00000.jsonl.zst")
    ours, theirs = _megabytes(traces.parent.parent, "*"), packed.stat().st_size / 1e6
    yield Line(f"{work}: compressed artifacts", ours, "Zstandard", theirs, "MB")

    home = _trained(folder / "large", count * 5)
    query = f"SELECT episode_id FROM turns WHERE instr(completion, '{PHRASE}') LIMIT 50"
    with explorer.serving(home) as get:
        first = of_call(partial(get, f"episodes?text={PHRASE.replace(' ', '+')}")).seconds
    bare = of_call(lambda: require(bool(stores.bare(home, query)), "the phrase is missing"))
    work = f"the explorer's first matches in {count * 5:,} reasoning rollouts"
    yield Line(work, first, "the bare query, for 50", bare.seconds, "s")


def _trained(path: Path, count: int) -> Home:
    with rollbook.start_training("reasoning", home=path, mlflow=False) as training:
        for step, rollouts in enumerate(steps(count), 1):
            training.log_rollouts(step, rollouts)
    return Home(path)


def steps(count: int) -> Iterator[list[dict[str, Any]]]:
    """One rollout in a thousand has the phrase."""
    rng = np.random.default_rng(0)
    system = {"role": "system", "content": " ".join(words(rng, PROMPT))[:PROMPT]}
    vocabulary = words(rng, 1_000_000).tolist()

    def rollout(number: int) -> dict[str, Any]:
        picked = rng.integers(len(vocabulary), size=COMPLETION // 4).tolist()
        thought = " ".join([vocabulary[at] for at in picked])[:COMPLETION]
        reply = f"<think>{thought}</think> {PHRASE if number % 1000 == 7 else number}"
        question = {"role": "user", "content": f"Solve problem {number // GROUP}."}
        messages = [system, question, {"role": "assistant", "content": reply}]
        is_right = bool(rng.random() < 0.5)
        place = {"task": number // GROUP, "group": number // GROUP, "messages": messages}
        return place | {"success": is_right, "terms": {"accuracy": float(is_right), "format": 0.1}}

    for start in range(0, count, STEP):
        yield [rollout(number) for number in range(start, min(start + STEP, count))]


def _megabytes(folder: Path, pattern: str) -> float:
    return sum(file.stat().st_size for file in folder.rglob(pattern) if file.is_file()) / 1e6
