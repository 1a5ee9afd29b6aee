"""Content hashes, by which an import recognises runs and files that are already stored."""

import hashlib
import json
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path
from typing import Any

from rollbook.files.archives import is_archive
from rollbook.files.parquet import is_parquet
from rollbook.files.text import DamagedError, open_text
from rollbook.formats.packing import MANY_TURNS, pack
from rollbook.records.episode import Episode, Message

_CHUNK = 2**20


def canonical(value: Any) -> bytes:
    return json.dumps(value, sort_keys=True, default=str).encode()


def short_id(*parts: Any) -> str:
    return hashlib.sha256(canonical(parts)).hexdigest()[:12]


def episode_content(episode: Episode) -> bytes:
    """An episode without its repeated prompts, whose size is quadratic in the turns."""
    if len(episode.turns) > MANY_TURNS:
        return canonical(pack(episode))
    turns, previous = [], ""
    before: list[Message] = []
    for turn in episode.turns:
        is_continued = turn.messages[: len(before)] == before
        messages = turn.messages[len(before) if is_continued else 0 :]
        prompt = turn.prompt and turn.prompt.removeprefix(previous)
        turns.append(turn.model_copy(update={"messages": messages, "prompt": prompt}))
        before, previous = turn.messages, turn.prompt or ""
    return canonical(episode.model_copy(update={"turns": turns}).model_dump(exclude_defaults=True))


def files_hash(paths: Iterable[Path]) -> str:
    """Hash the decoded text, or a binary file's bytes. It is stored, so it must never change."""
    digest = hashlib.sha256()
    for path in paths:
        digest.update(_file_hash(path))
    return digest.hexdigest()


def part_hash(path: Path) -> str:
    return files_hash([path])[:12]


def _file_hash(path: Path) -> bytes:
    if not (is_archive(path) or is_parquet(path)):
        digest = hashlib.sha256()
        with suppress(DamagedError), open_text(path) as text:
            while chunk := text.read(_CHUNK):
                digest.update(chunk.encode())
            return digest.digest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
