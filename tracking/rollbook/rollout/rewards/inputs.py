"""What a reward function is given, in each of the styles that trainers call one in."""

import dis
import inspect
from collections.abc import Callable, Iterator, Mapping, Sequence
from dataclasses import dataclass, replace
from itertools import groupby
from types import CodeType
from typing import Any, Literal, Self

from rollbook.errors import InputError
from rollbook.records.conversation import as_dictionaries, parts
from rollbook.records.episode import Episode
from rollbook.records.message import ASSISTANT, TOOL, Message, read_tool_call, role_of, text_of
from rollbook.records.reasoning import CLOSE, THINK_TAGS, USUAL_TAGS, strip_reasoning
from rollbook.rollout.datasets.prompts import Row, has_value, list_columns
from rollbook.rollout.policies.base import with_calls_as_text

Style = Literal["plain", "trl", "verl", "verl-batch", "reasoning-gym"]

OF_TRAINERS = ("completion_ids", "trainer_state", "environments")
_ANSWER_NAMES = ("answer", "solution", "ground_truth")
_LIKELY_ANSWERS = (
    *("final_answer", "answers", "answerkey", "golden_answers", "ground_truth", "correct"),
    *("correct_answer", "target", "label", "gold", "solution", "output"),
)
_STYLES: dict[str, Style] = {
    "completions": "trl",
    "solution_str": "verl",
    "solution_strs": "verl-batch",
    "completion": "plain",
    "messages": "plain",
}
"""By the argument that holds the model's text."""
_VARIADIC = (inspect.Parameter.VAR_POSITIONAL, inspect.Parameter.VAR_KEYWORD)


@dataclass(frozen=True)
class RewardInput:
    prompt: list[Message]
    row: Row
    """The dataset's columns."""
    text_prompt: str | None = None
    """The prompt as text, unless it is conversational."""
    answer_column: str | None = None
    """The column that the user named as the right answer."""
    first_choice: int | None = None
    """0 or 1, if the dataset's answers are positions among its choices."""
    replies: tuple[Message, ...] = ()
    """The model's messages and the tools' results."""

    @property
    def completion(self) -> str:
        """The model's last message, with any `<think>` block."""
        written = (one for one in reversed(self.replies) if one.get("role") == ASSISTANT)
        return text_of(next(written, {}).get("content"))

    def with_completion(self, text: str) -> Self:
        return replace(self, replies=({"role": ASSISTANT, "content": text},))

    def with_replies_of(self, episode: Episode, *, last_only: bool = False) -> Self:
        """The reply is empty if the context overflowed before the model gave one."""
        if last_only and episode.turns and episode.turns[-1].has_output:
            replies: tuple[Message, ...] = (_as_written(episode, len(episode.turns) - 1),)
        else:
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
    if turn.reasoning is not None and CLOSE not in text:
        opening, closing = episode.metadata.get(THINK_TAGS, {}).get(str(index), USUAL_TAGS)
        is_cut_off = turn.finish_reason == "length" and not (text or turn.tool_calls)
        if is_cut_off and closing == USUAL_TAGS[1]:
            closing = ""
        if not (closing.strip() or text) and strip_reasoning(opening + "?"):
            opening = USUAL_TAGS[0]  # the prompt had the tag, and this must not pass for an answer
        text = opening + turn.reasoning + closing + text
    message: Message = {"role": ASSISTANT, "content": text}
    if calls := list(map(read_tool_call, turn.tool_calls)):
        message["tool_calls"] = [call.as_dict() for call in calls]
        for given, call in zip(message["tool_calls"], calls, strict=True):
            if (parsed := call.parsed_arguments) is not None:  # TRL gives them as an object
                given["function"]["arguments"] = parsed
    return message


def right_answer(given: RewardInput) -> dict[str, Any]:
    """The dataset's answer under each name that functions take it by. Empty if it has none."""
    row = given.row
    if given.answer_column:
        return dict.fromkeys(_ANSWER_NAMES, row.get(given.answer_column))
    if isinstance(verl := row.get("reward_model"), Mapping) and "ground_truth" in verl:
        return {name: row.get(name, verl["ground_truth"]) for name in _ANSWER_NAMES}
    return {"answer": row["answer"]} if "answer" in row else {}


def answer_column_hint(row: Row) -> str:
    filled = {name.lower(): name for name, value in row.items() if has_value(value)}
    likely = next((filled[name] for name in _LIKELY_ANSWERS if name in filled), "NAME")
    return f"name the column of right answers, as in --answer-column {likely}"


def needs_trainer(reward: str, argument: str) -> InputError:
    return InputError(
        f"the reward {reward} requires {argument}, which only a trainer has: "
        "give it a default, or leave this reward out"
    )


