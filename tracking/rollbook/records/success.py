"""The rule that says which episodes are successes, as `--success` gives it."""

import re
from collections.abc import Collection
from typing import NamedTuple, Self

from rollbook.errors import InputError

NO_SUCCESS = "none"
_RULE = re.compile(r"(.+?)\s*>=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", re.IGNORECASE)
_NAMES_SHOWN = 12


class SuccessRule(NamedTuple):
    """An episode succeeds if this reward, before weighting, is at least the threshold."""

    name: str | None
    """None if the run is to have no success."""
    threshold: float = 1.0

    @classmethod
    def parse(cls, text: object) -> Self | None:
        """None if the text is no rule."""
        if not isinstance(text, str):
            return None
        if text.strip().lower() == NO_SUCCESS:
            return cls(None)
        match = _RULE.fullmatch(text.strip())
        return cls(match[1], float(match[2])) if match else None

    @classmethod
    def check(cls, text: object, names: Collection[str]) -> Self:
        if (rule := cls.parse(text)) is None or not (rule.name is None or rule.name in names):
            raise InputError(
                f"--success is {text!r}: give none, or 'NAME>=X' in quotes, where NAME is "
                f"{' or '.join(list(names)[:_NAMES_SHOWN])}"
            )
        return rule

    def holds(self, value: float | None) -> bool | None:
        if self.name is None or value is None or value != value:
            return None
        return value >= self.threshold

    def __str__(self) -> str:
        return NO_SUCCESS if self.name is None else f"{self.name} >= {self.threshold:.15g}"
