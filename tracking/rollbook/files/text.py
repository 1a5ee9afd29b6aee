"""Reading text files however they were encoded or compressed, and replacing files atomically."""

import codecs
import io
import logging
import math
import os
import re
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import cache
from itertools import count
from pathlib import Path
from statistics import mode
from typing import IO, Any, BinaryIO, cast

import psutil

from rollbook.errors import InputError, first_line, writing_to

BOM = "\ufeff"
COMPRESSION_SUFFIXES = (".gz", ".xz", ".zst", ".bz2")
MAX_RECORD = 64 * 2**20
"""The most characters in one record: a table's row, an archive's entry, or indented JSON."""
MAX_LINE = max(MAX_RECORD, psutil.virtual_memory().total // 8)
"""The most characters in one line of JSON Lines. Importing takes several times that in memory."""
MAX_RATIO, RATIO_APPLIES_FROM = 500, 128 * 2**20
"""A file may not decompress to over this many times its size and also over this many bytes."""
UNDECODED = "has bytes that are not in the encoding of the rest of the file"

_UTF8, _WINDOWS = "utf_8", "cp1252"
_ENCODINGS = [_UTF8, "utf_16", "utf_32", _WINDOWS]
_UNMARKED_ENCODINGS = ["utf_16_le", "utf_16_be", "utf_32_le", "utf_32_be"]
_WIDE_MARKS = (codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE, codecs.BOM_UTF32_BE)
_ESCAPED_BYTE = re.compile("[\udc80-\udcff]")
_HEAD, _CHUNK, _SAMPLE_LINES = 256, 2**16, 5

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


def _detect_encoding(sample: bytes) -> str:
    """The encoding of a sample: UTF-8 if it can be, and otherwise the likeliest one."""
    from charset_normalizer import from_bytes  # slow to load, and ASCII does not need it

    # Without a byte-order mark, almost any bytes are valid UTF-16.
    is_wide = 0 in sample[:2] and sample.count(0) * 8 >= len(sample)
    candidates = _UNMARKED_ENCODINGS if is_wide else _ENCODINGS
    # No threshold, since JSON and progress bars look like noise to the detector.
    matches = from_bytes(sample, cp_isolation=candidates, threshold=math.inf)
    names = [name for match in matches for name in match.could_be_from_charset]
    return names[0] if names and _UTF8 not in names else _UTF8


def decode(data: bytes) -> str:
    """Decode a program's output. Anything but UTF-8, 16 or 32 is a UnicodeError."""
    encoding = _encoding(io.BufferedReader(io.BytesIO(data)))
    return data.decode(_UTF8 if encoding == _WINDOWS else encoding).lstrip(BOM)


def is_undecoded(text: str) -> bool:
    """Whether text from `open_text` has bytes that are invalid in its file's encoding."""
    return not text.isascii() and _ESCAPED_BYTE.search(text) is not None


class _CheckedBytes(io.RawIOBase):
    """A file's decompressed bytes, checked against the size limit."""

    def __init__(self, path: Path, data: IO[bytes], is_compressed: bool) -> None:
        self._path, self._data, self.is_compressed = path, data, is_compressed
        self._size = 0

    def readable(self) -> bool:
        return True

    def readinto(self, buffer: Any) -> int:
        try:
            size = cast(io.BufferedIOBase, self._data).readinto1(buffer)
        except Exception as error:  # each decompressor has error classes of its own
            reason = first_line(error)
            raise DamagedError(f"{self._path} cannot be read to its end ({reason})") from error
        self._size += size
        if self.is_compressed:
            check_ratio(self._path, self._size)
        return size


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


def _encoding(data: io.BufferedReader) -> str:
    """The encoding that a byte-order mark names, or that of the first lines that are not ASCII."""
    if (head := data.peek()[:_HEAD]).startswith(_WIDE_MARKS):
        return _detect_encoding(head[:4])
    if 0 in head[:2]:
        return _detect_encoding(head)
    while chunk := data.read1(_CHUNK):
        if not chunk.isascii():
            lines = (chunk + data.readline(MAX_RECORD)).splitlines()
            samples = [line for line in lines if not line.isascii()][:_SAMPLE_LINES]
            return mode(map(_detect_encoding, samples))  # so that one damaged line does not decide
    return _UTF8


def _file_encoding(path: Path, _version: object) -> str:
    with suppress(DamagedError), _open_bytes(path) as raw:
        return _encoding(io.BufferedReader(raw, _CHUNK))
    return _UTF8


_remembered_encoding = cache(_file_encoding)  # an import opens each file several times


@cache
def _warn_of_cp1252(path: Path, _version: object) -> None:
    logging.getLogger("rollbook").warning(
        "%s is not valid UTF-8, so it is read as Windows-1252: if it has another encoding, "
        "save it as UTF-8",
        path,
    )


@contextmanager
def open_text(path: Path, option: str = "the path") -> Iterator[IO[str]]:
    """A file's text, with universal newlines. `option` is how the user named the file."""
    with _open_bytes(path, option) as raw:
        data: io.BufferedReader[Any] = io.BufferedReader(raw, _CHUNK)
        stat = path.stat()
        version = stat.st_ino, stat.st_size, stat.st_mtime_ns
        if path.is_file():
            detect = _remembered_encoding if stat.st_size > _CHUNK else _file_encoding
            encoding = detect(path, version)
        else:  # a pipe can be read only once
            content = data.read()
            data = io.BufferedReader(io.BytesIO(content))
            encoding = _encoding(io.BufferedReader(io.BytesIO(content)))
        if encoding == _WINDOWS and 0 not in data.peek():  # a binary file gets an error instead
            _warn_of_cp1252(path, version)
        errors = "surrogateescape" if encoding in (_UTF8, _WINDOWS) else "replace"
        yield io.TextIOWrapper(data, "utf_8_sig" if encoding == _UTF8 else encoding, errors)


def check_compression(path: Path) -> None:
    """Refuse a file that decompresses past the limit now, and not after minutes of parsing."""
    with suppress(DamagedError), _open_bytes(path) as raw:
        while raw.is_compressed and raw.read(2**20):
            pass


def read_lines(path: Path, file: IO[str], limit: int) -> Iterator[str]:
    for number in count(1):
        if not (line := file.readline(limit + 1)):
            return
        if len(line) > limit:
            raise too_large(f"{path}, line {number}", limit)
        yield line.lstrip(BOM)  # in concatenated files, any line may start with a BOM


def read_text(path: Path, option: str) -> str:
    try:
        with open_text(path, option) as file:
            text = file.read().lstrip(BOM)
    except DamagedError as error:
        raise InputError(f"cannot read {path} ({error.__cause__}): check {option}") from error
    if is_undecoded(text):
        raise InputError(f"{path} {UNDECODED}: save it as UTF-8")
    return text


@contextmanager
def replacing(path: Path, option: str) -> Iterator[IO[bytes]]:
    """Open a temporary file that atomically replaces `path` when the block ends."""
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


@contextmanager
def compressed(file: IO[bytes], path: Path) -> Iterator[IO[bytes]]:
    """Compress what is written to a file, if the name that it will have says so."""
    from xopen import xopen

    if (suffix := path.suffix.lower()) not in COMPRESSION_SUFFIXES:
        yield file
        return
    with xopen(cast(BinaryIO, file), "wb", 6, threads=0, format=suffix[1:]) as packed:
        yield packed
