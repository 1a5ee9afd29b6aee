"""Telling SWE-bench's files apart, and which report belongs to which trajectories."""

import os
from collections import defaultdict
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any

from rollbook.files.text import uncompressed_name
from rollbook.formats.shared.source import Preview, document

_REPORTS = ("run report", "instance report")


def detect(preview: Preview) -> bool:
    return _kind(preview.document) is not None


def kind_of(file: Path) -> str | None:
    return _facts(file, file.stat().st_mtime_ns)[0]


def model_of(file: Path) -> str | None:
    return _facts(file, file.stat().st_mtime_ns)[1]


def instance_id(file: Path) -> str:
    return _facts(file, file.stat().st_mtime_ns)[2]


def group(files: list[Path]) -> list[tuple[Path, list[Path]]]:
    """A report joins the nearest folder of its model's trajectories, or of any that lie below
    it."""
    lots: dict[tuple[str | None, Path], list[Path]] = defaultdict(list)
    for file in sorted(files):
        kind = kind_of(file)
        is_in_own_folder = kind == "instance report" or file.parent.name == instance_id(file)
        folder = (
            file
            if kind == "run report"
            else file.parents[is_in_own_folder and len(file.parents) > 1]
        )
        lots[kind if kind in _REPORTS else None, folder].append(file)
    found = {folder: own for (kind, folder), own in lots.items() if kind is None}
    for wanted in _REPORTS:
        reports = {folder: own for (kind, folder), own in lots.items() if kind == wanted}
        fits = sorted(
            (
                (fit, report, folder)
                for report, own in reports.items()
                for folder, others in found.items()
                if (fit := _fit(report, own, folder, others))
            ),
            reverse=True,
        )
        taken: set[Path] = set()
        for fit, report, folder in fits:
            is_tied = sum(f == fit and (r == report or t == folder) for f, r, t in fits) > 1
            if not (is_tied or {report, folder} & taken):
                taken |= {report, folder}
                found[folder] += reports.pop(report)
        found |= reports
    return list(found.items())


def _fit(
    report: Path, own: list[Path], folder: Path, others: list[Path]
) -> tuple[bool, int] | None:
    names = {model.replace("/", "__") for model in map(model_of, others) if model}
    is_named = any(report.name == name or report.name.startswith(f"{name}.") for name in names)
    place = report.absolute()
    home = next((one.parent for one in (place, *place.parents) if one.name == "logs"), place.parent)
    if not (is_named or folder.absolute().is_relative_to(home)):
        return None
    return is_named, len(Path(os.path.commonpath([place, folder.absolute()])).parts)


@lru_cache(maxsize=10_000)
def _facts(file: Path, _modified_at: int) -> tuple[str | None, str | None, str]:
    members = document(file).members
    kind, model = _kind(members), None
    name = uncompressed_name(file).removesuffix(".json")
    with suppress(KeyError, TypeError):
        if kind == "trajectory":
            model = members["info"]["config"]["model"]["model_name"]
        elif kind == "predictions":
            model = next(iter(members.values()))["model_name_or_path"]
        elif kind == "run report":
            model = name.rpartition(".")[0]
    instance = members.get("instance_id") or name.removesuffix(".traj")
    return kind, model if isinstance(model, str) else None, str(instance)


def _kind(members: dict[str, Any]) -> str | None:
    first = next(iter(members.values()), None)
    inner = first if isinstance(first, dict) else {}
    is_mini = str(members.get("trajectory_format")).startswith("mini-swe-agent")
    if is_mini or "mini_version" in inner or {"trajectory", "history", "info"} <= members.keys():
        return "trajectory"
    if "resolved_ids" in members:
        return "run report"
    if "patch_successfully_applied" in members or "patch_successfully_applied" in inner:
        return "instance report"
    return "predictions" if {"model_patch", "instance_id"} <= inner.keys() else None
