"""What a format's reader is given (`Preview`, `Source`) and what it yields (runs and episodes)."""

import hashlib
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
from rollbook.files.archives import is_archive
from rollbook.files.json_files import Document, read_document
from rollbook.files.parquet import is_parquet
from rollbook.files.text import DamagedError, Placed, TornError, open_text, uncompressed_name
from rollbook.formats.values import as_object, is_number
from rollbook.records.annotation import Annotation
from rollbook.records.episode import Episode, describe_invalid
from rollbook.records.run import Metric, Run

SOURCE_PART = "source_part"
"""The metadata key for the name and the hash of the part of a folder that an episode came from."""

ONE_MODEL = "none"
"""As `--column model=`, this says that all of a source is of one model."""

T = TypeVar("T")
_LONG_LISTS = ("episodes", "seeds", "samples", "reductions", "log_history", "simulations")
_INVALID_VALUE = (KeyError, ValueError, TypeError, AttributeError, IndexError, OverflowError)
_MAX_WARNINGS, _CHUNK = 10, 2**16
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
class RunHeader:
    """A run as its file describes it. The reader may keep filling it in until it finishes."""

    run: Run
    date: datetime | None = None
    """When the run was made, if the file says."""
    metrics: list[Metric] = field(default_factory=list)
    """The metrics that were logged at a training step."""
    reported_metrics: dict[str, Any] = field(default_factory=dict)
    """The file's own summary under Rollbook's metric names, to be checked against the episodes."""
    annotations: list[Annotation] = field(default_factory=list)
    """The annotations of the episode that the reader yielded last."""
    parent: "RunHeader | None" = None
    key: str | None = None
    """The name that tells this run from the others of its source."""
    origin_id: str | None = None
    """The id of the run that the file was written from, if Rollbook wrote it."""
    is_export: bool = False
    """Whether `run` comes from `rollbook export`, and so is complete and stored unchanged."""


RunsAndEpisodes = Iterator[RunHeader | Episode]
"""What a reader yields: each run's header, followed by its episodes. A header that is yielded
again goes on with its run."""


class Progress(NamedTuple):
    """What another program has written into a folder so far."""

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
    only_part: str | None = None
    """The one part to read, of a folder that is being watched."""
    infers_success: bool = True
    """False if the parts that are already stored rule out inferring success from an outcome."""
    _digests: dict[Path, bytes] = field(default_factory=dict, init=False)

    def wants(self, part: str) -> bool:
        return self.only_part in (None, part)

    def hash_files(self, paths: Iterable[Path]) -> str:
        """Hash the content of some files. Stored runs keep this hash, so it must never change."""
        digest = hashlib.sha256()
        for path in paths:
            if path not in self._digests:
                self._digests[path] = _digest(path)
            digest.update(self._digests[path])
        return digest.hexdigest()

    def hash_part(self, path: Path) -> str:
        return self.hash_files([path])[:12]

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
                if isinstance(record, DamagedError):
                    self.damaged(record)
                    continue
                try:
                    converted = by(as_object(record, "it"))
                except DamagedError as error:
                    self.damaged(error)
                except RollbookError:
                    raise
                except _INVALID_VALUE as error:
                    self.damaged(_as_damage(place, error))
                else:
                    yield converted
        except DamagedError as error:
            self.damaged(DamagedError(f"{error}, and nothing after it can be read"))


def document(path: Path) -> Document:
    return read_document(path, _LONG_LISTS)


def whole_object(path: Path) -> dict[str, Any]:
    """Read a file that is one JSON object, or raise a `DamagedError`."""
    found = read_document(path, ())
    if found.damage or not found.members:
        raise found.damage or DamagedError(f"{path} is not a JSON object")
    return found.members


def whole_objects(paths: Iterable[Path]) -> Iterator[Placed]:
    """Each file's object, or its damage, as the records that `Source.convert` takes."""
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


def disagrees(reported: Any, computed: float | None) -> bool:
    """Whether the file's value and the computed one both exist and differ beyond rounding."""
    if computed is None or not is_number(reported) or not abs(reported) < 1e300:
        return False
    return not math.isclose(reported, computed, rel_tol=1e-6, abs_tol=_ROUNDING)


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Turn the exception that a value of the wrong type or shape causes into an input error."""
    try:
        yield
    except RollbookError:
        raise
    except _INVALID_VALUE as error:
        raise _as_damage(place, error) from error


def _as_damage(place: object, error: Exception) -> DamagedError:
    if isinstance(error, ValidationError):
        return DamagedError(f"{place} is not valid ({describe_invalid(error)})")
    if isinstance(error, KeyError):
        return DamagedError(f"{place} is missing the key {error}")
    return DamagedError(f"{place} is not valid ({error!s:.200})")


def _digest(path: Path) -> bytes:
    """Hash a file's text, however it is encoded or compressed, or a binary file's bytes."""
    if not (is_archive(path) or is_parquet(path)):
        digest = hashlib.sha256()
        with suppress(DamagedError), open_text(path) as text:
            while chunk := text.read(_CHUNK):
                digest.update(chunk.encode(errors="surrogateescape"))
            return digest.digest()
    with path.open("rb") as file:
        return hashlib.file_digest(file, "sha256").digest()
