"""The `Episode` record, the masking of its secrets, and the hashes of its first prompt.

The record's fields are also the keys of our JSON Lines format.
"""

import hashlib
import json
import pickle
from collections.abc import Callable, Collection, Mapping, Sequence
from functools import cache, lru_cache
from typing import Annotated, Any, Literal, NamedTuple, Self

from pydantic import BeforeValidator, Field, ValidationError, model_validator

from rollbook.records.alignment import align_turns, conversation_fields, held_conversation
from rollbook.records.conversation import Entry, as_dictionaries, entries
from rollbook.records.frame import NO_PROMPT
from rollbook.records.message import SYSTEM_ROLES
from rollbook.records.message import Message as Message
from rollbook.records.prompts import PromptLog
from rollbook.records.run import Run
from rollbook.records.turn import MAX_INTEGER as MAX_INTEGER
from rollbook.records.turn import Conversation, Count, Plain, is_unused, peek_messages
from rollbook.records.turn import Record as Record
from rollbook.records.turn import Turn as Turn
from rollbook.records.values import plain, replace_leaves, total
from rollbook.redaction import Secret, hide, secrets_in, secrets_in_settings

TERM_TOLERANCE = 1e-4
"""How closely a step's terms must add up to its reward."""
TOTAL_USAGE = "total_usage"
"""A key of the metadata: the whole episode's `input_tokens`, `output_tokens` and `cost`, where a
file states them. Each counts in place of the sum over the turns."""
TASK_CHECKSUM = "task_checksum"
"""A key of the metadata: text that identifies the task's content. It stands in for the first
prompt, which a simulated user or a container's name makes different every time."""
_MAPPINGS = (dict, Mapping)  # isinstance is much faster for dict than for Mapping
_DERIVED = frozenset({"task", "status", "total_reward"})
CHECKSUM_PREFIX = "task checksum "


def _name(value: Any) -> Any:
    value = plain(value)
    return str(value) if type(value) is int else value


Json = Annotated[Any, Plain]
JsonObject = Annotated[dict[str, Any], Plain]
Name = Annotated[str | None, BeforeValidator(_name)]
Integer = Annotated[Count, Plain]
"""Pydantic would read a NumPy integer through a float, which changes a large seed."""
Terms = Annotated[dict[str, float | None], Plain]


class Step(Record):
    """One transition of the environment."""

    turn: Count = None
    """The turn whose completion chose this action, from 0."""
    action: Json = None
    action_label: str | None = None
    """The action in a few words."""
    reward: float | None = None
    """Its reward: the sum of its terms unless given."""
    terms: Terms = Field(default_factory=dict)
    """The reward by cause. A term that is absent is 0; one that is None is unknown."""
    done: bool | None = None
    """Whether the episode ended here by the environment's own rules."""
    observation: Json = None
    """What the policy saw before it acted."""
    info: JsonObject = Field(default_factory=dict)
    """Whatever else the environment reported. Its `note` is printed beside the step."""

    @model_validator(mode="after")
    def _fill_reward(self) -> Self:
        if "reward" not in self.__pydantic_fields_set__:
            self._derive("reward", total(self.terms.values()))
        return self


