"""Finding JSON within a model's text, in linear time."""

import json
import re
from dataclasses import dataclass
from typing import Any, TypeVar, cast

from rollbook.records.values import MAX_DEPTH

Container = TypeVar("Container", list[Any], dict[str, Any])

_TOKEN = re.compile(
    r"""[ \t\r\n]*+(?:
        (?P<string>"(?:[^"\\\x00-\x1f]++|\\["\\/bfnrt]|\\u[0-9a-fA-F]{4})*+")
      | (?P<scalar>-?(?:0|[1-9][0-9]{0,308})(?:\.[0-9]++)?(?:[eE][+-]?[0-9]++)?|true|false|null)
      | (?P<open>[\[{])
      | (?P<mark>[\]},:])
    )""",
    re.VERBOSE,
)
_VALUES = ("string", "scalar", "open")
# JSON's grammar within one container: its state, and the state that each token leads to.
_GRAMMAR: dict[str, dict[str, str]] = {
    "[": {**dict.fromkeys(_VALUES, "after item"), "]": "closed"},
    "item": dict.fromkeys(_VALUES, "after item"),
    "after item": {",": "item", "]": "closed"},
    "{": {"string": "after key", "}": "closed"},
    "key": {"string": "after key"},
    "after key": {":": "value"},
    "value": dict.fromkeys(_VALUES, "after value"),
    "after value": {",": "key", "}": "closed"},
}
# `int` refuses NaN and the infinities, which are not JSON.
_decode = json.JSONDecoder(parse_constant=int).raw_decode


@dataclass(slots=True)
class _Open:
    start: int
    state: str
    depth: int = 1


def find_json(text: str, kind: type[Container]) -> Container | None:
    """The first JSON `list` or `dict` in a text, or None."""
    opener = "[" if kind is list else "{"
    if (first := text.find(opener)) < 0:
        return None
    # Most answers are short and valid. Within this length none can be too deep.
    try:
        return cast(Container, _decode(text[first : first + 2 * MAX_DEPTH])[0])
    except ValueError:
        pass
    # Trying the decoder at every bracket takes quadratic time on nested ones. One scan settles
    # every bracket that it passes.
    ends: dict[int, int | None] = {}
    for bracket in re.finditer(re.escape(opener), text):
        start = bracket.start()
        if start not in ends:
            _scan(text, start, ends)
        if ends[start] is not None:
            return cast(Container, json.loads(text[start : ends[start]]))
    return None


def _scan(text: str, start: int, ends: dict[int, int | None]) -> None:
    """Note where each container from `start` on ends, or None if it is not valid JSON."""
    ends[start] = None
    stack = [_Open(start, text[start])]
    position = start + 1
    while stack and (token := _TOKEN.match(text, position)):
        position = token.end()
        state = _GRAMMAR[stack[-1].state].get(token["mark"] or str(token.lastgroup))
        if state is None:
            return
        stack[-1].state = state
        if token["open"]:
            ends[position - 1] = None
            stack.append(_Open(position - 1, token["open"]))
        elif state == "closed":
            closed = stack.pop()
            if closed.depth <= MAX_DEPTH:
                ends[closed.start] = position
            if stack:
                stack[-1].depth = max(stack[-1].depth, closed.depth + 1)
