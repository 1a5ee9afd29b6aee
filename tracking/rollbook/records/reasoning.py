"""Separating a model's `<think>` reasoning from its answer."""

import re
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
THINK_TAGS = "think_tags"
"""The key in an episode's metadata for the tags around each turn's reasoning, exactly as written.
Turns with the usual tags are not listed."""
USUAL_TAGS = (f"{OPEN}\n", f"\n{CLOSE}\n\n")

_BARE_TAG = re.compile("</?think>")
# A tag within a JSON string is part of an action, so such strings are matched and skipped.
_TAG = re.compile(r'(?P<tag></?think>)|[:\[,]\s*+"(?:[^"\\\n]++|\\.)*+"\s*+(?=[,\]}])')


class Reasoning(NamedTuple):
    """The text before an answer, in three parts."""

    opening: str
    text: str
    closing: str


def split_reasoning(completion: str) -> tuple[str, str | None]:
    """The text outside the `<think>` blocks, and the text inside them if there is any.

    The blocks may nest, or lack either tag.
    """
    if "think>" not in completion:
        return completion, None
    tags = _find_tags(completion)
    if not tags:
        return completion, None
    pieces: list[str] = []
    outside: set[int] = set()
    depth = position = 0
    for tag in tags:
        if tag[0] == OPEN:
            if depth == 0:
                outside.add(len(pieces))
            depth += 1
        elif depth:
            depth -= 1
        else:  # the chat template opened this block, in the prompt
            outside.clear()
        pieces.append(completion[position : tag.start()])
        position = tag.end()
    # The last closing tag ends the reasoning even if the model wrote `<think>` twice.
    if tags[-1][0] == CLOSE:
        outside.add(len(pieces))
    pieces.append(completion[position:])
    answer = "".join(pieces[index] for index in sorted(outside))
    inside = (piece.strip() for index, piece in enumerate(pieces) if index not in outside)
    return answer.lstrip(), "\n".join(filter(None, inside)) or None


def _find_tags(completion: str) -> list[re.Match[str]]:
    """A JSON string has no line break, so a tag on a line without quotes is in none."""
    tags: list[re.Match[str]] = []
    end = 0
    while (found := completion.find("think>", end)) >= 0:
        start = max(completion.rfind("\n", end, found), end)
        end = len(completion) if (end := completion.find("\n", found)) < 0 else end
        if completion.find('"', start, end) >= 0:
            return [match for match in _TAG.finditer(completion) if match["tag"]]
        tags += _BARE_TAG.finditer(completion, start, end)
    return tags


def strip_reasoning(completion: str) -> str:
    """The text outside the `<think>` blocks, which may nest or lack either tag."""
    return split_reasoning(completion)[0]


def leading_reasoning(completion: str, answer: str) -> Reasoning | None:
    """The reasoning of a completion that consists of reasoning and then this answer."""
    if completion == answer or not completion.endswith(answer):
        return None
    head = completion.removesuffix(answer)
    rest = head.lstrip().removeprefix(OPEN).lstrip()
    text = rest.rstrip().removesuffix(CLOSE).rstrip()
    return Reasoning(head.removesuffix(rest), text, rest.removeprefix(text))
