"""Separating a model's reasoning from its answer."""

import re
from typing import NamedTuple

OPEN, CLOSE = "<think>", "</think>"
THINK_TAGS = "think_tags"
"""The key in an episode's metadata for the tags around each turn's reasoning, exactly as written.
Turns with the usual tags are not listed."""
USUAL_TAGS = (f"{OPEN}\n", f"\n{CLOSE}\n\n")

# The reasoning tags of Qwen, DeepSeek, gpt-oss and Gemma. Mistral's count only as a pair, since
# prompts for agents ask for a `[THINK]` that is never closed.
_OPENING = r"<think>|<\|channel\|>\s*analysis\s*<\|message\|>|<\|channel>thought"
_CLOSING = (
    r"</think>|<channel\|>|\[/THINK\]"
    r"|(?:<\|end\|>)?(?:<\|start\|>assistant)?<\|channel\|>\s*final\s*<\|message\|>"
)
_MISTRAL_OPEN = "[THINK]"
MARK_TOKENS = (
    *(OPEN, CLOSE, _MISTRAL_OPEN, "[/THINK]", "<|channel>", "<channel|>"),
    *("<|channel|>", "<|message|>"),
)
"""The tokens that a decoder must not skip, though a tokenizer may count them as special."""
# With "<" outside the groups, `re` skips straight to each one, which is many times as fast.
_BARE_TAG = re.compile(r"<(?:(?P<open>think)|(?P<close>/think))>")
# A tag within a JSON string is part of an action, so such strings are matched and skipped.
_TAG = re.compile(
    rf"(?P<open>{_OPENING})|(?P<close>{_CLOSING})"
    r"""|[:\[,]\s*+"(?:[^"\\\n]++|\\.)*+"\s*+(?=[,\]}])"""
)
_LEADING_TAG = re.compile(rf"\s*(?:{_OPENING}|\[THINK\])?\s*")
_TRAILING_TAG = re.compile(rf"(?:{_CLOSING})\Z")


class Reasoning(NamedTuple):
    """The text before an answer, in three parts."""

    opening: str
    text: str
    closing: str


def split_reasoning(completion: str) -> tuple[str, str | None]:
    """The text outside the `<think>` blocks, and the text inside them if there is any.

    The blocks may nest, or lack either tag.
    """
    tags = _find_tags(completion)
    if not tags:
        return completion, None
    pieces: list[str] = []
    outside: set[int] = set()
    depth = position = 0
    for tag in tags:
        if tag["open"]:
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
    if tags[-1]["close"]:
        outside.add(len(pieces))
    pieces.append(completion[position:])
    answer = "".join(pieces[index] for index in sorted(outside))
    inside = (
        piece.strip().removeprefix(_MISTRAL_OPEN).lstrip()
        for index, piece in enumerate(pieces)
        if index not in outside
    )
    return answer.lstrip(), "\n".join(filter(None, inside)) or None


def _find_tags(completion: str) -> list[re.Match[str]]:
    """Find the reasoning tags outside JSON strings. Such a string has no line break, so the slower
    pattern is needed only if a tag's line has a quotation mark."""
    tags: list[re.Match[str]] = []
    end = 0
    if "<|channel" in completion or "[/THINK]" in completion:
        return [match for match in _TAG.finditer(completion) if match.lastgroup]
    while (found := completion.find("think>", end)) >= 0:
        start = max(completion.rfind("\n", end, found), end)
        end = len(completion) if (end := completion.find("\n", found)) < 0 else end
        if completion.find('"', start, end) >= 0:
            return [match for match in _TAG.finditer(completion) if match.lastgroup]
        tags += _BARE_TAG.finditer(completion, start, end)
    return tags


def strip_reasoning(completion: str) -> str:
    """The text outside the `<think>` blocks, which may nest or lack either tag."""
    return split_reasoning(completion)[0]


def is_unclosed_mistral(completion: str) -> bool:
    """Whether a completion starts with Mistral's `[THINK]` and never closes it."""
    return completion.lstrip().startswith(_MISTRAL_OPEN) and "[/THINK]" not in completion


def leading_reasoning(completion: str, answer: str) -> Reasoning | None:
    """The reasoning of a completion that consists of reasoning and then this answer."""
    if completion == answer or not completion.endswith(answer):
        return None
    head = completion.removesuffix(answer)
    rest = _LEADING_TAG.sub("", head, count=1)
    text = _TRAILING_TAG.sub("", rest.rstrip()).rstrip()
    return Reasoning(head.removesuffix(rest), text, rest.removeprefix(text))
