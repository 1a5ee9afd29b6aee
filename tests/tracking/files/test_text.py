"""Encodings and compression."""

import hashlib
import os
import random
import re
from pathlib import Path

import pytest

from rollbook import InputError
from rollbook.files.json_files import read_records
from rollbook.files.tables import read_rows
from rollbook.files.text import DamagedError, TornError, open_text, read_text, uncompressed_name
from rollbook.formats.source import Source
from tests.tracking.files.common import COMPRESSORS, write

TEXT = "step;coût €\n1;“naïve” ±5°\n"
compressions = pytest.mark.parametrize("compress", COMPRESSORS.values(), ids=COMPRESSORS)


@pytest.mark.parametrize("compress", [bytes, *COMPRESSORS.values()], ids=["plain", *COMPRESSORS])
@pytest.mark.parametrize("ending", ["\n", "\r\n", "\r"])
@pytest.mark.parametrize(
    "encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32", "cp1252"]
)
def test_the_text_and_its_stored_hash_do_not_depend_on_how_it_was_saved(encoding, ending, compress):
    path = write(compress(TEXT.replace("\n", ending).encode(encoding)))
    assert read_text(path, "it") == TEXT
    expected = hashlib.sha256(hashlib.sha256(TEXT.encode()).digest()).hexdigest()
    assert Source(path).hash_files([path]) == expected


def test_windows_1252_is_found_however_late_it_shows_and_gets_one_warning(caplog, tmp_path):
    valid = "é日本" * 90_000  # the ends of the buffers fall within characters
    for text, encoding in ((valid, "utf-8"), ("Ã©Ã¨", "utf-8"), (valid, "utf-16")):
        assert read_text(write(text.encode(encoding)), "it") == text
    assert caplog.messages == []
    text = "plain\n" * 100_000 + "Gruß“\n" + TEXT * 9
    path = write(text.encode("cp1252"), tmp_path / "late")
    assert read_text(path, "it") == read_text(path, "it") == text
    [warning] = caplog.messages
    assert "late is not valid UTF-8, so it is read as Windows-1252" in warning


def test_a_line_in_another_encoding_is_named_and_does_not_change_the_others():
    line = '{"a": "é"}\n'
    path = write(line.encode("cp1252") + line.encode() * 3 + line.encode()[:-4])
    first, *others, torn = (value for _, value in read_records(path))
    assert re.match("file, line 1 .*not in the encoding of the rest", str(first))
    assert (others, type(torn)) == ([{"a": "é"}] * 3, TornError)
    with pytest.raises(InputError, match="save it as UTF-8"):
        read_text(path, "it")
    [_, (_, row), _] = read_rows(
        write(b"a,b\n" + "1,é\n".encode() + b"2,\xe9\n" + "3,é\n".encode())
    )
    assert str(row).startswith("file, line 3 has bytes")


def test_a_pipe_is_read_once():
    reading, writing = os.pipe()
    os.write(writing, TEXT.encode("cp1252"))
    os.close(writing)
    assert read_text(Path(f"/dev/fd/{reading}"), "it") == TEXT
    os.close(reading)


@compressions
def test_the_content_decides_the_compression_and_not_the_name(compress):
    assert read_text(write(TEXT, "a.gz"), "it") == TEXT
    assert read_text(write(compress(TEXT.encode()), "a.xz"), "it") == TEXT


@compressions
def test_concatenated_compressed_files_are_read_to_the_end(compress):
    assert read_text(write(compress(b"a\n") + compress(b"b\n")), "it") == "a\nb\n"


@compressions
def test_a_truncated_compressed_file_gives_its_start_and_then_an_error(compress):
    rng = random.Random(0)
    lines = [rng.randbytes(500).hex() + "\n" for _ in range(1200)]
    read = []
    with (
        open_text(write(compress("".join(lines).encode())[:-20_000])) as file,
        pytest.raises(DamagedError, match="file cannot be read to its end"),
    ):
        read.extend(file)
    assert len(read) > 800
    assert read == lines[: len(read)]


def test_a_name_without_its_compression_suffix():
    names = ["a.csv", "a.csv.gz", "a.csv.XZ", "a.csv.zst", "a.csv.bz2"]
    assert {uncompressed_name(Path("in", name)) for name in names} == {"a.csv"}
