"""Reading a source to its end before anything is stored.

The episodes wait in a temporary file, ready for the store, so that an error anywhere in the source
leaves the store untouched.
"""

import math
import pickle
from collections import Counter
from collections.abc import Container, Iterator, Mapping
from datetime import UTC, datetime
from functools import cache
from importlib.metadata import entry_points
from typing import IO, Any

from tqdm import tqdm

from rollbook.errors import InputError
from rollbook.files.text import DamagedError
from rollbook.formats import Format
from rollbook.formats.source import SOURCE_PART, RunHeader, Source, reading
from rollbook.records.episode import Episode
from rollbook.records.masking import mask_secrets, secrets_of_run
from rollbook.records.run import CHECKPOINT, IMPORTED, LATEST, TRAINING, Run
from rollbook.records.values import plain
from rollbook.redaction import redact, redact_settings, secrets_in_environment
from rollbook.rollout.loading import ENTRY_POINT_GROUP
from rollbook.store.episodes import EncodedEpisode
from rollbook.text import one_line

Part = tuple[str, str]
"""The name and the hash of one file of a growing folder: a verl dump, or a Harbor trial."""

_HELD_OUT_SPLITS = ("eval", "evaluation", "val", "valid", "validation", "dev", "test")
# A batch is one transaction, which other writers to the store must wait for.
_BATCH_EPISODES, _BATCH_BYTES = 250, 4 * 2**20


class StagedRun:
    """A run that has been read but not stored."""

    def __init__(
        self, header: RunHeader, spool: IO[bytes], stored_tasks: Mapping[str, int]
    ) -> None:
        """`stored_tasks` counts each task's stored episodes, which further samples follow."""
        self.header, self._spool, self._stored_tasks = header, spool, stored_tasks
        self.episode_count, self.error_count, self.reward_sum = 0, 0, 0.0
        self.train_steps: set[int] = set()
        self.entries: list[tuple[int, int, Part | None]] = []
        """For each episode that is to be stored: its offset and size in the spool, and its part."""
        self._samples: Counter[tuple[str | None, int | None, int | None]] = Counter()
        self._secrets = {*secrets_of_run(header.run), *secrets_in_environment()}

    def count(self, episode: Episode) -> None:
        self.episode_count += 1
        if episode.status == "error":
            self.error_count += 1
        elif episode.total_reward and math.isfinite(episode.total_reward):
            self.reward_sum += episode.total_reward

    def add(self, episode: Episode, part: Part | None) -> None:
        if "sample" not in episode.model_fields_set:
            problem = episode.task, episode.seed, episode.train_step
            episode.sample = self._samples[problem] + self._stored_tasks.get(episode.task or "", 0)
            self._samples[problem] += 1
        if episode.error and not self.header.is_export:
            episode.error = redact(episode.error)
        if episode.train_step is not None:
            self.train_steps.add(episode.train_step)
        encoded = EncodedEpisode.of(mask_secrets(episode, self._secrets))
        self.entries.append((self._spool.tell(), self._spool.write(pickle.dumps(encoded)), part))

    def tasks(self) -> Iterator[str]:
        """The task of each episode that was given a sample number."""
        return (task or "" for task, _, _ in self._samples.elements())

    def batches(self) -> Iterator[list[tuple[Part | None, EncodedEpisode]]]:
        """The episodes with their parts. A part is never split between two batches."""
        batch: list[tuple[Part | None, EncodedEpisode]] = []
        size = 0
        for offset, length, part in self.entries:
            is_full = len(batch) >= _BATCH_EPISODES or size >= _BATCH_BYTES
            if is_full and (part is None or part != batch[-1][0]):
                yield batch
                batch, size = [], 0
            self._spool.seek(offset)
            batch.append((part, pickle.loads(self._spool.read(length))))  # this process wrote it
            size += length
        if batch:
            yield batch


