"""Reading a source completely before anything is stored.

The episodes wait in a temporary file. An error anywhere in the source thus leaves the store
untouched, and the run's id, a hash of its content, is known before the run is created.
"""

import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, field
from datetime import UTC, datetime
from functools import cache, cached_property
from importlib.metadata import entry_points
from typing import IO, Any

from rollbook.errors import InputError
from rollbook.files.text import DamagedError
from rollbook.formats import Format
from rollbook.formats.hashing import canonical, episode_content, files_hash, short_id
from rollbook.formats.source import Draft, Source, reading
from rollbook.records.episode import Episode
from rollbook.records.masking import mask_secrets, secrets_of_run
from rollbook.records.run import LATEST, Run
from rollbook.records.values import plain
from rollbook.redaction import Secret, redact, redact_settings, secrets_in_environment
from rollbook.rollout.loading import ENTRY_POINT_GROUP
from rollbook.store.episodes import EncodedEpisode

FORMAT, SOURCE_HASH, KEY, FOLDERS = "format", "source_sha256", "source_key", "source_folders"
"""Keys of an imported run's provenance."""

# A batch is one transaction, which other writers to the store must wait for.
_BATCH_EPISODES = 250
_BATCH_CHARACTERS = 4 * 2**20


@dataclass(eq=False)
class Staged:
    """A run that has been read but not stored."""

    draft: Draft
    spool: IO[bytes]
    episode_count: int = 0
    key: str = ""
    """A hash of its content, independent of the file's name, encoding and compression."""
    stored_id: str | None = None
    """The run that an earlier import made from the same source, possibly under another key."""
    first_episode: Episode | None = None
    _offsets: list[int] = field(default_factory=list)
    _batch: list[EncodedEpisode] = field(default_factory=list)
    _batch_size: int = 0
    _samples: Counter[object] = field(default_factory=Counter)

    @property
    def run_id(self) -> str:
        return self.stored_id or self.key

    @cached_property
    def _secrets(self) -> set[Secret]:
        return {*secrets_of_run(self.draft.run), *secrets_in_environment()}

    def add(self, episode: Episode) -> bytes:
        """Add an episode, and return its content for the hash."""
        if "sample" not in episode.model_fields_set:
            problem = episode.task, episode.seed, episode.train_step
            episode.sample = self._samples[problem]
            self._samples[problem] += 1
        content = episode_content(episode)
        if episode.error and not self.draft.is_export:
            episode.error = redact(episode.error)
        self.episode_count += 1
        self.first_episode = self.first_episode or episode
        self._batch.append(EncodedEpisode.of(mask_secrets(episode, self._secrets)))
        self._batch_size += len(content)
        if len(self._batch) >= _BATCH_EPISODES or self._batch_size >= _BATCH_CHARACTERS:
            self.flush()
        return content

    def flush(self) -> None:
        if self._batch:
            self._offsets.append(self.spool.tell())
            pickle.dump(self._batch, self.spool, pickle.HIGHEST_PROTOCOL)
            self._batch, self._batch_size = [], 0

    def batches(self) -> Iterator[list[EncodedEpisode]]:
        for offset in self._offsets:
            self.spool.seek(offset)
            yield pickle.load(self.spool)  # written by this process, to an anonymous file

    def episodes(self) -> Iterator[Episode]:
        return (encoded.decode() for batch in self.batches() for encoded in batch)


def choose_columns(source: Source, form: Format, columns: Mapping[str, str]) -> None:
    for name in columns.keys() - set(form.columns):
        fix = f"use {', '.join(form.columns)}" if form.columns else "leave it out"
        raise InputError(f"--column {name} does not apply to {source.path}, of {form.name}: {fix}")
    source.columns = columns


def stage(
    source: Source, form: Format, spool: IO[bytes], on_episode: Callable[[], object]
) -> list[Staged]:
    """Read the runs of a source. A change to what is hashed here changes their ids."""
    staged: list[Staged] = []
    digest, read = hashlib.sha256(), form.load(form.read)
    try:
        with reading(source.path):
            for part in read(source):
                if isinstance(part, Draft):
                    if staged:
                        staged[-1].flush()
                    staged.append(Staged(part, spool))
                else:
                    digest.update(staged[-1].add(part))
                    on_episode()
            for one in staged:
                one.flush()
                draft, metrics = one.draft, sorted(one.draft.metrics, key=repr)
                digest.update(canonical([one.episode_count, draft.date, draft.identity, metrics]))
    except DamagedError as error:
        raise InputError(f"{error}: fix the file and import it again") from error
    if not any(one.episode_count or one.draft.metrics or one.draft.is_export for one in staged):
        raise InputError(f"{source.path} contains no episodes and no metrics: check the file")
    for index, one in enumerate(staged):
        exported_id = one.draft.origin_id if one.draft.is_export else None
        one.key = exported_id or short_id(digest.hexdigest(), index)
    return staged


def runs_to_store(
    staged: list[Staged], source: Source, form: Format, label: str | None, env: str | None
) -> list[tuple[Staged, Run]]:
    """Complete each run. `label` replaces the file's, and `env` is used if the file names none."""
    files = source.files or [source.path]
    modified = datetime.fromtimestamp(max(path.stat().st_mtime for path in files), UTC)
    provenance: dict[str, Any] = {"imported_from": str(source.path.absolute()), FORMAT: form.name}
    if not all(one.draft.is_export for one in staged):
        chosen = f" {sorted(source.columns.items())}" * bool(source.columns)
        provenance[SOURCE_HASH] = "" if source.parts else files_hash(files) + chosen
    if form.parts:
        provenance[FOLDERS] = source_folders(source)

    def complete(draft: Draft) -> Run:
        run = draft.run
        name, its_env = label or run.label, env if run.env is None else run.env
        changes: dict[str, Any] = {
            "label": name if name.strip() and name != LATEST else f"imported-{name.strip()}",
            "created_at": draft.date or modified,
            "params": redact_settings(plain(run.params)),
            "env": its_env and redact(its_env),
            "policy": run.policy and redact(run.policy),
            "error": run.error and redact(run.error),
        }
        if not draft.is_export:
            changes["env_traits"] = run.env_traits.model_copy(update=_traits(its_env), deep=True)
            changes["provenance"] = provenance | ({KEY: draft.key} if draft.key else {})
        if run.status == "running":  # exported while it ran, or the reader kept the default
            changes["status"] = "interrupted" if draft.is_export else "finished"
        if run.finished_at is None and (run.status == "running" or not draft.is_export):
            changes["finished_at"] = changes["created_at"]
        return run.model_copy(update=changes)

    return [(one, complete(one.draft)) for one in staged]


def source_folders(source: Source) -> list[str]:
    """By these a growing source is known again, even when it has gained a second folder."""
    top = source.path.resolve()
    within = {file.resolve().parent for file in source.files if file.name[0].isdigit()}
    return sorted(map(str, within or [top]))


@cache
def _traits(env: str | None) -> dict[str, Any]:
    """What an installed environment declares. A file cannot cause any other code to be loaded."""
    for entry in entry_points(group=ENTRY_POINT_GROUP, name=env or ""):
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
