"""`scan` of 100,000 completions of 2 kB, beside scikit-learn's n-grams of a tenth of them."""

import json
from collections.abc import Iterator
from pathlib import Path

import numpy as np
from sklearn.feature_extraction.text import CountVectorizer

import rollbook
from benchmarks.common import ROLLBOOK
from benchmarks.speed.cost import of_call, of_command
from benchmarks.speed.table import Line, require, scaled
from tests.tracking.analysis.scan_simulation import words

STEPS, GROUP, CHARACTERS = 100, 4, 2000
PLANTED = [f"planted{number} habit{number} begins{number}" for number in range(10)]
DROPPED = [f"dropped{number} habit{number} ends{number}" for number in range(10, 20)]


def measure(folder: Path, scale: float) -> Iterator[Line]:
    """Ten phrases rise and ten fall, which is the most that a scan has to count."""
    count, rng, sample = scaled(100_000, scale), np.random.default_rng(0), []
    with rollbook.start_run("trained", home=folder / "home", mlflow=False) as run:
        for number in range(count):
            step, group = 1 + number // GROUP * GROUP * STEPS // count, number // GROUP
            text = words(rng, 500).tolist()
            for phrase in PLANTED if step > STEPS // 2 else DROPPED:
                if rng.random() < 0.4:
                    text.insert(rng.integers(300), phrase)
            turn = {"prompt": f"Task {group}", "completion": " ".join(text)[:CHARACTERS]}
            place = {"task": group, "group": group, "train_step": step}
            run.log_episode(place | {"total_reward": rng.random(), "turns": [turn]})
            if number % 10 == 0:
                sample.append(turn["completion"])

    ours = of_command([ROLLBOOK, "scan", "trained", "--json", "--home", "home"], folder)
    theirs = of_call(lambda: CountVectorizer(ngram_range=(1, 3)).fit_transform(sample))
    found = {pattern["text"] for pattern in json.loads(ours.output)["patterns"]}
    require(count < 2000 or found == {*PLANTED, *DROPPED}, "the scan missed a phrase")
    work = f"`scan` of {count:,} completions of 2 kB"
    beside = f"`CountVectorizer`, 1- to 3-grams of {len(sample):,}"
    yield Line(work, ours.seconds, beside, theirs.seconds, "s")
    diagnosed = of_command([ROLLBOOK, "diagnose", "trained", "--home", "home"], folder)
    yield Line("`diagnose` of the same", diagnosed.seconds, "`scan`", ours.seconds, "s")
