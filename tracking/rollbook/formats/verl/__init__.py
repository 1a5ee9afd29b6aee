"""verl: its rollout dumps become a training, and each validation dump a checkpoint."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.analysis.estimates import mean
from rollbook.files.json_files import read_records
from rollbook.formats.shared.source import (
    Draft,
    Parts,
    Preview,
    Progress,
    Source,
    is_claim_wrong,
)
from rollbook.formats.shared.values import integer, is_number, object_at
from rollbook.formats.verl.dumps import read_dump
from rollbook.formats.verl.folders import dump_step, is_dump, is_validation
from rollbook.formats.verl.folders import group as group
from rollbook.records.episode import Episode
from rollbook.records.run import TRAINING, Metric, Run

_METRICS, _SCORE = "metrics", "critic/score/mean"
# The names that Rollbook's curves look for, which are TRL's.
_ALIASES = {
    "actor/pg_loss": "loss",
    "actor/grad_norm": "grad_norm",
    "actor/entropy": "entropy",
    "actor/lr": "learning_rate",
    "actor/kl_loss": "kl",
    "response_length/mean": "completions/mean_length",
}


def detect(preview: Preview) -> bool:
    record = preview.record
    is_log = record.keys() == {"step", "data"} and isinstance(record["data"], dict)
    return is_log or is_dump(record)


def parts(source: Source) -> Progress:
    """verl writes a dump in place, so one that does not end in a newline is still growing."""

    def is_whole(file: Path) -> bool:
        with file.open("rb") as opened:
            opened.seek(max(file.stat().st_size - 1, 0))
            return opened.read() == b"\n"

    found = {name: file for name, _, file in _files(source) if is_whole(file)}
    return Progress(found, logs=[name for name in found if name.startswith(_METRICS)])


def read(source: Source) -> Parts:
    files = list(_files(source))
    has_rollouts = any(name.startswith("train/") for name, _, _ in files)
    wanted = [(name, step, file) for name, step, file in files if source.wants(name)]
    training = Draft(Run(label=source.name, kind=TRAINING))
    yield training
    means: dict[int, float | None] = {}
    trained = set()
    for name, step, file in (one for one in wanted if one[0].startswith("train/")):
        episodes = read_dump(source, name, file, step)
        training.metrics += _step_metrics(episodes, step)
        means[step] = _mean([one.total_reward for one in episodes if one.turns[-1].completion])
        trained |= {episode.task for episode in episodes}
        yield from episodes
    for _, _, file in (one for one in wanted if one[0].startswith(_METRICS)):
        training.metrics += _logged(source, file, means, has_rollouts)
    for name, step, file in (one for one in wanted if one[0].startswith("validation/")):
        episodes = read_dump(source, name, file, None)
        params = {"held_out": trained.isdisjoint(episode.task for episode in episodes)}
        run = Run(label=source.name, kind="checkpoint", checkpoint_step=step, params=params)
        yield Draft(run, parent=training)
        yield from episodes


def _files(source: Source) -> Iterator[tuple[str, int, Path]]:
    """Each file after its name as a part and its step, in the order of the steps."""
    found = []
    for file in source.files:
        if (step := dump_step(file)) is None:
            found.append((f"{_METRICS}/{file.name}", 0, file))
            continue
        chosen = source.columns.get("split")
        is_held_out = chosen != "train" if chosen else is_validation(file)
        found.append((f"{'validation' if is_held_out else 'train'}/{step}", step, file))
    return iter(sorted(found, key=lambda one: one[1]))


def _step_metrics(episodes: list[Episode], step: int) -> Iterator[Metric]:
    for name, field in (("reward", "total_reward"), ("success_rate", "success")):
        if (value := _mean([getattr(episode, field) for episode in episodes])) is not None:
            yield Metric(name, value, step)


def _logged(
    source: Source, file: Path, means: dict[int, float | None], has_rollouts: bool
) -> list[Metric]:
    aliases = _ALIASES | ({} if has_rollouts else {_SCORE: "reward"})

    def metrics(line: dict[str, Any]) -> list[Metric]:
        step = integer(line["step"], "step")
        values = {name: v for name, v in object_at(line, "data").items() if is_number(v)}
        values |= {alias: values[name] for name, alias in aliases.items() if name in values}
        return [Metric(name, value, step) for name, value in values.items()]

    lines = source.convert(read_records(file), metrics)
    logged = list({(one.name, one.step): one for own in lines for one in own}.values())
    wrong = [
        m for m in logged if m.name == _SCORE and is_claim_wrong(m.value, means.get(m.step or 0))
    ]
    if wrong:
        source.warn(
            f"{file}: at step {wrong[0].step}, {_SCORE} is {wrong[0].value:.6g} and the dump's "
            f"mean is {means[wrong[0].step or 0]:.6g}. A reward function that returns its own "
            "'score' leaves a length penalty out of the dump; or else the files are of different "
            "trainings"
        )
    return logged


def _mean(values: list[float | None]) -> float | None:
    return mean(np.array(values, dtype=np.float64))