class Episode(Record):
    """One attempt at one task. Nearly every field is optional, and missing is never zero.

    In place of `turns` it takes `messages`, a whole conversation in OpenAI's chat shape, as
    dictionaries or the client's own messages and responses. Each assistant message is a turn.
    """

    task: Name = None
    """The problem faced, on which runs are paired. Unless given, it is named after the scenario,
    difficulty and seed, or else after the first prompt."""
    seed: Integer = None
    sample: Integer = 0
    """Counts repeats of a seed, from 0."""
    scenario: Name = None
    difficulty: Name = None
    train_step: Integer = None
    """The training update that this rollout belongs to."""
    group: Name = None
    """Names the rollouts that a trainer compared with one another."""
    split: Name = None
    """Such as `train` or `eval`."""
    truth: Json = None
    """What the environment hid from the policy."""
    metadata: JsonObject = Field(default_factory=dict)

    status: Literal["ok", "truncated", "error"] = "ok"
    """`truncated` was cut off by a limit on its steps or its context. An `error` has no score."""
    error: str | None = None

    total_reward: float | None = None
    """Unless given, the sum over the steps, or with no steps over `terms`."""
    env_reward: float | None = None
    """The environment's own total, which can differ."""
    terminal_reward: float | None = None
    """The part of the reward that graded the ending."""
    terms: Terms = Field(default_factory=dict)
    """Reward terms that belong to no step."""

    advantage: float | None = Field(default=None, exclude_if=is_unused)
    """What the trainer weighted this rollout by, if it said."""

    success: bool | None = None
    """Whether the task was achieved."""
    score: float | None = None
    """How well it was achieved; higher is better."""
    outcomes: Annotated[dict[str, bool | float | None], Plain] = Field(default_factory=dict)
    """More flags and numbers that say what was achieved."""

    turns: list[Turn] = Field(default_factory=list)
    steps: list[Step] = Field(default_factory=list)
    last_messages: list[Any] = Field(default_factory=list, exclude_if=is_unused)
    """The messages that no turn was given, such as the results of the last tool calls. They may
    begin with the last reply, exactly as it was written."""

    @property
    def conversation(self) -> Conversation:
        """Each message once, however the turns repeat or drop them."""
        held = held_conversation(self.turns, self.last_messages)
        return held or align_turns(self.turns, self.last_messages)

    @property
    def messages(self) -> list[Message]:
        """The whole conversation: exactly as it was given, or else in OpenAI's shape."""
        return [one for one in as_dictionaries(self.conversation, self.turns) if one is not None]

    def entries(self) -> list[Entry]:
        """The conversation as typed messages with their turns, whichever API's shape it was in."""
        return entries(self.conversation, self.turns)

    @model_validator(mode="wrap")
    @classmethod
    def _complete(cls, fields: Any, check: Callable[[Any], Self]) -> Self:
        if is_chat := isinstance(fields, _MAPPINGS) and "messages" in fields:
            if fields.get("turns") or fields.get("last_messages"):
                raise ValueError("an episode takes messages or turns: give only one of them")
            fields = dict(fields)
            fields |= conversation_fields(fields.pop("messages"))
        episode = check(fields)
        if not (is_chat or held_conversation(episode.turns, episode.last_messages)):
            align_turns(episode.turns, episode.last_messages)
        if episode.task is None:
            episode._derive("task", episode._default_task())
        if episode.error is not None and "status" not in episode.model_fields_set:
            episode._derive("status", "error")
        if episode.total_reward is None:
            episode._derive("total_reward", episode._default_total())
        return episode

    def given_fields(self) -> dict[str, Any]:
        """The fields to validate again after an edit, without those that follow from the rest."""
        fields = _given(self, _DERIVED)
        if isinstance(self.steps, list):
            fields["steps"] = [
                _given(s, {"reward"}) if isinstance(s, Step) else s for s in self.steps
            ]
        if isinstance(self.turns, list):
            fields["turns"] = [
                vars(turn) | {"messages": peek_messages(turn)} if isinstance(turn, Turn) else turn
                for turn in self.turns
            ]
        return fields

    def mark_derived(self) -> Self:
        """Mark the fields that equal their derived value as not given, so that they follow a later
        edit. An episode that was read back does not record which fields were given."""
        if self.status == ("ok" if self.error is None else "error"):
            self.model_fields_set.discard("status")
        if self.total_reward == self._default_total():
            self.model_fields_set.discard("total_reward")
        for step in self.steps:
            if step.terms and step.reward == total(step.terms.values()):
                step.model_fields_set.discard("reward")
        return self

    def turn_index(self, step: int) -> int | None:
        """The turn that chose a step. A step that names none goes with the turn of its number."""
        named = self.steps[step].turn
        index = step if named is None else named
        return index if 0 <= index < len(self.turns) else None

    def term_total(self, term: str) -> float | None:
        """A term's sum over the whole episode; None if any part of it is unknown."""
        parts = [self.terms.get(term, 0.0), *(step.terms.get(term, 0.0) for step in self.steps)]
        return None if None in parts else total(parts)

    def _default_total(self) -> float | None:
        return total([step.reward for step in self.steps] if self.steps else self.terms.values())

    def _default_task(self) -> str:
        if self.seed is not None:
            return "/".join(filter(None, [self.scenario, self.difficulty, f"seed-{self.seed}"]))
        first_prompt = self.turns and (peek_messages(self.turns[0]) or self.turns[0].prompt)
        first_prompt = first_prompt or (self.last_messages and self.messages[:2])
        if not first_prompt:
            raise ValueError("an episode needs a task, a seed or a prompt to name its problem")
        digest = hashlib.sha256(json.dumps(first_prompt, sort_keys=True).encode())
        return f"prompt-{digest.hexdigest()[:16]}"


def _given(record: Record, derived: Collection[str]) -> dict[str, Any]:
    given = record.model_fields_set
    return {name: v for name, v in vars(record).items() if name in given or name not in derived}


_MISPLACED = {
    "reward": "use total_reward, or give each of its steps a reward",
    **dict.fromkeys(
        ("prompt", "completion"),
        "put it in a turn, as in turns=[{'prompt': ..., 'completion': ...}]",
    ),
}


