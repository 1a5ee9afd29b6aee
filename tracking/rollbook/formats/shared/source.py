"""The files of one import, and what becomes of damage in them."""

import logging
import math
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from datetime import datetime
from functools import cached_property
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from rollbook.errors import InputError, RollbookError
from rollbook.files.json_files import Document, Placed, TornError, read_document
from rollbook.files.text import DamagedError
from rollbook.formats.hashing import files_hash
from rollbook.formats.shared.values import as_object
from rollbook.records.episode import Episode, describe_invalid
from rollbook.records.run import Metric, Run

T = TypeVar("T")
_LONG_LISTS = ("episodes", "seeds", "samples", "reductions", "log_history")
_MAX_NAMED = 10
_ROUNDING = 1e-4  # the rollout commands' summaries have four places

log = logging.getLogger("rollbook")


def document(path: Path) -> Document:
    return read_document(path, _LONG_LISTS)


def is_claim_wrong(claimed: Any, computed: float | None) -> bool:
    """Whether a file's own figure and ours are both known, and differ by more than rounding."""
    if computed is None or type(claimed) not in (int, float) or not abs(claimed) < 1e300:
        return False
    return not math.isclose(claimed, computed, rel_tol=1e-6, abs_tol=_ROUNDING)


class Source:
    """A file or folder that is imported whole or not at all."""

    def __init__(self, path: Path, skip_bad: bool = False) -> None:
        self.path = path
        self.files: list[Path] = []
        """The parts, where several files make one run."""
        self.warnings: list[str] = []
        self.skipped = 0
        """How many damaged parts were left out."""
        self.has_namesake = False
        """Whether another source of this import has its name, so that its folder's is added."""
        self._skip_bad = skip_bad

    @property
    def name(self) -> str:
        """A label for a run that has none: the name without its endings."""
        path = self.path.absolute() if self.path.name not in ("", "..") else self.path.resolve()
        name = path.name if path.is_dir() else Path(path.name.removesuffix(".gz")).stem
        return f"{path.parent.name}-{name}" if self.has_namesake else name

    @cached_property
    def document(self) -> Document:
        return document(self.path)

    @cached_property
    def content_hash(self) -> str:
        return files_hash(self.files or [self.path])

    def warn(self, message: str) -> None:
        self.warnings.append(message)
        log.warning("%s", message)

    def damaged(self, error: DamagedError | None) -> None:
        """Stop the import, unless the damage is a torn last line or may be skipped."""
        if error is None:
            return
        if not (self._skip_bad or isinstance(error, TornError)):
            raise InputError(f"{error}: mend it, or leave it out with --skip-bad") from None
        self.skipped += 1
        if isinstance(error, TornError):
            self.warn(f"{error}: this last line is torn, as a crash leaves it, and is left out")
        elif self.skipped <= _MAX_NAMED:
            self.warn(f"{error}: skipped")
        elif self.skipped == _MAX_NAMED + 1:
            self.warn(f"{self.path} has more damage, which is skipped and counted")

    def convert(self, records: Iterable[Placed], by: Callable[[dict[str, Any]], T]) -> Iterator[T]:
        """What `by` makes of each sound record."""
        try:
            for place, record in records:
                try:
                    with reading(place):
                        if isinstance(record, DamagedError):
                            raise record
                        made = by(as_object(record, "it"))
                except DamagedError as error:
                    self.damaged(error)
                else:
                    yield made
        except DamagedError as error:
            self.damaged(DamagedError(f"{error}, and nothing after it can be read"))


@contextmanager
def reading(place: object) -> Iterator[None]:
    """Blame the file for a value of the wrong type or shape, wherever a reader meets it."""
    try:
        yield
    except RollbookError:
        raise
    except ValidationError as error:
        raise DamagedError(f"{place} is not valid ({describe_invalid(error)})") from error
    except KeyError as error:
        raise DamagedError(f"{place} lacks {error}") from error
    except (ValueError, TypeError, AttributeError, IndexError, OverflowError) as error:
        raise DamagedError(f"{place} is not valid ({error!s:.200})") from error


IMPORTED = "import"
"""The kind of a run whose file does not tell how it was made."""


@dataclass(eq=False)
class Draft:
    """A run as its file describes it. A reader may go on filling it until it has finished."""

    run: Run
    date: datetime | None = None
    """When it was made, if the file says."""
    metrics: list[Metric] = field(default_factory=list)
    """Those logged at a step."""
    claims: dict[str, Any] = field(default_factory=dict)
    """The file's own summary, under our names."""
    parent: "Draft | None" = None
    stamp: Any = None
    """What tells it from another run with the very same episodes."""
    origin_id: str | None = None
    """The run that the file was written from, if Rollbook wrote it."""
    is_export: bool = False
    """The record is complete, and is stored as it is."""


Parts = Iterator[Draft | Episode]
