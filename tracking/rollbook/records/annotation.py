"""What was learned about an episode after it was stored. The episode itself never changes."""

import json
import re
from collections.abc import Iterable, Mapping, Sequence
from datetime import datetime
from typing import Literal, NamedTuple

from pydantic import AwareDatetime, Field

from rollbook.records.episode import Record
from rollbook.records.run import now

Source = Literal["regex", "function", "judge", "person", "reward", "scan", "sample"]

PREFIX = "annotation/"
"""The prefix of an annotation's name among the metrics and the outcomes."""
FAILED = "Failed: "
"""The prefix of the explanation of a failed attempt, which a later pass retries."""
SAMPLE_PREFIX = "sample:"
"""The prefix of the name of an annotation that records that `review` sampled the episode. Its value
is the episode's position in the run's sample, or None once it has left the sample."""
REVIEW = "review"
"""The scorer of a person's label for an episode of the review sample."""
CHOICES = "\nChoices: "
"""The text in a judge's scorer that precedes the JSON object of its choices and their
definitions."""
NOT_FOUND = "\nNot found in the transcript: "
"""The text in a judge's explanation that precedes each quote it made up or changed."""

QUOTE_LINE = re.compile(r"(?im)^[ \t*_#>-]*quote[*_]*:[ \t*_]*(.*)")
_QUOTATION = re.compile(r'["“]([^"“”\n]{4,})["”]')


class Answer(NamedTuple):
    """What an annotator says of one episode."""

    result: bool | float | str | None
    explanation: str | None = None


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
    """The annotation that counts for each name: a person's newest, or else the newest."""

    def rank(annotation: Annotation) -> tuple[bool, datetime]:
        return annotation.source == "person", annotation.created_at

    return {one.name: one for one in sorted(annotations, key=rank) if one.source != "sample"}


def newest_answer(annotations: Sequence[Annotation]) -> Annotation | None:
    """The last annotation that a person did not make. They must be of one name, oldest first."""
    return next((one for one in reversed(annotations) if one.source != "person"), None)


def newest_scorer(every: Mapping[int, Sequence[Annotation]]) -> str | None:
    """The scorer of the newest of these annotations that a person did not make."""
    answers = filter(None, map(newest_answer, every.values()))
    newest = max(answers, key=lambda one: one.created_at, default=None)
    return newest.scorer if newest else None


def choices_of(scorer: str | None) -> dict[str, str]:
    """A judge's choices and their definitions. Empty if it had none."""
    try:
        listed = json.loads((scorer or "").rpartition(CHOICES)[2])
    except (ValueError, RecursionError):
        return {}
    return listed if isinstance(listed, dict) else {}


def question_of(scorer: str) -> str:
    return scorer.partition(CHOICES)[0].partition(": ")[2]


def quotes_in(explanation: str) -> list[str]:
    """A judge's QUOTE lines, or else what it put in quotation marks."""
    found = QUOTE_LINE.findall(explanation) or _QUOTATION.findall(explanation)
    return list(dict.fromkeys(filter(None, (one.strip(' \t\r"“”`*.…') for one in found))))


def quote_pattern(quotes: Iterable[str]) -> re.Pattern[str] | None:
    """A pattern that matches any of the quotes, ignoring case and the amount of whitespace."""
    pattern = "|".join(r"\s+".join(map(re.escape, one.split())) for one in quotes if one.strip())
    return re.compile(pattern, re.IGNORECASE) if pattern else None
