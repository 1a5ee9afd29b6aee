"""Zip archives of JSON files."""

import lzma
import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path

from rollbook.errors import first_line
from rollbook.files.json_files import invalid_json, parse
from rollbook.files.text import (
    MAX_RECORD,
    DamagedError,
    Placed,
    check_ratio,
    starts_with,
    too_large,
)

# Inspect compresses with Zstandard, which Python's own zipfile reads from 3.14.
if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

# A read decompresses all that it takes in, so small reads bound an entry that understates its size.
_CHUNK = 4096
_FAILURES = (
    zipfile.BadZipFile,
    ZstdError,
    zlib.error,
    lzma.LZMAError,
    OSError,
    EOFError,
    RuntimeError,
    ValueError,
    OverflowError,
)


def is_archive(path: Path) -> bool:
    return starts_with(path, b"PK\x03\x04")


class Archive:
    def __init__(self, path: Path, file: zipfile.ZipFile) -> None:
        self._path, self._file = path, file
        self._entries: dict[str, list[zipfile.ZipInfo]] = {}
        for entry in file.infolist():
            self._entries.setdefault(entry.filename, []).append(entry)
        self.names = list(self._entries)

    def is_repeated(self, name: str) -> bool:
        return len(self._entries[name]) > 1

    def check_size(self) -> None:
        check_ratio(self._path, sum(entry.file_size for entry in self._file.infolist()))

    def read(self, name: str) -> Placed:
        """The last entry with this name. Its value is a `DamagedError` if it cannot be read."""
        return self._read(self._entries[name][-1])

    def read_all(self, name: str) -> Iterator[Placed]:
        """Every entry with this name, in the order in which they were written."""
        return map(self._read, self._entries[name])

    def _read(self, info: zipfile.ZipInfo) -> Placed:
        place = f"{self._path}, {info.filename}"
        if info.file_size > MAX_RECORD:
            raise too_large(place, MAX_RECORD)
        try:
            with self._file.open(info) as entry:
                data = b"".join(iter(lambda: entry.read(_CHUNK), b""))
            return place, parse(data.decode("utf-8-sig").strip())[0]
        except JSONDecodeError as error:
            return place, DamagedError(invalid_json(f"{place}, line {error.lineno}", error.msg))
        except _FAILURES as error:
            return place, DamagedError(f"{place} cannot be decompressed ({first_line(error)})")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    try:
        file = zipfile.ZipFile(path)
    except _FAILURES as error:
        raise DamagedError(f"{path} is not a valid zip archive ({first_line(error)})") from error
    with file:
        yield Archive(path, file)
