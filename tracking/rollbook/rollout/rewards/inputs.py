"""What a reward function is given, in each of the styles that trainers call one in."""

import inspect
from collections.abc import Callable, Iterator, Mapping
from dataclasses import dataclass, replace
from typing import Any, Literal, Self

from rollbook.errors import InputError
from rollbook.records.conversation import as_dictionaries, parts
from rollbook.records.episode import Episode
from rollbook.records.message import ASSISTANT, Message, read_tool_call, text_of
from rollbook.records.reasoning import THINK_TAGS, USUAL_TAGS

Row = Mapping[str, Any]
Style = Literal["plain", "trl", "verl", "reasoning-gym"]

_ANSWER_NAMES = ("answer", "solution", "ground_truth")
_OF_TRAINERS = ("completion_ids", "trainer_state", "environments")
_MAX_COLUMNS_SHOWN = 12


@dataclass(frozen=True)
class RewardInput:
    prompt: list[Message]
    row: Row
    """The dataset's columns."""
    text_prompt: str | None = None
    """The prompt as text, unless it is conversational."""
    answer_column: str | None = None
    """The column that the user named as the right answer."""
    replies: tuple[Message, ...] = ()
    """The model's messages and the tools' results."""

    @property
    def completion(self) -> str:
        """The model's last message, with any `<think>` block."""
        written = (one for one in reversed(self.replies) if one.get("role") == ASSISTANT)
        return text_of(next(written, {}).get("content"))

    def with_completion(self, text: str) -> Self:
        return replace(self, replies=({"role": ASSISTANT, "content": text},))

    def with_replies_of(self, episode: Episode) -> Self:
        """The reply is empty if the context overflowed before the model gave one."""
        replies = tuple(_replies(episode))
        return replace(self, replies=replies) if replies else self.with_completion("")


def _replies(episode: Episode) -> Iterator[Message]:
    conversation, has_begun = episode.conversation, False
    messages = as_dictionaries(conversation, episode.turns)
    for index, new, reply in parts(conversation):
        if has_begun:
            yield from filter(None, messages[new.start : new.stop])
        if reply is not None and index is not None:
            has_begun = True
            yield _as_written(episode, index)


def _as_written(episode: Episode, index: int) -> Message:
    turn = episode.turns[index]
    text = turn.completion or ""
    if turn.reasoning is not None and "</think>" not in text:
        opening, closing = episode.metadata.get(THINK_TAGS, {}).get(str(index), USUAL_TAGS)
        text = opening + turn.reasoning + closing + text
    message: Message = {"role": ASSISTANT, "content": text}
    if calls := list(map(read_tool_call, turn.tool_calls)):
        message["tool_calls"] = [call.as_dict() for call in calls]
        for given, call in zip(message["tool_calls"], calls, strict=True):
            if call.parsed_arguments is not None:  # TRL gives them as an object
                given["function"]["arguments"] = call.parsed_arguments
    return message


class Signature:
    """Chooses one function's arguments."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):  # written in C
            parameters = inspect.Signature().parameters.values()
        self._named = {one.name: one for one in parameters if one.kind not in _VARIADIC}
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        self.style = self._find_style()

    def arguments(
        self, given: RewardInput, extras: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments. What the function logs goes into `extras`."""
        offered = _OFFERS[self.style](given)
        if self.style == "trl":
            offered |= {"log_extra": extras.__setitem__, "log_metric": lambda *_: None}
        spelt = {name.lower(): name for name in offered} | {name: name for name in offered}
        positional, keywords = [], dict(offered) if self._takes_any else {}
        for name, parameter in self._named.items():
            if column := spelt.get(name) or spelt.get(name.lower()):
                value = offered[column]
            elif parameter.default is parameter.empty:
                raise InputError(self._describe_missing(name, given.row))
            else:
                value = parameter.default
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            elif column:
                keywords[name] = value
        return positional, keywords

    def _find_style(self) -> Style:
        names = self._named.keys()
        if "completions" in names or ("prompts" in names and self._takes_any):
            return "trl"
        if "solution_str" in names:
            return "verl"
        if names & {"completion", "messages"}:
            return "plain"
        if names >= {"answer", "entry"}:
            return "reasoning-gym"
        if self._takes_any:
            return "plain"
        raise InputError(
            f"the reward {self._name}({', '.join(names)}) would never receive the completion: "
            "name a parameter completion, or use TRL's (completions, ...), verl's "
            "(data_source, solution_str, ground_truth, extra_info) or reasoning-gym's "
            "(answer, entry)"
        )

    def _describe_missing(self, name: str, row: Row) -> str:
        if name in _OF_TRAINERS:
            return (
                f"the reward {self._name} requires {name}, which only a trainer has: "
                "give that parameter a default, or leave this reward out"
            )
        fix = "name the column of right answers with --answer-column"
        if name not in _ANSWER_NAMES:
            fix = "add that column, or rename the parameter"
        return (
            f"the reward {self._name} needs {name!r}, and the dataset has no such column "
            f"(it has {list_columns(row)}): {fix}"
        )


def list_columns(row: Row) -> str:
    shown = [f"{name:.40}" for name in row][:_MAX_COLUMNS_SHOWN]
    return ", ".join(shown + ["..."] * (len(row) > len(shown))) or "none"


def right_answer(given: RewardInput) -> dict[str, Any]:
    """The dataset's answer under each name that functions take it by. Empty if it has none."""
    row = given.row
    if given.answer_column:
        return dict.fromkeys(_ANSWER_NAMES, row.get(given.answer_column))
    if isinstance(verl := row.get("reward_model"), Mapping) and "ground_truth" in verl:
        return {name: row.get(name, verl["ground_truth"]) for name in _ANSWER_NAMES}
    return {"answer": row["answer"]} if "answer" in row else {}


def _plain(given: RewardInput) -> dict[str, Any]:
    prompt = given.prompt if given.text_prompt is None else given.text_prompt
    conversation = [*given.prompt, *given.replies]
    texts = {"prompt": prompt, "completion": given.completion, "messages": conversation}
    return {**given.row, **right_answer(given), **texts}


def _trl(given: RewardInput) -> dict[str, Any]:
    is_text = given.text_prompt is not None
    columns = {**given.row, **right_answer(given)}
    return {
        **{
            name: [value] for name, value in columns.items() if name not in ("prompt", "completion")
        },
        "prompts": [given.text_prompt if is_text else given.prompt],
        "completions": [given.completion if is_text else list(given.replies)],
    }


def _verl(given: RewardInput) -> dict[str, Any]:
    row, answers = given.row, right_answer(given)
    found = {"data_source": row.get("data_source"), "extra_info": row.get("extra_info") or {}}
    for source, name in ((answers, "ground_truth"), (row, "ground_truth"), (answers, "answer")):
        if name in source:
            found.setdefault("ground_truth", source[name])
    return found | {"solution_str": given.completion}


def _reasoning_gym(given: RewardInput) -> dict[str, Any]:
    return {"answer": given.completion, "entry": dict(given.row)}


_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)
_OFFERS: dict[Style, Callable[[RewardInput], dict[str, Any]]] = {
    "plain": _plain,
    "trl": _trl,
    "verl": _verl,
    "reasoning-gym": _reasoning_gym,
}