def describe_invalid(error: ValidationError) -> str:
    """The first thing that is wrong with a record, in one line that names the field."""
    problem = error.errors(include_url=False)[0]
    field = ".".join(map(str, problem["loc"]))
    if problem["type"] == "extra_forbidden":
        cure = _MISPLACED.get(field, "check the spelling, or put it in metadata")
        return f"{error.title} has no field '{field}': {cure}"
    if problem["type"] == "missing":
        return f"{error.title} lacks the field '{field}'"
    if problem["loc"][:1] == ("outcomes",) and len(problem["loc"]) > 1:
        name = f"the outcome {problem['loc'][1]!r} is {problem['input']!r:.60}"
        return f"{name}: give a flag or a number, or put it in metadata"
    message = problem["msg"].removeprefix("Value error, ")
    return f"{error.title}.{field} is {problem['input']!r:.60}: {message}" if field else message


def secrets_of_run(run: Run) -> list[Secret]:
    """The secrets in a run's names and settings. Call it before those are masked."""
    return [*secrets_in(f"{run.env}\n{run.policy}"), *secrets_in_settings(plain(run.params))]


def mask_secrets(episode: Episode, secrets: Collection[Secret]) -> Episode:
    """The episode itself if it has none of them, and otherwise a copy with every text masked."""
    if not (secrets and _has_any(episode, secrets)):
        return episode
    hide_text = cache(lambda text: hide(text, secrets))
    prompts, messages = PromptLog(), {}

    def mask(value: Any) -> Any:
        return replace_leaves(value, lambda leaf: hide_text(leaf) if type(leaf) is str else leaf)

    def masked(record: Record, **done: Any) -> Any:
        fields = {name: mask(value) for name, value in vars(record).items() if name not in done}
        return record.model_copy(update=fields | done)

    def masked_turn(turn: Turn) -> Any:
        """Mask a turn. Messages that the turns share are masked once, and stay shared."""
        for message in turn.messages:
            if id(message) not in messages:
                messages[id(message)] = mask(message)
        own, text = [messages[id(message)] for message in turn.messages], turn.prompt
        return masked(turn, messages=own, prompt=text and prompts.add(hide(text, secrets), own))

    turns, steps = list(map(masked_turn, episode.turns)), list(map(masked, episode.steps))
    result: Episode = masked(episode, turns=turns, steps=steps, status=episode.status)
    return result


def _has_any(episode: Episode, secrets: Collection[Secret]) -> bool:
    """Whether the episode contains a secret. Searching its pickle is much faster than a walk."""
    turns = episode.turns
    fields = vars(episode) | {"turns": [*map(vars, turns)], "steps": [*map(vars, episode.steps)]}
    # A lazy prompt is kept in pieces, and a secret may lie across two of them.
    whole = (turn.prompt or "" for turn in turns if not turn.messages or turn is turns[-1])
    pickled = pickle.dumps(fields)
    if found := [one for one in secrets if one.value.encode(errors="surrogatepass") in pickled]:
        # a short secret counts only in a password's position
        text = pickled.decode(errors="replace")
        if hide(text, found) != text or not all(one.value.isascii() for one in found):
            return True
    return any(hide(prompt, secrets) != prompt for prompt in whole)


class FirstPrompt(NamedTuple):
    """What the model was first given, without what varies by tool, such as message ids."""

    user: str
    """Every message but the system's, or the whole prompt if it is not a conversation."""
    system: str = ""
    rendered: str | None = None
    """The messages as one string, if the episode has both."""

    @classmethod
    def of(cls, episode: Episode, *, with_rendered: bool = True) -> Self | None:
        if isinstance(checksum := episode.metadata.get(TASK_CHECKSUM), str):
            return cls(CHECKSUM_PREFIX + checksum)
        if not episode.turns:
            return None
        turn = episode.turns[0]
        if not (messages := peek_messages(turn)):
            return cls(turn.prompt or "")
        return cls(*_by_role(messages), turn.prompt if with_rendered else None)


def prompt_hashes(episode: Episode) -> tuple[int, int]:
    """The hashes of the first prompt's user and system parts. They are stored, so the way they are
    computed must never change."""
    first = FirstPrompt.of(episode, with_rendered=False)
    if first is None or not (first.user or first.system):
        return NO_PROMPT, NO_PROMPT
    return _hash(first.user), _hash(first.system)


def _by_role(messages: Sequence[Message]) -> tuple[str, str]:
    user: list[str] = []
    system: list[str] = []
    for message in messages:
        part = system if message.get("role") in SYSTEM_ROLES else user
        part.append(_text(message.get("content")))
    return "\n\n".join(user), "\n\n".join(system)


def _text(content: Any) -> str:
    if isinstance(content, str | None):
        return content or ""
    if isinstance(content, list):
        return "\n".join(map(_text, content))
    if isinstance(content, dict) and isinstance(text := content.get("text"), str):
        return text
    return json.dumps(content, sort_keys=True)  # such as an image


@lru_cache(maxsize=8)  # neighbouring episodes mostly share their prompts
def _hash(text: str) -> int:
    digest = hashlib.blake2b(text.encode(errors="surrogatepass"), digest_size=8).digest()
    return int.from_bytes(digest) >> 1 or 1  # positive, and within a BIGINT
