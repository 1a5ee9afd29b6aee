"""What a format's reader is given (`Preview`, `Source`) and what it yields (`Draft`, episodes)."""

import logging
import math
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager, suppress
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from pydantic import ValidationError

from rollbook.errors import InputError, RollbookError
from rollbook.files.json_files import Document, read_document
from rollbook.files.text import DamagedError, Placed, TornError, uncompressed_name
from rollbook.formats.values import as_object, is_number
from rollbook.records.annotation import Annotation
from rollbook.records.episode import Episode, describe_invalid
from rollbook.records.run import Metric, Run

SOURCE_PART = "source_part"
"""A key of the metadata: the name and the hash of the part of a folder that an episode came
from."""

T = TypeVar("T")
_LONG_LISTS = ("episodes", "seeds", "samples", "reductions", "log_history", "simulations")
_MAX_WARNINGS = 10
_ROUNDING = 1e-4  # the summaries in rollout files have four decimal places

log = logging.getLogger("rollbook")


@dataclass(frozen=True)
class Preview:
    """A part of a file, for detecting its format. One field is set, and the others are empty."""

    archive_names: Collection[str] = ()
    """The entries of a zip archive."""
    columns: set[str] = field(default_factory=set)
    """The columns of a CSV or Parquet table."""
    document: dict[str, Any] = field(default_factory=dict)
    """The JSON object that the file begins with. Long lists have only their first item."""
    record: dict[str, Any] = field(default_factory=dict)
    """One of the first lines of JSON Lines, or one of the first items of a JSON list."""
    name: str = ""
    """With `document`, the file's name."""


@dataclass(eq=False)
class Draft:
    """A run as its file describes it. The reader may keep filling it in until it finishes."""

    run: Run
    date: datetime | None = None
    """When the run was made, if the file says."""
    metrics: list[Metric] = field(default_factory=list)
    """The metrics that were logged at a training step."""
    claims: dict[str, Any] = field(default_factory=dict)
    """The file's own summary under Rollbook's metric names, to be checked against the episodes."""
    annotations: dict[int, list[Annotation]] = field(default_factory=dict)
    """By the position of their episode in the run."""
    parent: "Draft | None" = None
    key: str | None = None
    """Tells apart the runs of a source that has several."""
    identity: Any = None
    """Anything that distinguishes the run from another with identical episodes."""
    origin_id: str | None = None
    """The id of the run that the file was written from, if Rollbook wrote it."""
    is_export: bool = False
    """Whether `run` comes from `rollbook export`, and so is complete and stored unchanged."""


Parts = Iterator[Draft | Episode]


class Progress(NamedTuple):
    """What another program has written so far."""

    parts: dict[str, Path]
    """The file of each part that is complete, by a name that does not depend on the folder's."""
    has_ended: bool = False
    logs: Collection[str] = ()
    """The parts that have only metrics, and keep growing."""


@dataclass(eq=False)
class Source:
    """A file or folder that is imported completely or not at all."""

    path: Path
    skip_bad: bool = False
    files: list[Path] = field(default_factory=list)
    """The files to read, where several make up one run."""
    warnings: list[str] = field(default_factory=list)
    skipped: int = 0
    """How many invalid records were skipped."""
    is_name_shared: bool = False
    """Whether another source in this import has the same name."""
    columns: Mapping[str, str] = field(default_factory=dict)
    """What `--column` chose."""
    parts: Collection[str] | None = None
    """Read only these parts of a folder that is still being filled."""

    def wants(self, part: str) -> bool:
        return self.parts is None or part in self.parts

    @property
    def name(self) -> str:
        """The default label: the name without extensions, after its folder's if it is shared."""
        path = self.path.absolute() if self.path.name not in ("", "..") else self.path.resolve()
        name = path.name if path.is_dir() else Path(uncompressed_name(path)).stem
        return f"{path.parent.name}-{name}" if self.is_name_shared else name

    @cached_property
    def document(self) -> Document:
        return document(self.path)

    def warn(self, message: str) -> None:
        if message not in self.warnings:
            self.warnings.append(message)
            log.warning("%s", message)

    def damaged(self, error: DamagedError | None) -> None:
        """Stop the import, unless the error is an incomplete last line or `--skip-bad` is set."""
        if error is None:
            return
        if not (self.skip_bad or isinstance(error, TornError)):
            raise InputError(f"{error}: fix it, or skip it with --skip-bad") from None
        self.skipped += 1
        if isinstance(error, TornError):
            self.warn(f"{error}: this last line is incomplete, as after a crash, and was skipped")
        elif self.skipped <= _MAX_WARNINGS:
            self.warn(f"{error}: skipped")
        elif self.skipped == _MAX_WARNINGS + 1:
            self.warn(f"{self.path} has more invalid records, which are skipped without a warning")

    def convert(self, records: Iterable[Placed], by: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        """Apply `by` to each record, and report invalid ones with their file and line."""
        try:
            for place, record in records:
                try:
                    with reading(place):
                        if isinstance(record, DamagedError):
                            raise record
                        converted = by(as_object(record, "it"))
                except DamagedError as error:
                    self.damaged(error)
                else:
                    yield converted
        except DamagedError as error:
            self.damaged(DamagedError(f"{error}, and nothing after it can be read"))


def document(path: Path) -> Document:
    return read_document(path, _LONG_LISTS)


def whole_object(path: Path) -> dict[str, Any]:
    """A file that is one JSON object. Raises a `DamagedError`."""
    found = read_document(path, ())
    if found.damage or not found.members:
        raise found.damage or DamagedError(f"{path} is not a JSON object")
    return found.members


def whole_objects(paths: Iterable[Path]) -> Iterator[Placed]:
    """For `Source.convert`, which reports a damaged one and goes on to the next."""
    for path in paths:
        try:
            yield str(path), whole_object(path)
        except DamagedError as error:
            yield str(path), error


def file_within(folder: Path, reference: Any) -> Path | None:
    """The file that another refers to, unless that is a URL or leads out of the folder."""
    with suppress(OSError, ValueError):
        if isinstance(reference, str) and "://" not in reference:
            path = folder / reference
            return (
                path if path.is_file() and path.resolve().is_relative_to(folder.resolve()) else None
            )
    return None


def readable(records: Iterable[Placed]) -> Iterator[dict[str, Any]]:
    """The records that parse, for a first pass over a file. `Source.convert` reports the rest."""
    with suppress(DamagedError):
        yield from (record for _, record in records if isinstance(record, dict))


def is_claim_wrong(claimed: Any, computed: float | None) -> bool:
    """Whether the file's value and the computed one both exist and differ beyond rounding."""
    if computed is None or not is_number(claimed) or not abs(claimed) < 1e300:
        return False
    return not math.isclose(claimed, computed, rel_tol=1e-6, abs_tol=_ROUNDING)


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Turn the exception that a value of the wrong type or shape causes into an input error."""
    try:
        yield
    except RollbookError:
        raise
    except ValidationError as error:
        raise DamagedError(f"{place} is not valid ({describe_invalid(error)})") from error
    except KeyError as error:
        raise DamagedError(f"{place} is missing the key {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise DamagedError(f"{place} is not valid ({error!s:.200})") from error
