"""The rewards that `--reward` knows by name, and how they read a dataset's answers."""

import re
from collections.abc import Sequence
from contextlib import suppress
from decimal import Decimal
from typing import Any

from rollbook.records.message import ASSISTANT, role_of, text_of
from rollbook.records.reasoning import strip_reasoning
from rollbook.records.values import plain
from rollbook.rollout.datasets.prompts import CHOICES, Row, has_value, labelled_choices, read_cell
from rollbook.rollout.rewards.inputs import RewardInput, right_answer

# The keys of an answer that is an object, as in Search-R1, SQuAD and TriviaQA.
_ANSWER_KEYS = re.compile(r"(normalized_)?(targets?|text|value|aliases|answers?|ground_truth)")
_IGNORED_KEYS = re.compile(r"answer_start|type|(normalized_)?matched_wiki_entity_name")
_NUMBER_WITH_UNIT = re.compile(r"([-\d.,/:]*\d) \((?=.*[a-zA-Z]{2}|.\))[a-zA-Z][a-zA-Z .'/-]*\)")
_THOUSANDS = re.compile(r"-?\d{1,3}(,\d{3})+")
_WHOLE_DECIMAL = re.compile(r"-?\d+\.0")
_LABELLED = re.compile(r"\(?([A-Z])[.):](?:\s+(.+))?")
_MARKUP = re.compile(r"\$.+\$|\\boxed|\\[(\[]", re.DOTALL)
_WORDS = re.compile(r"(?<![\\a-z])[a-z]{2,} [a-z]{2,}\b")
_MAX_PAIRS_OF_WORDS = 12
_E_NOTATION = re.compile(r"(?<![\w.^])(\d+\.?\d*|\.\d+)[eE]([-+]?\d{1,3})(?![\w^]|\.\d)")
_SMALL, _RELATIVE_TOLERANCE = 1e-3, 1e-3


def exact(given: RewardInput) -> float:
    """1 if the reply is an accepted answer, alone or in the wrapper that the prompt asks for."""
    reply = strip_reasoning(given.completion).strip()
    prompt = "".join(
        text_of(one.get("content")) for one in given.prompt if role_of(one) != ASSISTANT
    )
    readings = {reply}
    if "<answer>" in prompt and reply.count("<answer>") == 1 and "</answer>" in reply:
        readings.add(reply.partition("<answer>")[2].partition("</answer>")[0].strip())
    if "\\boxed" in prompt:
        readings.add(_last_boxed(reply) or reply)
    if "####" in prompt:
        readings.add(reply.rpartition("####")[2].strip())
    readings |= {label for one in readings if (label := _chosen_label(one, prompt))}
    return float(any(readings & _spellings(one) for one in accepted_answers(given)))


def math(given: RewardInput) -> float | None:
    """1 if Math-Verify finds the reply's final answer equal. None if it cannot read the answer."""
    from math_verify import parse

    reply, answers = strip_reasoning(given.completion).strip(), accepted_answers(given)
    # The same text needs no parsing, which fails on a bare letter and on some matrices.
    final = _last_boxed(reply) if reply.count("\\boxed") == 1 else reply
    if _normalized(final or reply) in {_normalized(str(one)) for one in answers}:
        return 1.0
    expected = [found for one in answers for text in _as_latex(one) if (found := parse(text))]
    if not expected:
        return None
    # Where the answer has Euler's number, 2e-1 may be twice that less one.
    if not any(re.search(r"\b(E|exp)\b", str(one[0])) for one in expected):
        reply = _E_NOTATION.sub(_written_out, reply)
    found = parse(reply)
    return float(any(_is_equal(one, found) for one in expected))


def flat_answers(given: RewardInput) -> list[Any]:
    """The row's answers as written. Raises `ValueError` for an object of an unknown layout."""
    return _flatten(plain(right_answer(given).get("answer"), str))


def is_prose(answer: Any) -> bool:
    """Whether it is a worked solution that does not mark its result."""
    text = _shortest(answer)
    return "\\boxed" not in text and len(_WORDS.findall(text)) > _MAX_PAIRS_OF_WORDS


def accepted_answers(given: RewardInput) -> list[Any]:
    """Each answer that counts as right. A choice counts by its label, its text or both."""
    answers = flat_answers(given)
    if not (choices := _choices(given.row)):
        return answers
    accepted = []
    for answer in answers:
        text, labels = _shortest(answer), list(choices)
        is_position = given.first_choice is not None and text.isdecimal()
        if is_position:
            start = int(text) - (given.first_choice or 0)
            named = labels[start : start + 1]
        elif text.strip("()") in choices:
            named = [text.strip("()")]
        else:
            named = [label for label in labels if choices[label].strip() == text]
        if not (is_position and text in map(str.strip, choices.values())):
            accepted.append(answer)
        for label in named:
            accepted += [label, f"{label}. {choices[label]}"]
            if choices[label].strip() not in choices:
                accepted.append(choices[label])
    return accepted


