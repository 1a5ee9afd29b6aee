"""Encodings and compression."""

import hashlib
import random
from pathlib import Path

import pytest

from rollbook.files.text import DamagedError, open_text, read_text, uncompressed_name
from rollbook.formats.hashing import files_hash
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
    assert files_hash([path]) == hashlib.sha256(hashlib.sha256(TEXT.encode()).digest()).hexdigest()


def test_windows_1252_is_a_guess_and_gets_one_warning(caplog, tmp_path):
    valid = "é日本" * 9000  # the ends of the buffers fall within characters
    for data in (valid.encode(), valid.encode()[:-1], TEXT.encode("utf-16")):
        read_text(write(data), "it")
    assert caplog.messages == []
    path = write(valid.encode() + TEXT.encode("cp1252") * 999, tmp_path / "mixed")
    assert read_text(path, "it") == read_text(path, "it") == valid + TEXT * 999
    [warning] = caplog.messages
    assert "mixed is not valid UTF-8, so it is read as Windows-1252" in warning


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
