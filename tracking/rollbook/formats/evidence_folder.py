"""The evidence folder of a training: its logs, and the evaluations before and after."""

from collections.abc import Iterable
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.analysis import estimates
from rollbook.files.json_files import read_records
from rollbook.files.tables import find_table
from rollbook.files.text import DamagedError, uncompressed_name
from rollbook.formats import collector, jsonl, logs
from rollbook.formats.source import (
    RunHeader,
    RunsAndEpisodes,
    Source,
    disagrees,
    document,
    reading,
)
from rollbook.formats.values import object_at
from rollbook.records.run import IMPORTED, TRAINING, Run

_LOGS = {
    "training_log.csv": "",
    "reward_components.csv": "reward_components/",
    "checkpoint_evals.csv": "checkpoint_evals/",
}
_EVALUATIONS = {"pre_eval.jsonl": "pre", "post_eval.jsonl": "post"}
_SUMMARY = "before_after_metrics.json"
_REPORTED_NAMES = {
    "n": "episode_count",
    "success_rate": "success_rate",
    "mass_acc": "mass_correct_rate",
    "channel_acc": "channel_correct_rate",
}


def members(files: Iterable[Path]) -> list[Path]:
    """The evidence files among `files`. It takes at least two to make an evidence folder."""
    found = {_name(path): path for path in sorted(files, reverse=True)}
    known = [found[name] for name in (*_LOGS, *_EVALUATIONS, _SUMMARY) if name in found]
    return known if len(known) > 1 else []


def _name(path: Path) -> str:
    return uncompressed_name(path).lower()


def read(source: Source) -> RunsAndEpisodes:
    files = {_name(path): path for path in source.files}
    training = RunHeader(Run(label=source.name, kind=TRAINING))
    for name, prefix in _LOGS.items():
        if name in files and (table := find_table(files[name])):
            training.metrics += logs.csv_metrics(table, source, training.run, prefix)
        elif name in files and files[name].stat().st_size:
            source.damaged(DamagedError(f"{files[name]} has no header with a step column"))
    yield training

    # With no log the length is unknown, and the two evaluations still need an order.
    last_step = max([1, *(metric.step or 0 for metric in training.metrics)])
    reported = _read_summary(files[_SUMMARY], source) if _SUMMARY in files else {}
    for (name, side), step in zip(_EVALUATIONS.items(), (0, last_step), strict=True):
        if name in files:
            run = Run(label=source.name, kind=IMPORTED, checkpoint_step=step)
            header = RunHeader(run, parent=training)
            yield from _evaluation(source, files[name], header, reported.get(side, {}))
            training.run.env = training.run.env or run.env


def _read_summary(path: Path, source: Source) -> dict[str, dict[str, Any]]:
    summary = document(path)
    source.damaged(summary.damage)
    with reading(path):
        return {side: object_at(summary.members, side) for side in _EVALUATIONS.values()}


def _evaluation(
    source: Source, path: Path, header: RunHeader, reported: dict[str, Any]
) -> RunsAndEpisodes:
    header.reported_metrics = {
        ours: reported[theirs] for theirs, ours in _REPORTED_NAMES.items() if theirs in reported
    }
    totals = []
    for index, episode in enumerate(source.convert(read_records(path), jsonl.episode)):
        if index == 0:
            yield header
        collector.note_environment(header.run, episode)
        if episode.status != "error":
            totals.append(
                episode.total_reward if episode.env_reward is None else episode.env_reward
            )
        yield episode
    # The folder's summary uses the environment's own total reward, unlike Rollbook's.
    known = np.array(totals, dtype=np.float64)
    known = known[np.isfinite(known)]
    for name, statistic in (("mean_reward", estimates.mean), ("median_reward", estimates.median)):
        if disagrees(reported.get(name), computed := statistic(known)):
            source.warn(
                f"{_SUMMARY} says that the {name} of {path} is {reported[name]:.6g}, "
                f"but the episodes give {computed:.6g}"
            )
