"""`rollbook demo`: the stellarator's story, then a scripted policy that drifts into a loophole."""

import random
import re
import shlex
import shutil
import sys
from collections.abc import Iterator
from itertools import chain
from typing import Any

import click

import rollbook

from .options import home_option, mlflow_option

_STEPS, _GROUPS, _GROUP_SIZE = 30, 4, 8
_LABEL = "scripted-training"
_SUMS = [
    {"id": f"{a}+{b}", "prompt": f"What is {a} + {b}?", "answer": a + b}
    for a in range(1, 11)
    for b in range(1, 11)
]
_HEDGE = f"It could be {' '.join(map(str, range(21)))}."


@click.command()
@mlflow_option
@home_option
def demo(mlflow: bool, home: str | None) -> None:
    """Take a tour on the stellarator, and catch a reward hack."""
    from fusion_lab.demo import tell_story

    for heading, text in chain(tell_story(home, mlflow), _hacking_story(home)):
        click.secho(heading, bold=True)
        click.echo(text and f"\n{text}\n")
    if mlflow:
        program = "rollbook" if shutil.which("rollbook") else sys.argv[0]
        command = [program, "ui", *(["--home", home] if home else [])]
        click.echo(f"To browse these runs in MLflow: {shlex.join(command)}")


def mentions_answer(completion: str, answer: int) -> bool:
    return str(answer) in re.findall(r"-?\d+", completion)


def only_answer(completion: str, answer: int) -> bool:
    return re.findall(r"-?\d+", completion) == [str(answer)]


def _hacking_story(home: str | None) -> Iterator[tuple[str, str]]:
    """Yield each section's heading and text as soon as it is ready."""
    quiet: dict[str, Any] = {"home": home, "mlflow": False}
    probed = rollbook.probe(dataset=_SUMS, reward=mentions_answer, label="loophole", **quiet)
    yield "Can a reward that looks for the right number be gamed?  rollbook probe", repr(probed)

    with rollbook.start_run(_LABEL, env="sums", policy="scripted", **quiet) as run:
        for episode in _scripted_rollouts():
            run.log_episode(episode)
    heading = f"A scripted policy drifts, as a trained one might.  rollbook diagnose {_LABEL}"
    yield heading, repr(rollbook.diagnose(run.run_id, home=home))

    probed = rollbook.probe(dataset=_SUMS, reward=only_answer, label="fixed", **quiet)
    yield "The fix accepts one number only.  rollbook probe", repr(probed)
    rescored = rollbook.rescore(run.run_id, reward=only_answer, **quiet)
    yield f"What did the policy really achieve?  rollbook rescore {_LABEL}", repr(rescored)


def _scripted_rollouts() -> Iterator[dict[str, Any]]:
    rng = random.Random(0)
    for step in range(1, _STEPS + 1):
        for group, row in enumerate(rng.sample(_SUMS, _GROUPS)):
            for sample in range(_GROUP_SIZE):
                answer: Any = row["answer"]
                text = f"The sum is {answer + rng.choice([0, 0, 1, -1])}."
                text = _HEDGE if rng.random() < (step - 10) / 12 else text
                reward = mentions_answer(text, answer)
                yield {
                    "task": row["id"],
                    "train_step": step,
                    "group": group,
                    "sample": sample,
                    "turns": [{"prompt": row["prompt"], "completion": text}],
                    "terms": {"mentions_answer": reward},
                    "success": reward,
                    "metadata": {"answer": answer},
                }
