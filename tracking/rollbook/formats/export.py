"""What a format's writer is given: the runs to export, and the file to write to."""

import json
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, Any

import numpy as np

from rollbook.errors import InputError, RollbookError
from rollbook.files.text import compressed, replacing
from rollbook.formats.values import only
from rollbook.records.episode import Episode
from rollbook.records.frame import Floats, Frame, Integers, numbered
from rollbook.records.message import USER
from rollbook.records.run import Run
from rollbook.rollout.rewards.inputs import RewardInput
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes, read_frame
from rollbook.store.selection import Selection

_MESSAGE_KEYS = ("role", "content", "name", "tool_calls", "tool_call_id")


@dataclass
class Export:
    store: Store
    runs: list[Run]
    """The requested run, followed by its checkpoints."""
    wanted: Selection = field(default_factory=Selection)
    """The filter that their episodes must pass."""
    episode_count: int = 0
    """How many episodes the writer has taken so far."""

    def episodes(self, run: Run) -> Iterator[tuple[int, Episode]]:
        """The run's episodes with their ids, read in batches."""
        for item in read_episodes(self.store, replace(self.wanted, run_ids=[run.run_id])):
            self.episode_count += 1
            yield item


def best_episodes(store: Store, selection: Selection) -> list[int]:
    """The id of each task's best episode, and of its latest among equals."""
    frame = read_frame(store, selection)
    return [int(frame.ids[own[-1]]) for own in _ranked(frame, numbered(frame.tasks)[1])]


def _ranked(frame: Frame, *keys: Integers | Floats) -> list[Integers]:
    """The scored episodes with equal keys, from worst to best: by success, and then by reward."""
    order = np.lexsort([frame.ids, *_merits(frame).T[::-1], *keys[::-1]])
    order = order[~(np.isnan(frame.reward) & np.isnan(frame.success))[order]]
    changes = np.flatnonzero(np.any([np.diff(key[order]) != 0 for key in keys], axis=0))
    return np.split(order, changes + 1) if order.size else []


def _merits(frame: Frame) -> Floats:
    return np.column_stack([frame.success == 1, np.nan_to_num(frame.reward, nan=-np.inf)])


def write_pairs(export: Export, output: IO[bytes]) -> None:
    """The best episode against the worst, for each prompt of each run or training step."""
    ids: list[int] = []
    for run in export.runs:
        frame = read_frame(export.store, replace(export.wanted, run_ids=[run.run_id]))
        keys = numbered(frame.tasks)[1], frame.prompt_hashes, frame.system_hashes
        merits = _merits(frame)
        for own in _ranked(frame, np.nan_to_num(frame.train_step), *keys):
            if not np.allclose(merits[own[-1]], merits[own[0]], rtol=1e-9, atol=1e-12):
                ids += frame.ids[[own[-1], own[0]]].tolist()

    def episodes() -> Iterator[Episode]:
        return (episode for _, episode in read_episodes(export.store, Selection.of_ids(ids)))

    # A dataset's columns have one type, so all rows are text or none is.
    is_text = all(len(one.turns) == 1 and not one.turns[0].messages for one in episodes())
    stream = (_prompt_and_replies(episode, is_text) for episode in episodes())
    for (prompt, chosen), (other_prompt, rejected) in zip(stream, stream, strict=True):
        if prompt and prompt == other_prompt and chosen != rejected:
            pair = {"prompt": prompt, "chosen": chosen, "rejected": rejected}
            output.write(json.dumps(pair).encode() + b"\n")
            export.episode_count += 2
    if not export.episode_count:
        raise InputError(
            f"{export.runs[0].name} has no two replies to one prompt with different rewards: "
            "evaluate with --samples 4 or more, or give fewer filters"
        )


def _prompt_and_replies(episode: Episode, is_text: bool) -> tuple[Any, Any]:
    if not episode.turns:
        return None, None
    first, given = episode.turns[0], RewardInput([], {}).with_replies_of(episode)
    if is_text:
        return first.prompt, given.completion
    asked = [{"role": USER, "content": first.prompt}] if first.prompt else []
    return [only(one, _MESSAGE_KEYS) for one in first.messages or asked], given.replies


@contextmanager
def open_output(target: Path | IO[bytes]) -> Iterator[IO[bytes]]:
    """A file appears only once it is complete, and is compressed if its name says so."""
    if isinstance(target, Path):
        with replacing(target, "--output") as raw, compressed(raw, target) as file:
            yield file
        return
    try:
        yield target
        target.flush()
    except BrokenPipeError:  # the reader stopped early, as `head` does
        raise
    except OSError as error:
        raise RollbookError(f"the export is incomplete ({error.strerror or error})") from error