def stage(
    source: Source,
    form: Format,
    spool: IO[bytes],
    stored_parts: Container[Part] = (),
    stored_tasks: Mapping[str | None, Mapping[str, int]] | None = None,
) -> list[StagedRun]:
    """Read the runs of a source, each before its checkpoints, without the parts that are stored."""
    by_header: dict[RunHeader, StagedRun] = {}
    checkpoints: dict[StagedRun, dict[int, StagedRun]] = {}
    title = one_line(f"Reading {source.name}", 40)
    try:
        with reading(source.path):
            items = form.load(form.read)(source)
            for item in tqdm(items, title, unit="episode", disable=None, leave=False):
                if isinstance(item, RunHeader):
                    tasks = {} if item.parent else (stored_tasks or {}).get(item.key, {})
                    current = by_header.get(item) or StagedRun(item, spool, tasks)
                    by_header[item] = current
                    continue
                target = current
                if (step := _checkpoint_step(target.header, item)) is not None:
                    own = checkpoints.setdefault(target, {})
                    if step not in own:
                        own[step] = StagedRun(RunHeader(target.header.run), spool, {})
                    target = own[step]
                target.count(item)
                part = tuple(item.metadata[SOURCE_PART]) if form.parts else None
                if part not in stored_parts:
                    target.add(item, part)
    except DamagedError as error:
        raise InputError(f"{error}: fix the file and import it again") from error
    staged = [
        run for one in by_header.values() for run in _as_training(one, checkpoints.get(one, {}))
    ]
    if not any(one.episode_count or one.header.metrics or one.header.is_export for one in staged):
        raise InputError(f"{source.path} contains no episodes and no metrics: check the file")
    return staged


def _may_be_training(header: RunHeader) -> bool:
    return header.run.kind == IMPORTED and not (header.is_export or header.parent)


def _checkpoint_step(header: RunHeader, episode: Episode) -> int | None:
    """The step of the checkpoint that an episode evaluates, if its file mixes several."""
    step = episode.metadata.get("checkpoint_step")
    if step is None and episode.split and episode.split.lower() in _HELD_OUT_SPLITS:
        step = episode.train_step
    return step if type(step) is int and 0 <= step < 10**18 and _may_be_training(header) else None


def _as_training(staged: StagedRun, checkpoints: dict[int, StagedRun]) -> list[StagedRun]:
    """Episodes of several steps are a training, and its held-out episodes are its checkpoints."""
    run = staged.header.run
    if len({*staged.train_steps, *checkpoints}) > 1 and _may_be_training(staged.header):
        for step, checkpoint in checkpoints.items():
            own = run.model_copy(update={"kind": CHECKPOINT, "checkpoint_step": step, "params": {}})
            checkpoint.header = RunHeader(own, staged.header.date, parent=staged.header)
        run.kind = TRAINING
        return [staged, *(checkpoints[step] for step in sorted(checkpoints))]
    for other in checkpoints.values():
        staged.entries = sorted(staged.entries + other.entries)
        staged.episode_count += other.episode_count
        staged.error_count += other.error_count
        staged.reward_sum += other.reward_sum
    return [staged]


def complete_run(
    header: RunHeader,
    source: Source,
    provenance: dict[str, Any],
    label: str | None,
    env: str | None,
) -> Run:
    """The run as it is stored. `label` replaces the file's, and `env` is used if it names none."""
    run = header.run
    label, env = label or run.label, env if run.env is None else run.env
    date = header.date
    if date is None:
        modified = max(path.stat().st_mtime for path in source.files or [source.path])
        date = datetime.fromtimestamp(modified, UTC)
    changes: dict[str, Any] = {
        "label": label if label.strip() and label != LATEST else f"imported-{label.strip()}",
        "created_at": date,
        "params": redact_settings(plain(run.params)),
        "env": env and redact(env),
        "policy": run.policy and redact(run.policy),
        "error": run.error and redact(run.error),
    }
    if not header.is_export:
        changes["env_traits"] = run.env_traits.model_copy(update=_traits(env), deep=True)
        changes["provenance"] = run.provenance | provenance
    if run.status == "running":  # it was exported while it ran, or the reader kept the default
        changes["status"] = "interrupted" if header.is_export else "finished"
    if run.finished_at is None and (run.status == "running" or not header.is_export):
        changes["finished_at"] = date
    return run.model_copy(update=changes)


@cache
def _traits(env: str | None) -> dict[str, Any]:
    """What an installed environment declares. A file cannot cause any other code to be loaded."""
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=env) if env else ():
        try:
            environment = entry.load()
            outcomes = environment.outcomes.items()
            return {
                "outcomes": {name: "flag" if of is bool else "number" for name, of in outcomes},
                "lower_is_better": sorted(environment.lower_is_better),
            }
        except Exception:  # it is a factory function, or fails to load; traits are optional
            break
    return {}
