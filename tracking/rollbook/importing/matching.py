"""Whether a stored run came from a file, when the readers have changed since it was imported.

The first release kept no hash of a file. Its runs are matched on values that it copied from the
file and that any reader must keep, wherever that reader puts them.
"""

import math
from collections.abc import Iterable, Iterator
from typing import Any

from rollbook.formats.hashing import canonical
from rollbook.formats.shared.conversations import new_messages, parsed, text_of
from rollbook.formats.shared.values import only, without
from rollbook.records.episode import Episode, Turn
from rollbook.records.values import total
from rollbook.redaction import MASK

_LAST_MESSAGES = "last_messages"
_PLACE = {"seed", "scenario", "difficulty", "train_step", "group", "split"}
_GIVEN = {"steps", "env_reward", "terminal_reward"}
_WORKED_OUT = {"task", "sample", "status", "total_reward", "success", "score", "terms", "outcomes"}
# The first release's formats whose readers have to work those fields out, and may do it better now.
_TOOLS = ("inspect", "trl", "verifiers")
_TEXT_KEYS = {"content", "text", "completion", "prompt"}


def is_same_episode(stored: Episode, read: Episode, form: str) -> bool:
    exact = _PLACE | _GIVEN | (set() if form in _TOOLS else _WORKED_OUT)
    return (
        canonical(stored.model_dump(include=exact)) == canonical(read.model_dump(include=exact))
        and agree(stored.metadata, read.metadata)
        and set(_copied(stored, form)) <= set(_values(_linear(read)))
    )


def agree(stored: Any, read: Any) -> bool:
    """Whether they are equal in the keys that both have. What was masked may have been anything."""
    if isinstance(stored, dict) and isinstance(read, dict):
        shared = (stored.keys() & read.keys()) - {_LAST_MESSAGES}
        return all(agree(stored[key], read[key]) for key in shared)
    if isinstance(stored, list) and isinstance(read, list):
        return len(stored) == len(read) and all(map(agree, stored, read))
    return repr(stored) == repr(read) or any(MASK in str(one) for one in (stored, read))


def differences(stored: Episode, read: Episode) -> Iterator[str]:
    """The fields that results rest on, and that the two readings disagree about."""
    yield from _unequal(
        [stored], [read], Episode.model_fields.keys() - {"metadata", "error", "turns"}
    )
    if len(stored.turns) != len(read.turns):
        yield "turns"
    else:
        yield from _unequal(stored.turns, read.turns, Turn.model_fields.keys() - {"messages"})


def _unequal(stored: Iterable[Any], read: Iterable[Any], fields: set[str]) -> Iterator[str]:
    for pair in zip(stored, read, strict=True):
        first, second = (record.model_dump(include=fields) for record in pair)
        if first != second:  # which NaN alone would also cause
            yield from (name for name in first if canonical(first[name]) != canonical(second[name]))


def _linear(episode: Episode) -> dict[str, Any]:
    turns = [
        turn.model_dump(exclude={"messages"}) | {"messages": messages}
        for turn, messages in zip(episode.turns, new_messages(episode.turns), strict=True)
    ]
    return episode.model_dump(exclude={"turns"}) | {"turns": turns}


def _copied(episode: Episode, form: str) -> Iterator[tuple[str, Any]]:
    """The values of an episode that the first release took from the file unchanged."""
    fields = _linear(episode)
    copied = only(fields, ("terms", "outcomes", "truth"))
    if episode.total_reward != total(episode.terms.values()) or form not in ("inspect", "trl"):
        copied["total_reward"] = episode.total_reward
    yield from _values(copied)
    turns = [without(turn, ["prompt"] if turn["messages"] else []) for turn in fields["turns"]]
    rest = [episode.metadata, episode.metadata.get("inspect")]
    said = [turns, [one.get(_LAST_MESSAGES) for one in rest if isinstance(one, dict)]]
    yield from (
        (key, one) for key, one in _values(said) if key in ("text", "arguments", "latency_s")
    )


def _values(value: Any, key: str = "") -> Iterator[tuple[str, Any]]:
    """Every known value in a record, after its nearest key. Tool calls of any shape are alike."""
    if key == "tool_calls":
        value = parsed(value)
    if key == "arguments":
        yield key, canonical(parsed(value))
    elif isinstance(value, dict):
        for name, item in value.items():
            yield from _values(item, name)
    elif isinstance(value, list):
        for item in [*value, text_of(value)] if key == "content" else value:
            yield from _values(item, key)
    elif value not in (None, "") and not (isinstance(value, float) and math.isnan(value)):
        yield "text" if key in _TEXT_KEYS else key, value
