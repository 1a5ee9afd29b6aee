"""Users' files: read as editors and shells really save them, and replaced whole or not at all."""

import codecs
import gzip
import json
import os
import re
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import IO

from tracking.errors import InputError, writing_to

_GZIP_HEADER = b"\x1f\x8b"
_SQLITE_HEADER = b"SQLite format 3\0"


def decode(data: bytes) -> str:
    """UTF-8, 16 or 32, with or without a byte-order mark; anything else is a UnicodeError."""
    # Wide encodings pad each ASCII character with zeros. Without any, two bytes that look like
    # a mark are only garbage.
    is_wide = data.count(0) * 8 >= len(data)
    encoding = json.detect_encoding(data) if is_wide else "utf-8"
    return data.decode(encoding).lstrip(codecs.BOM_UTF8.decode())


def read_text(path: Path, option: str) -> str:
    """A file's text with plain newlines. `option` is how the user named the file."""
    try:
        data = path.read_bytes()
        if data.startswith(_GZIP_HEADER):
            data = gzip.decompress(data)
    except (OSError, EOFError, zlib.error) as error:
        reason = getattr(error, "strerror", None) or error
        raise InputError(f"cannot read {path} ({reason}): check {option}") from error
    try:
        text = decode(data)
    except UnicodeError:
        text = data.decode("cp1252", errors="replace")  # what Windows editors call ANSI
    return text.replace("\r\n", "\n").replace("\r", "\n")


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
    if not main.is_file():
        return False
    with main.open("rb") as file:
        return file.read(len(_SQLITE_HEADER)) == _SQLITE_HEADER
