"""Users' files: read as editors and shells really save them, and replaced whole or not at all."""

import codecs
import gzip
import io
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import IO, cast

from rollbook.errors import InputError, writing_to

MARK = "\ufeff"
"""The byte-order mark."""
FREELY_UNPACKED = 128 * 2**20
MAX_PACKING = 500
"""Past `FREELY_UNPACKED` bytes, how many times its own size a file may unpack to."""
_SNIFFED = 4096
_ANSI = "rollbook.ansi"
_GZIP_HEADER = b"\x1f\x8b"
_SQLITE_HEADER = b"SQLite format 3\0"


class DamagedError(InputError):
    """A part of a file cannot be read. The message says where and why; the caller adds the cure."""


class _Unpacking(gzip.GzipFile):
    """Stops a small file from unpacking to an endless one."""

    def read1(self, size: int = -1) -> bytes:
        data = super().read1(size)
        check_unpacked(self.name, self.tell(), cast(IO[bytes], self.fileobj).tell())
        return data


def check_unpacked(path: object, unpacked: int, packed: int) -> None:
    if unpacked > max(FREELY_UNPACKED, MAX_PACKING * packed):
        raise InputError(
            f"{path} unpacks to over {MAX_PACKING} times its size, which is past the limit: "
            "if it is sound, unpack it yourself"
        )


def _encoding(data: bytes) -> str:
    # Wide encodings pad each ASCII character with zeros. Without any, two bytes that look like
    # a mark are only garbage.
    is_marked = data.startswith((codecs.BOM_UTF16_LE, codecs.BOM_UTF16_BE))
    is_wide = data.count(0) * (200 if is_marked else 8) >= len(data)
    return json.detect_encoding(data) if is_wide else "utf-8"


def decode(data: bytes) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark; anything else is a UnicodeError."""
    return data.decode(_encoding(data)).lstrip(MARK)


def _as_ansi(error: UnicodeError) -> tuple[str, int]:
    """Bytes that are not UTF-8, read as what Windows editors call ANSI."""
    bad = cast(UnicodeDecodeError, error)
    return bad.object[bad.start : bad.end].decode("cp1252", errors="replace"), bad.end


codecs.register_error(_ANSI, _as_ansi)


@contextmanager
def open_text(path: Path, option: str) -> Iterator[IO[str]]:
    """A file's text, unpacked and with plain newlines. `option` is how the user named the file."""
    try:
        with path.open("rb") as raw:
            data = _Unpacking(fileobj=raw) if raw.peek().startswith(_GZIP_HEADER) else raw
            encoding = _encoding(data.peek(_SNIFFED)[:_SNIFFED])
            if encoding.startswith("utf-8"):
                yield io.TextIOWrapper(data, "utf-8-sig", _ANSI)
            else:
                yield io.TextIOWrapper(data, encoding, "replace")
    except (gzip.BadGzipFile, EOFError, zlib.error) as error:
        raise DamagedError(f"{path} cannot be unpacked to its end ({error})") from error
    except (OSError, UnicodeError) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} ({reason}): check {option}") from error


def check_gzip(path: Path) -> None:
    """Refuse at once what would otherwise be refused after minutes of reading it line by line."""
    if starts_with(path, _GZIP_HEADER):
        with suppress(OSError, EOFError, zlib.error), _Unpacking(path) as file:
            while file.read1(2**20):
                pass


def read_text(path: Path, option: str) -> str:
    """The same, all at once."""
    try:
        with open_text(path, option) as file:
            return "".join(file).lstrip(MARK)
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
        if _is_database(path):
            raise InputError(f"{path} is part of a database: choose another {option}")
        path.parent.mkdir(parents=True, exist_ok=True)
        draft = path.with_name(f".{path.name}.{os.getpid()}.draft")
        try:
            with draft.open("wb") as file:
                yield file
            draft.replace(path)
        finally:
            draft.unlink(missing_ok=True)


def _is_database(path: Path) -> bool:
    """Whether writing here would destroy a SQLite database, such as the store itself."""
    main = path.with_name(re.sub(r"-(wal|shm|journal)$", "", path.name))
    return main.is_file() and starts_with(main, _SQLITE_HEADER)


def starts_with(path: Path, header: bytes) -> bool:
    try:
        with path.open("rb") as file:
            return file.read(len(header)) == header
    except OSError as error:
        raise InputError(f"cannot read {path} ({error.strerror}): check the path") from error
