"""Which of verl's folders hold rollouts, which validations, and which belong to one training.

Nothing in a dump says so: the user names the folders.
"""

import os
import re
from collections import defaultdict
from pathlib import Path
from typing import Any

from rollbook.files.json_files import read_records
from rollbook.formats.shared.source import readable

_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)s?(?![a-z])")
_GENERIC = re.compile(
    r"((val|valid|validation|eval|test|train|training|rollout|data|dump|log|dir|generation)s?[_-]?)+"
)


def is_dump(record: dict[str, Any]) -> bool:
    return {"input", "output", "score", "step"} <= record.keys() and isinstance(
        record["input"], str
    )


def dump_step(file: Path) -> int | None:
    """None for a metrics file."""
    if numbered := re.fullmatch(r"(\d{1,18})\.jsonl", file.name):
        return int(numbered[1])
    first = _first_line(file)
    return int(first["step"]) if is_dump(first) else None


def is_validation(file: Path) -> bool:
    """Only validation has a step 0, and a `reward` beside its `score`."""
    folder = file.absolute().parent
    name = folder.name.lower()
    if (folder / "0.jsonl").exists() or (_VALIDATION.search(name) and _GENERIC.fullmatch(name)):
        return True
    # A training's reward function may return a key of that name too.
    is_rollouts = "rollout" in name or "train" in name
    return not is_rollouts and ("reward" in _first_line(file) or bool(_VALIDATION.search(name)))


def group(files: list[Path]) -> list[tuple[Path, list[Path]]]:
    """Each folder of rollouts takes the validations and the metrics file that are nearest to it."""
    lots: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in sorted(files):
        if dump_step(file) is None:
            lots["metrics"][file].append(file)
        else:
            is_numbered = file.name[0].isdigit()
            lots["validation" if is_validation(file) else "train"][
                file.parent if is_numbered else file
            ].append(file)
    trainings = {folder: ([folder], own) for folder, own in lots["train"].items()}
    for kind in ("validation", "metrics"):
        others = list(trainings)
        for place, own in lots[kind].items():
            nearest = _nearest(place, others)
            if nearest and _nearest(nearest, list(lots[kind])) == place:
                trainings[nearest][0].extend([place] * (kind == "validation"))
                trainings[nearest][1].extend(own)
            else:
                trainings[place] = [place], own
    return [(_name(folders), own) for folders, own in trainings.values()]


def _nearest(place: Path, others: list[Path]) -> Path | None:
    """By the names that their paths share, as `rollouts/a` and `val/a` do. None if two tie."""

    def words(path: Path) -> set[str]:
        return {part.removesuffix(".jsonl") for part in path.resolve().parts}

    scores = [len(words(place) & words(other)) for other in others]
    is_clear = scores and scores.count(max(scores)) == 1
    return others[scores.index(max(scores))] if is_clear else None


def _name(folders: list[Path]) -> Path:
    """The path that names a training: not a folder such as `rollouts`, but the one above it."""
    first = folders[0]
    if _GENERIC.fullmatch(first.resolve().name.lower()):
        return Path(os.path.normpath(first / ".."))
    return first


def _first_line(file: Path) -> dict[str, Any]:
    return next(readable(read_records(file)), {})
