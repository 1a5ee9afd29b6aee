"""Reading text files however they were encoded or compressed, and replacing files atomically."""

import codecs
import io
import json
import logging
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from typing import IO, Any, cast

import psutil

from rollbook.errors import InputError, first_line, writing_to

BOM = "\ufeff"
COMPRESSION_SUFFIXES = (".gz", ".xz", ".zst", ".bz2")
MAX_RECORD = 64 * 2**20
"""Characters in one record: a table's row, an archive's entry, or indented JSON."""
MAX_LINE = max(MAX_RECORD, psutil.virtual_memory().total // 8)
"""Characters in one line of JSON Lines. Importing one takes several times its size in memory."""
MAX_RATIO, RATIO_APPLIES_FROM = 500, 128 * 2**20
"""A file may not decompress to over this many times its size and also over this many bytes."""

Placed = tuple[str, Any]
"""A place in a file, such as "a.jsonl, line 3", and the value that was read there."""


class DamagedError(InputError):
    """A part of a file cannot be read. The message says where and why; the caller adds the fix."""


class TornError(DamagedError):
    """The last line is incomplete, as when the program that wrote the file crashed."""


def too_large(place: str, limit: int) -> InputError:
    return InputError(f"{place} is over the limit of {limit // 2**20:,} MB: shorten or remove it")


def check_ratio(path: Path, decompressed: int) -> None:
    if decompressed > RATIO_APPLIES_FROM and decompressed > MAX_RATIO * path.stat().st_size:
        raise InputError(
            f"{path} decompresses to over {MAX_RATIO} times its size, which is the limit: "
            "if you trust the file, decompress it first"
        )


def uncompressed_name(path: Path) -> str:
    """`a.jsonl` for `a.jsonl.xz`."""
    return path.stem if path.suffix.lower() in COMPRESSION_SUFFIXES else path.name


def starts_with(path: Path, header: bytes) -> bool:
    with _reading(path), path.open("rb") as file:
        return file.read(len(header)) == header


def decode(data: bytes) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark. Anything else is a UnicodeError."""
    return data.decode(_encoding(data)).lstrip(BOM)


def _encoding(data: bytes) -> str:
    # Not a statistical detector, which takes short UTF-8 and Windows-1252 files for other
    # encodings. `json` looks at four bytes only, so one stray NUL would make a file UTF-16.
    has_bom = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    is_wide = data.count(0) * (200 if has_bom else 8) >= len(data)
    return json.detect_encoding(data) if is_wide else "utf-8"


def _as_cp1252(error: UnicodeError) -> tuple[str, int]:
    bad = cast(UnicodeDecodeError, error)
    return bad.object[bad.start : bad.end].decode("cp1252", errors="replace"), bad.end


codecs.register_error("rollbook.cp1252", _as_cp1252)


@cache  # an import opens each file several times
def _warn_of_cp1252(path: Path, _modified_at: int) -> None:
    logging.getLogger("rollbook").warning(
        "%s is not valid UTF-8, so it is read as Windows-1252: if it has another encoding, "
        "save it as UTF-8",
        path,
    )


class _CheckedBytes(io.RawIOBase):
    """A file's decompressed bytes, checked against the size limit and for invalid UTF-8."""

    def __init__(self, path: Path, data: IO[bytes], is_compressed: bool) -> None:
        self._path, self._data, self.is_compressed = path, data, is_compressed
        self._size, self.encoding = 0, "utf-8"
        self._utf8 = codecs.getincrementaldecoder("utf-8")()

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            chunk = cast(io.BufferedIOBase, self._data).read1(len(buffer))
        except Exception as error:  # each decompressor has error classes of its own
            reason = first_line(error)
            raise DamagedError(f"{self._path} cannot be read to its end ({reason})") from error
        if not self._size:
            self.encoding = _encoding(chunk[:4096])
        self._size += len(chunk)
        if self.is_compressed:
            check_ratio(self._path, self._size)
        if self.encoding.startswith("utf-8") and b"\0" not in chunk:  # binary files get an error
            try:
                self._utf8.decode(chunk)
            except UnicodeDecodeError:
                self._utf8.reset()
                _warn_of_cp1252(self._path, self._path.stat().st_mtime_ns)
        buffer[: len(chunk)] = chunk
        return len(chunk)


@contextmanager
def _open_bytes(path: Path, option: str = "the path") -> Iterator[_CheckedBytes]:
    from xopen import xopen

    with (
        _reading(path, option),
        # xopen trusts a name over the content, and browsers decompress a .gz without renaming it.
        path.open("rb") as file,
        open(file.fileno(), "rb", closefd=False) as nameless,
        xopen(nameless, "rb", threads=0) as data,
    ):
        yield _CheckedBytes(path, data, is_compressed=data is not nameless)


@contextmanager
def _reading(path: Path, option: str = "the path") -> Iterator[None]:
    try:
        yield
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} ({reason}): check {option}") from error


@contextmanager
def open_text(path: Path, option: str = "the path") -> Iterator[IO[str]]:
    """A file's text, with universal newlines. `option` is how the user named the file."""
    with _open_bytes(path, option) as raw:
        data = io.BufferedReader(raw)
        data.peek()  # the first read finds the encoding
        if raw.encoding.startswith("utf-8"):
            yield io.TextIOWrapper(data, "utf-8-sig", "rollbook.cp1252")
        else:
            yield io.TextIOWrapper(data, raw.encoding, "replace")


def check_gzip(path: Path) -> None:
    """Refuse a file of any compression that is over the limit now, not after minutes of parsing."""
    with suppress(DamagedError), _open_bytes(path) as raw:
        while raw.is_compressed and raw.read(2**20):
            pass


def read_lines(path: Path, file: IO[str], limit: int) -> Iterator[str]:
    for number in count(1):
        if not (line := file.readline(limit + 1)):
            return
        if len(line) > limit:
            raise too_large(f"{path}, line {number}", limit)
        yield line.lstrip(BOM)  # concatenated files have one at each start


def read_text(path: Path, option: str) -> str:
    try:
        with open_text(path, option) as file:
            return "".join(file).lstrip(BOM)
    except DamagedError as error:
        raise InputError(f"cannot read {path} ({error.__cause__}): check {option}") from error


@contextmanager
def replacing(path: Path, option: str) -> Iterator[IO[bytes]]:
    """A file that takes the place of `path` once it is complete."""
    with writing_to(path, option):
        if path.exists() and not path.is_file():  # such as /dev/stdout, which cannot be replaced
            with path.open("wb") as file:
                yield file
            return
        path = path.resolve()
        database = path.with_name(re.sub(r"-(wal|shm|journal)$", "", path.name))
        if database.is_file() and starts_with(database, b"SQLite format 3\0"):
            raise InputError(f"{path} is part of a database: choose another {option}")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)
