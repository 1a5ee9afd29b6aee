"""What was learned about an episode after it was stored. The episode itself never changes."""

from collections.abc import Iterable
from datetime import datetime
from typing import Literal

from pydantic import AwareDatetime, Field

from rollbook.records.episode import Record
from rollbook.records.run import now

Source = Literal["regex", "function", "judge", "person", "reward", "scan"]

PREFIX = "annotation/"
"""Of an annotation's name among the metrics and the outcomes."""
FAILED = "Failed: "
"""Begins the explanation of an attempt that gave nothing, and that a later pass makes again."""


class Annotation(Record):
    name: str
    source: Source
    value: bool | float | None = None
    """A flag or a number. With no `text` either, the annotation is missing."""
    text: str | None = None
    explanation: str | None = None
    scorer: str | None = None
    """The pattern, the function and its hash, or the judge and the question."""
    created_at: AwareDatetime = Field(default_factory=now)

    @property
    def result(self) -> bool | float | str | None:
        return self.text if self.value is None else self.value

    @property
    def has_failed(self) -> bool:
        return self.result is None and (self.explanation or "").startswith(FAILED)


def deciding(annotations: Iterable[Annotation]) -> dict[str, Annotation]:
    """For each name, the one that counts: a person's newest, or else the newest."""

    def rank(annotation: Annotation) -> tuple[bool, datetime]:
        return annotation.source == "person", annotation.created_at

    return {annotation.name: annotation for annotation in sorted(annotations, key=rank)}