def first_choice(rows: Sequence[Row], answers: Sequence[Any]) -> int | None:
    """0 or 1, if a dataset's answers are the positions of its choices, counted from there.

    One row cannot tell: the answer 2 may be the second choice, the third, or the one that says 2.
    """
    positions, are_texts = [], True
    for row, answer in zip(rows, answers, strict=True):
        if not (choices := _choices(row)):
            continue
        text = _shortest(plain(answer))
        if not text.isdecimal() or text in choices or len(text) > 2 or int(text) > len(choices):
            return None
        positions.append((int(text), len(choices)))
        are_texts = are_texts and text in map(str.strip, choices.values())
    if are_texts:
        return None
    return int(any(position == count for position, count in positions))


def _chosen_label(reply: str, prompt: str) -> str | None:
    """The B of `B.`, `(B)` or `B) Venus`, if that is one whole choice among the prompt's."""
    if not (labelled := _LABELLED.fullmatch(reply)):
        return None
    label, text = labelled.groups()
    listed = rf"(?<!\w){label}[.):]"
    if text:
        following = rf"\s\(?{re.escape(chr(ord(label) + 1))}[.):]"
        if re.search(following, text):  # it repeats the choices
            return None
        listed += rf"\s+{re.escape(text)}\s*?($|{following})"
    return label if re.search(listed, prompt, re.MULTILINE) else None


def _choices(row: Row) -> dict[str, str]:
    cells = (read_cell(value) for name, value in row.items() if CHOICES.fullmatch(name.lower()))
    return next(filter(None, map(labelled_choices, cells)), {})


def _flatten(answer: Any) -> list[Any]:
    if isinstance(answer, dict):
        keys = [key for key in answer if not _IGNORED_KEYS.fullmatch(key)]
        if not all(map(_ANSWER_KEYS.fullmatch, keys)):
            raise ValueError(f"an object with the keys {', '.join(answer):.100}")
        answer = [answer[key] for key in keys]
    if isinstance(answer, list):
        return [one for item in answer for one in _flatten(item)]
    return [answer] if has_value(answer) else []


def _shortest(answer: Any) -> str:
    """As text. A data frame holds integers as floats, and GSM8K's answer follows `####`."""
    if isinstance(answer, float) and answer.is_integer() and abs(answer) < 1e16:
        return str(int(answer))
    text = str(answer).rpartition("####")[2].strip()
    return unit[1] if (unit := _NUMBER_WITH_UNIT.fullmatch(text)) else text


def _spellings(answer: Any) -> set[str]:
    short = _shortest(answer)
    spellings = {str(answer).strip(), short, _last_boxed(short) or short}
    if isinstance(answer, bool):
        spellings.add(short.lower())
    if isinstance(answer, float):
        spellings.add(_E_NOTATION.sub(_written_out, short))
    if _WHOLE_DECIMAL.fullmatch(short):  # as a data frame writes integers to a CSV file
        spellings.add(short.removesuffix(".0"))
    if _THOUSANDS.fullmatch(short):
        spellings.add(short.replace(",", ""))
    return spellings


def _normalized(latex: str) -> str:
    return " ".join(latex.replace("$", "").split())


def _last_boxed(text: str) -> str | None:
    _, found, rest = text.rpartition("\\boxed{")
    depth = 1
    for brace in re.finditer(r"\\.|[{}]", rest if found else ""):
        depth += {"{": 1, "}": -1}.get(brace[0], 0)
        if depth == 0:
            return rest[: brace.start()].strip()
    return None


def _as_latex(answer: Any) -> list[str]:
    """Each way to give it to Math-Verify, which would read a bare `2\\sqrt{3}` as 2."""
    text = _shortest(answer)
    text = _last_boxed(text) or text
    if _E_NOTATION.fullmatch(text.strip("$").lstrip("-")):
        text = _E_NOTATION.sub(_written_out, text)
    if text.count("$") == 2 and text[0] == text[-1] == "$":
        text = text[1:-1]
    elif is_prose(text):  # only the same words will do, and not a number among them
        return [f"${text.replace('$', '')}$"]
    elif _MARKUP.search(text):
        return [text, f"${text.replace('$', '')}$"]
    elif _WORDS.search(text):
        return [text, f"${text}$"]
    return [f"${text}$"]


def _written_out(number: re.Match[str]) -> str:
    return f"{Decimal(number[0]):f}"


def _is_equal(expected: list[Any], found: list[Any]) -> bool:
    """Math-Verify rounds to six decimals, and so takes any two small numbers for equal."""
    from math_verify import verify

    if not verify(expected, found):
        return False
    with suppress(TypeError, ValueError, OverflowError, RecursionError):  # it is no real number
        if 0 < abs(right := float(expected[0])) < _SMALL:
            return abs(float(found[0]) / right - 1) < _RELATIVE_TOLERANCE
    return True
