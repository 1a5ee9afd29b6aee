"""The rewards that `--reward` knows by name. Both ignore the model's reasoning."""

import re
from typing import Any

from rollbook.records.reasoning import strip_reasoning

_HAS_OWN_MARKUP = re.compile(r"\$.+\$|\\boxed|\\[(\[]|(?<![\\a-z])[a-z]{2,} [a-z]{2,}\b", re.S)


def exact(completion: str, answer: Any) -> float:
    """1 if the reply is the answer, or one of a list of answers, apart from surrounding spaces."""
    reply = strip_reasoning(completion).strip()
    return float(any(reply in _spellings(one) for one in _accepted(answer)))


def math(completion: str, answer: Any) -> float | None:
    """1 if Math-Verify finds the reply's final answer equal. None if it cannot read `answer`."""
    from math_verify import parse, verify

    expected = [found for one in _accepted(answer) for found in parse(_as_latex(one))]
    return float(verify(expected, parse(strip_reasoning(completion)))) if expected else None


def _accepted(answer: Any) -> list[Any]:
    return list(answer) if isinstance(answer, list | tuple) else [answer]


def _spellings(answer: Any) -> set[str]:
    if isinstance(answer, bool):
        return {str(answer), str(answer).lower()}
    if isinstance(answer, float) and answer.is_integer():  # as a data frame holds integers
        return {str(answer), str(int(answer))}
    return {str(answer).strip()}


def _as_latex(answer: Any) -> str:
    """Math-Verify would read a bare `2\\sqrt{3}` as 2. GSM8K's answer follows `####`."""
    text = str(answer).rpartition("####")[2].strip()
    return text if _HAS_OWN_MARKUP.search(text) else f"${text}$"
