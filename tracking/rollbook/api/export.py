"""Taking a run out of the store."""

import gzip
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, NamedTuple, cast

from rollbook.errors import InputError, RollbookError
from rollbook.files.text import replacing
from rollbook.formats.export_table import write_csv, write_parquet
from rollbook.formats.jsonl import write_collector_lines, write_own_lines
from rollbook.records.run import Run
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.families import with_checkpoints
from rollbook.store.runs import find_run

_WRITERS: dict[str, Callable[[Store, Sequence[Run], IO[bytes]], int]] = {
    "jsonl": write_own_lines,
    "collector": write_collector_lines,
    "csv": write_csv,
    "parquet": write_parquet,
}


class Exported(NamedTuple):
    runs: list[Run]
    """The run that was named, then its checkpoints."""
    episode_count: int
    format: str


def export_run(
    run: str,
    output: StrPath | IO[bytes],
    *,
    format: str | None = None,
    home: StrPath | None = None,
) -> Exported:
    """Write a run and its checkpoints to a file, which appears only once it is complete.

    `format` is `jsonl`, `collector`, `csv` or `parquet`: by default the file's ending, or else
    `jsonl`. A name that ends in `.gz` is compressed.
    """
    target = output if hasattr(output, "write") else Path(output)
    form = format or _format_of(target)
    if form not in _WRITERS:
        raise InputError(f"there is no format {form!r}: use {', '.join(_WRITERS)}")
    with Store(Home.locate(home)) as store:
        runs = with_checkpoints(store, find_run(store, run))
        with _opened(target) as file:
            return Exported(runs, _WRITERS[form](store, runs, file), form)


def _format_of(target: object) -> str:
    name = target.name.lower().removesuffix(".gz") if isinstance(target, Path) else ""
    ending = Path(name).suffix[1:]
    return ending if ending in _WRITERS else "jsonl"


@contextmanager
def _opened(target: object) -> Iterator[IO[bytes]]:
    if not isinstance(target, Path):
        stream = cast(IO[bytes], target)
        try:
            yield stream
            stream.flush()
        except BrokenPipeError:  # the reader has had enough, as `head` has
            raise
        except OSError as error:
            raise RollbookError(f"the export is incomplete ({error.strerror or error})") from error
        return
    with replacing(target, "--output") as file:
        if target.suffix.lower() == ".gz":
            with gzip.GzipFile(target.name, "wb", compresslevel=6, fileobj=file) as packed:
                yield cast(IO[bytes], packed)
        else:
            yield file
