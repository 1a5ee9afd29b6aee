"""Zip archives of JSON files."""

import sys
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from json import JSONDecodeError
from pathlib import Path
from typing import Any

from rollbook.errors import first_line
from rollbook.files.json_scanner import MAX_RECORD, parse, too_large, unreadable
from rollbook.files.text import DamagedError, check_unpacked, starts_with

# Inspect compresses with Zstandard, which Python's own zipfile reads from 3.14.
if sys.version_info >= (3, 14):
    import zipfile

    from compression.zstd import ZstdError
else:
    from backports.zstd import ZstdError, zipfile

# Each read unpacks all that it takes in, so an entry that lies about its size is read in sips.
_SIP = 4096
_FAILURES = (
    *(zipfile.BadZipFile, ZstdError, zlib.error),
    *(OSError, EOFError, RuntimeError, UnicodeError, OverflowError),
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
        unpacked = sum(entry.file_size for entry in self._file.infolist())
        check_unpacked(self._path, unpacked, self._path.stat().st_size)

    def read(self, name: str) -> tuple[str, Any]:
        """An entry's place and its value, or a `DamagedError`. Of two of one name, the later."""
        return self._read(self._entries[name][-1])

    def read_all(self, name: str) -> Iterator[tuple[str, Any]]:
        """The same for every entry of that name, in the order in which they were written."""
        return map(self._read, self._entries[name])

    def _read(self, info: zipfile.ZipInfo) -> tuple[str, Any]:
        place = f"{self._path}, {info.filename}"
        if info.file_size > MAX_RECORD:
            raise too_large(place)
        try:
            with self._file.open(info) as entry:
                data = b"".join(iter(lambda: entry.read(_SIP), b""))
            return place, parse(data.decode("utf-8-sig").strip())[0]
        except JSONDecodeError as error:
            return place, DamagedError(unreadable(f"{place}, line {error.lineno}", error))
        except (*_FAILURES, ValueError) as error:
            return place, DamagedError(f"{place} cannot be unpacked ({first_line(error)})")


@contextmanager
def open_archive(path: Path) -> Iterator[Archive]:
    try:
        file = zipfile.ZipFile(path)
    except (*_FAILURES, ValueError) as error:
        raise DamagedError(f"{path} is not a whole zip archive ({first_line(error)})") from error
    with file:
        yield Archive(path, file)
