"""Parquet files, a few rows at a time."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from pathlib import Path
from typing import IO, Any

from rollbook.errors import InputError, first_line
from rollbook.files.text import (
    MAX_RECORD,
    DamagedError,
    Placed,
    check_ratio,
    starts_with,
    too_large,
)

_ROWS_AT_ONCE = 16


def is_parquet(path: Path) -> bool:
    return starts_with(path, b"PAR1")


def columns(path: Path) -> set[str]:
    with _opened(path) as file:
        return set(file.schema_arrow.names)


def read_rows(path: Path) -> Iterator[Placed]:
    with _opened(path) as file:
        groups = map(file.metadata.row_group, range(file.num_row_groups))
        check_ratio(path, sum(group.total_byte_size for group in groups))
        count = size = 0
        for batch in file.iter_batches(_ROWS_AT_ONCE):
            # A repeated value is stored once, so the rows can be larger than the file states.
            size += batch.nbytes
            check_ratio(path, size)
            for index, row in enumerate(batch.to_pylist()):
                count += 1
                if batch.nbytes > MAX_RECORD and batch.slice(index, 1).nbytes > MAX_RECORD:
                    raise too_large(f"{path}, row {count}", MAX_RECORD)
                yield f"{path}, row {count}", row


def copy_rows(path: Path, positions: Sequence[int], output: IO[bytes]) -> None:
    """Write the rows at these positions as Parquet, keeping the file's types and metadata."""
    import pyarrow.parquet as pq

    with _opened(path) as file:
        rows = file.read().take(positions)
    pq.write_table(rows, output)


@contextmanager
def _opened(path: Path) -> Iterator[Any]:
    import pyarrow as pa  # slow to load, and few imports need it
    import pyarrow.parquet as pq

    try:
        with path.open("rb") as raw, pq.ParquetFile(raw) as file:
            yield file
    except InputError:
        raise
    except (pa.ArrowException, OSError, ValueError, OverflowError) as error:
        raise DamagedError(f"{path} cannot be read as Parquet ({first_line(error)})") from error
