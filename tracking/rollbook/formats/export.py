"""What a format's writer is given: the runs to export, and the file to write to."""

import gzip
from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import IO, cast

from rollbook.errors import RollbookError
from rollbook.files.text import replacing
from rollbook.records.episode import Episode
from rollbook.records.run import Run
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection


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


@contextmanager
def open_output(target: Path | IO[bytes]) -> Iterator[IO[bytes]]:
    """A file appears only once it is complete, and is compressed if its name ends in `.gz`."""
    if isinstance(target, Path):
        with replacing(target, "--output") as file:
            if target.suffix.lower() == ".gz":
                with gzip.GzipFile(target.name, "wb", compresslevel=6, fileobj=file) as compressed:
                    yield cast(IO[bytes], compressed)
            else:
                yield file
        return
    try:
        yield target
        target.flush()
    except BrokenPipeError:  # the reader stopped early, as `head` does
        raise
    except OSError as error:
        raise RollbookError(f"the export is incomplete ({error.strerror or error})") from error