class Signature:
    """Chooses one function's arguments. Its style is told from its parameters' names."""

    def __init__(self, function: Callable[..., Any], name: str) -> None:
        self._name = name
        try:
            parameters = inspect.signature(function).parameters.values()
        except (TypeError, ValueError):  # written in C
            parameters = inspect.Signature().parameters.values()
        self._named = {one.name: one for one in parameters if one.kind not in _VARIADIC}
        self._takes_any = any(one.kind is one.VAR_KEYWORD for one in parameters)
        steps = list(_instructions(function)) if self._takes_any else []
        self.keys_read = {
            step.argval
            for step in steps
            if type(step.argval) is str and step.opname == "LOAD_CONST"
        }
        """The strings in its code, among which are the keys that it reads from `**kwargs`."""
        self._passes_on = any(step.opname == "DICT_MERGE" for step in steps)
        self.style = self._find_style()

    @property
    def takes_groups(self) -> bool:
        """It takes lists of completions, and so may compare them."""
        return self.style in ("trl", "verl-batch")

    @property
    def takes_only_last_reply(self) -> bool:
        names = {name.lower() for name in self._named}
        return self.style == "plain" and not self._takes_any and "messages" not in names

    def arguments(
        self, group: Sequence[RewardInput], extras: dict[str, Any]
    ) -> tuple[list[Any], dict[str, Any]]:
        """Positional and keyword arguments. What the function logs goes into `extras`."""
        offers = list(map(_OFFERS[self.style], group))
        offered = offers[0]
        if self.takes_groups:
            names = dict.fromkeys(name for offer in offers for name in offer)
            offered = {name: [offer.get(name) for offer in offers] for name in names}
        if self.style == "trl":
            offered |= {"log_extra": extras.__setitem__, "log_metric": lambda *_: None}
        spelt = {name.lower(): name for name in offered} | {name: name for name in offered}
        positional, keywords = [], dict(offered) if self._takes_any else {}
        for name, parameter in self._named.items():
            if column := spelt.get(name) or spelt.get(name.lower()):
                value = offered[column]
            elif parameter.default is parameter.empty:
                raise self._missing(name, group[0].row)
            else:
                value = parameter.default
            if parameter.kind is parameter.POSITIONAL_ONLY:
                positional.append(value)
            elif column:
                keywords[name] = value
        return positional, keywords

    def _find_style(self) -> Style:
        names = self._named.keys()
        if style := next((_STYLES[name] for name in _STYLES if name in names), None):
            return style
        if names >= {"answer", "entry"}:
            return "reasoning-gym"
        if style := next((_STYLES[name] for name in _STYLES if name in self.keys_read), None):
            return style
        if self._passes_on:
            return "trl" if "prompts" in names else "plain"
        raise InputError(
            f"the reward {self._name}({', '.join(names)}) would never receive the completion: "
            "name a parameter completion, or use TRL's (completions, ...), verl's "
            "(data_source, solution_str, ground_truth, extra_info) or reasoning-gym's "
            "(answer, entry)"
        )

    def _missing(self, name: str, row: Row) -> InputError:
        if name in OF_TRAINERS:
            return needs_trainer(self._name, name)
        fix = "add that column, or rename the parameter"
        if name.removesuffix("s") in _ANSWER_NAMES:
            fix = answer_column_hint(row)
        return InputError(
            f"the reward {self._name} needs {name!r}, and the dataset has no such column "
            f"(it has {list_columns(row)}): {fix}"
        )


def _instructions(function: Any) -> Iterator[dis.Instruction]:
    inner = inspect.unwrap(getattr(function, "func", function))
    code = getattr(inner, "__code__", None) or getattr(type(inner).__call__, "__code__", None)
    waiting = [code] if code else []
    while waiting:
        code = waiting.pop()
        waiting += [one for one in code.co_consts if isinstance(one, CodeType)]
        yield from dis.get_instructions(code)


def _plain(given: RewardInput) -> dict[str, Any]:
    prompt = given.prompt if given.text_prompt is None else given.text_prompt
    conversation = [*given.prompt, *given.replies]
    texts = {"prompt": prompt, "completion": given.completion, "messages": conversation}
    return {**given.row, **right_answer(given), **texts}


def _trl(given: RewardInput) -> dict[str, Any]:
    is_text = given.text_prompt is not None
    columns = {**given.row, **right_answer(given)}
    return {
        **{name: value for name, value in columns.items() if name not in ("prompt", "completion")},
        "prompts": given.text_prompt if is_text else given.prompt,
        "completions": given.completion if is_text else list(given.replies),
    }


def _verl(given: RewardInput) -> dict[str, Any]:
    """verl decodes the whole response, here as with Qwen's template. It counts the prompt, each
    reply and each round of tool results as a turn."""
    row, answers = given.row, right_answer(given)
    first, *rest = with_calls_as_text(given.replies) or [{"content": ""}]
    response = first["content"] + "".join(f"\n{one['role']}\n{one['content']}" for one in rest)
    rounds = groupby(given.replies, lambda message: role_of(message) == TOOL)
    turns = 1 + sum(1 if is_result else len(list(run)) for is_result, run in rounds)
    info = row.get("extra_info") or {}
    if isinstance(info, Mapping):
        info = {**info, "num_turns": turns, "rollout_reward_scores": {}}
    found = {"data_source": row.get("data_source"), "extra_info": info, "solution_str": response}
    for source, name in ((answers, "ground_truth"), (row, "ground_truth"), (answers, "answer")):
        if name in source:
            found.setdefault("ground_truth", source[name])
    return found


_OFFERS: dict[Style, Callable[[RewardInput], dict[str, Any]]] = {
    "plain": _plain,
    "trl": _trl,
    "verl": _verl,
    "verl-batch": lambda given: {f"{name}s": value for name, value in _verl(given).items()},
    "reasoning-gym": lambda given: {"answer": given.completion, "entry": dict(given.row)},
}
