"""Reading a source to its end before anything is stored.

The episodes wait in a temporary file. So damage anywhere leaves the store untouched, and the
content is known, and names the run, before the run is begun.
"""

import hashlib
import pickle
from collections import Counter
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from itertools import chain
from typing import IO

from rollbook.errors import InputError
from rollbook.files.text import DamagedError
from rollbook.formats.detection import Format
from rollbook.formats.hashing import canonical, episode_content, short_id
from rollbook.formats.shared.source import Draft, Source, reading
from rollbook.records.episode import Episode
from rollbook.redaction import redact

# A batch is one transaction, which other writers of the store wait for.
_BATCH_EPISODES = 250
_BATCH_CHARACTERS = 4 * 2**20


@dataclass(eq=False)
class Staged:
    """A run that has been read."""

    draft: Draft
    spool: IO[bytes]
    episode_count: int = 0
    key: str = ""
    """Names its content, however the file was encoded, packed or called."""
    stored_id: str | None = None
    """The run that an earlier import made of the same source, whose key may have been another."""
    first_episode: Episode | None = None
    offsets: list[int] = field(default_factory=list)

    @property
    def run_id(self) -> str:
        return self.stored_id or self.key

    def batches(self) -> Iterator[list[Episode]]:
        for offset in self.offsets:
            self.spool.seek(offset)
            yield pickle.load(self.spool)  # written by this process, in a file without a name

    def episodes(self) -> Iterator[Episode]:
        return chain.from_iterable(self.batches())


def stage(
    source: Source, form: Format, spool: IO[bytes], tick: Callable[[], object]
) -> list[Staged]:
    stager = _Stager(spool)
    try:
        with reading(source.path):
            for part in form.read(source):
                if isinstance(part, Draft):
                    stager.begin(part)
                else:
                    stager.add(part)
                    tick()
            staged = stager.finish()
    except DamagedError as error:
        raise InputError(f"{error}: mend it") from error
    if not any(one.episode_count or one.draft.metrics or one.draft.is_export for one in staged):
        raise InputError(f"{source.path} holds no episodes and no logged figures: check the file")
    return staged


class _Stager:
    def __init__(self, spool: IO[bytes]) -> None:
        self._spool = spool
        self._staged: list[Staged] = []
        self._digest = hashlib.sha256()
        self._batch: list[Episode] = []
        self._size = 0
        self._repeats: Counter[object] = Counter()

    def begin(self, draft: Draft) -> None:
        self._flush()
        self._repeats.clear()
        self._staged.append(Staged(draft, self._spool))

    def add(self, episode: Episode) -> None:
        current = self._staged[-1]
        if "sample" not in episode.model_fields_set:
            problem = episode.task, episode.seed, episode.train_step
            episode.sample = self._repeats[problem]
            self._repeats[problem] += 1
        content = episode_content(episode)
        self._digest.update(content)
        if episode.error and not current.draft.is_export:
            episode.error = redact(episode.error)
        current.episode_count += 1
        current.first_episode = current.first_episode or episode
        self._batch.append(episode)
        self._size += len(content)
        if len(self._batch) >= _BATCH_EPISODES or self._size >= _BATCH_CHARACTERS:
            self._flush()

    def finish(self) -> list[Staged]:
        self._flush()
        for one in self._staged:
            draft = one.draft
            facts = [one.episode_count, draft.date, draft.stamp, sorted(draft.metrics, key=repr)]
            self._digest.update(canonical(facts))
        for index, one in enumerate(self._staged):
            own_id = one.draft.origin_id if one.draft.is_export else None
            one.key = own_id or short_id(self._digest.hexdigest(), index)
        return self._staged

    def _flush(self) -> None:
        if self._batch:
            self._staged[-1].offsets.append(self._spool.tell())
            pickle.dump(self._batch, self._spool, pickle.HIGHEST_PROTOCOL)
            self._batch, self._size = [], 0
