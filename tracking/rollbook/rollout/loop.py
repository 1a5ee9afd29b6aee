"""The rollout loop: prompt, complete, run any tool calls, parse, step."""

import logging
import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass, replace
from functools import cache
from typing import TYPE_CHECKING, Any, TypeVar, cast

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Episode, Step, Turn
from rollbook.records.message import ASSISTANT, TOOL, USER, Message, ToolCall, read_tool_call
from rollbook.records.prompts import LazyPrompt, PromptLog
from rollbook.records.reasoning import (
    OPEN,
    THINK_TAGS,
    USUAL_TAGS,
    leading_reasoning,
    strip_reasoning,
)
from rollbook.records.run import SERVER_FAULT
from rollbook.records.turn import CONTEXT_OVERFLOW, is_context_overflow
from rollbook.records.values import plain, plain_text
from rollbook.rollout.environment import Environment, Mode, Result, Start, Transition
from rollbook.rollout.policies.base import Policy, Reply, Request, ServerFaultError, prefill_of
from rollbook.rollout.tools import Toolbox
from rollbook.rollout.user_code import describe_failure

if TYPE_CHECKING:
    from rollbook.rollout.datasets.environment import Grader

T = TypeVar("T")

MAX_TOOL_TURNS = 50
"""Without `max_turns`, an episode is cut off after this many turns in a row that take no step."""

log = logging.getLogger("rollbook")


@dataclass(frozen=True)
class EpisodeSpec:
    """Which episode to run."""

    seed: int
    mode: Mode
    sample: int = 0
    scenario: str | None = None
    difficulty: str | None = None
    max_steps: int | None = None
    max_turns: int | None = None
    price: tuple[float, float] | None = None
    """Dollars per million input tokens, and per million output tokens."""
    is_graded_later: bool = False
    """A dataset's episode is left without a reward, to be graded with its task's other samples."""


def opening_messages(env: Environment, observation: Any, mode: Mode) -> list[Message]:
    if _is_dataset(env):
        return cast(list[Message], observation)
    instructions = _expect(str, env.instructions(mode), "goal or instructions")
    system = [{"role": "system", "content": instructions}] if instructions else []
    return [*system, _user_message(env, observation)]


def _is_dataset(env: Environment) -> bool:
    """Not `isinstance`, since an environment may be behind a proxy."""
    return getattr(env, "_is_dataset", False) is True


def _user_message(env: Environment, observation: Any) -> Message:
    return {"role": USER, "content": _expect(str, env.describe(observation), "describe")}


def run_episode(env: Environment, policy: Policy, spec: EpisodeSpec) -> Episode:
    """Any exception except `InputError` gives an episode with the status `error`."""
    rollout = _Rollout(env, policy, spec)
    try:
        rollout.run()
        rollout.add_result()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        with suppress(Exception):  # the first failure is the one worth reporting
            rollout.add_result()
        rollout.update(status="error", error=describe_failure(error))
    episode = rollout.episode()
    if _is_dataset(env) and not spec.is_graded_later:
        grader: Grader = cast(Any, env).grader
        [episode] = grader.grade(spec.seed, [episode])
    return episode


def why_unanswered(episode: Episode) -> str | None:
    """Its error, or the context overflow that came before any reply."""
    overflow = episode.metadata.get(CONTEXT_OVERFLOW) if len(episode.turns) == 1 else None
    return overflow or episode.error


class _Rollout:
    """An episode in progress. Each part is validated as it is added, so that what came before a
    failure always makes a valid episode."""

    def __init__(self, env: Environment, policy: Policy, spec: EpisodeSpec) -> None:
        self._env, self._policy, self._spec = env, policy, spec
        self._fields: dict[str, Any] = {
            # A row's number is no property of its problem, and would hinder pairing.
            "seed": None if _is_dataset(env) else spec.seed,
            "sample": spec.sample,
            "scenario": spec.scenario,
            "difficulty": spec.difficulty,
        }
        self._turns: list[Turn] = []
        self._steps: list[Step] = []
        self._metadata: dict[str, Any] = {}
        self._messages: list[Message] = []
        self._prompts = PromptLog()
        self._observation: Any = None
        self._started = False

    def run(self) -> None:
        env, spec = self._env, self._spec
        start = _expect(Start, env.reset(spec.seed, spec.scenario, spec.difficulty), "reset")
        self.update(
            task=start.task,
            truth=plain(start.truth),
            scenario=start.scenario or spec.scenario,
            difficulty=start.difficulty or spec.difficulty,
        )
        self._observation, self._started = start.observation, True
        self._messages = [*opening_messages(env, start.observation, spec.mode)]
        self._tools = Toolbox(env.model_tools())
        while self._take_turn():
            pass

    def _take_turn(self) -> bool:
        """Call the model and act on its reply. Return whether the episode continues."""
        if (reply := self._ask()) is None:
            return self._truncate()
        answer = self._separate_reasoning(reply)
        turn = self._turns[-1]
        if reply.later:
            self._messages += [self._message_of(turn, reply), *reply.later]
        elif turn.tool_calls and not reply.earlier:
            if self._tools.schemas:
                self._messages.append(self._message_of(turn, reply))
                if not all(map(self._call_tool, map(read_tool_call, turn.tool_calls))):
                    return False
                return self._truncate() if self._is_out_of_turns() else True
            _warn_of_calls_without_tools()
        if _is_dataset(self._env):
            return False
        if not all(map(self._act, self._parse(answer))) or self._spec.mode == "plan":
            return False
        if self._is_out_of_turns():
            return self._truncate()
        if not reply.later:
            self._messages.append({"role": ASSISTANT, "content": turn.completion})
        self._messages.append(_user_message(self._env, self._observation))
        return True

    def _truncate(self) -> bool:
        """End the episode as it stands. A dataset's rewards grade what there is."""
        self.update(status="truncated")
        return False

    def _is_out_of_turns(self) -> bool:
        if self._spec.max_turns:
            return len(self._turns) >= self._spec.max_turns
        acted = cast(int, self._steps[-1].turn) + 1 if self._steps else 0
        return len(self._turns) - acted >= MAX_TOOL_TURNS

    def _ask(self) -> Reply | None:
        """None if the conversation no longer fits in the model's context window."""
        spec, index = self._spec, len(self._turns)
        messages, tools = self._messages, self._tools.schemas
        text = self._policy.format_prompt(messages, tools)
        prompt: Any = self._prompts.add(text, messages) if index else text
        tokens = self._turns[-1].input_tokens if index else None
        self._turns.append(asked := Turn(messages=messages, prompt=prompt))
        began = time.perf_counter()
        request = Request(
            asked.messages, text, spec.seed, spec.sample, index, spec.mode, tokens, tools
        )
        try:
            reply = self._policy.complete(request)
        except InputError:
            raise
        except Exception as error:
            if _is_server_fault(error):
                asked.finish_reason = SERVER_FAULT
            elif is_context_overflow(f"{type(error).__name__}: {error}"):
                asked.finish_reason = CONTEXT_OVERFLOW
                self._metadata[CONTEXT_OVERFLOW] = describe_failure(error)
                return None
            raise
        latency = time.perf_counter() - began if reply.latency_s is None else reply.latency_s
        self._turns.pop()
        if reply.earlier:
            prompt = self._add_conversation(reply.earlier)
        self._add_turn(reply, prompt, latency)
        # A prefill may have opened the reasoning, or closed what the chat template had opened.
        if "think>" in (prefill := prefill_of(self._messages)):
            return replace(reply, starts_in_reasoning=not strip_reasoning(f"{prefill}?"))
        return reply

    def _add_turn(self, reply: Reply, prompt: Any, latency: float | None) -> Turn:
        turn = Turn(
            messages=self._messages,
            prompt=prompt,
            completion=reply.completion,
            reasoning=reply.reasoning,
            finish_reason=reply.finish_reason,
            latency_s=latency,
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
            tool_calls=_with_ids(reply.tool_calls, len(self._turns)),
            cost=reply.cost_at(self._spec.price),
        )
        self._turns.append(turn)
        return turn

    def _add_conversation(self, conversation: Sequence[Message | Reply]) -> LazyPrompt:
        """Record the turns of a policy's own agent loop, and return the prompt of its last."""

        def prompt() -> LazyPrompt:
            return self._prompts.add(self._policy.format_prompt(self._messages), self._messages)

        self._messages = []
        for item in conversation:
            if isinstance(item, Reply):
                item = self._message_of(self._add_turn(item, prompt(), None), item)
            self._messages.append(item)
        return prompt()

    def _message_of(self, turn: Turn, reply: Reply) -> Message:
        """A reply within a tool loop, with its reasoning in the form that it came in."""
        message: Message = {"role": ASSISTANT, "content": reply.completion}
        if reply.starts_in_reasoning:
            message["content"] = f"{OPEN}\n{reply.completion}"
        if turn.tool_calls:
            message["tool_calls"] = turn.tool_calls
        if reply.reasoning and not reply.sent_back:
            message["reasoning_content"] = reply.reasoning
        return message | reply.sent_back

    def _call_tool(self, call: ToolCall) -> bool:
        seen, goes_on = plain(self._observation), True
        value, is_error = self._tools.run(call)
        if isinstance(value, Transition):
            action = {"name": call.name, "arguments": call.parsed_arguments}
            goes_on = self._add_step(value, seen, action, f"{call.name}({call.arguments_text})")
            is_error = bool(value.info.get("is_error"))
            value = _user_message(self._env, value.observation)["content"]
        result = {"tool_call_id": call.id, "name": call.name, "content": plain_text(value)}
        self._messages.append({"role": TOOL, **result, "is_error": is_error})
        return goes_on

    def _separate_reasoning(self, reply: Reply) -> str:
        """The answer to parse, so that an action that the model only considered is not taken."""
        turn = self._turns[-1]
        text = OPEN + reply.completion if reply.starts_in_reasoning else reply.completion
        answer = _expect(str, self._env.strip_reasoning(text), "strip_reasoning")
        if turn.finish_reason == "stop" and not (answer.strip() or turn.tool_calls):
            turn.finish_reason = "empty"
        # With no tag of its own, a dataset's rewards would take such reasoning for the answer.
        is_untagged = _is_dataset(self._env) and reply.starts_in_reasoning and not answer
        is_split = (self._policy.stores_reasoning_apart or is_untagged) and reply.reasoning is None
        if is_split and (reasoning := leading_reasoning(reply.completion, answer)):
            turn.reasoning, turn.completion = reasoning.text, answer
            if (tags := (reasoning.opening, reasoning.closing)) != USUAL_TAGS:
                self._metadata.setdefault(THINK_TAGS, {})[str(len(self._turns) - 1)] = list(tags)
        return answer

    def _parse(self, answer: str) -> Sequence[Any]:
        if self._spec.mode == "plan":
            actions = self._env.parse_plan(answer).actions
            self._turns[-1].parsed_ok = len(actions) > 0
            self._env.prepare(actions[: self._spec.max_steps])
            return actions
        action = self._env.parse(answer)
        self._turns[-1].parsed_ok = action is not None
        return [self._env.default_action if action is None else action]

    def _act(self, action: Any) -> bool:
        """Take one step, and return whether the episode continues."""
        # Copied first: many environments change their observation, or the action, in place.
        seen, taken, label = plain(self._observation), plain(action), self._env.label(action)
        transition = _expect(Transition, self._env.step(action), "step")
        return self._add_step(transition, seen, taken, label)

    def _add_step(self, transition: Transition, seen: Any, taken: Any, label: str) -> bool:
        step = Step.model_validate(
            {name: getattr(transition, name) for name in ("reward", "terms", "done", "info")}
            | {"turn": len(self._turns) - 1, "action": taken, "action_label": label}
            | {"observation": seen}
        )
        self._steps.append(step)
        self._observation = transition.observation
        if step.done:
            return False
        limit = self._spec.max_steps or self._env.max_steps
        if transition.truncated or len(self._steps) >= limit:
            self.update(status="truncated")
            return False
        return True

    def update(self, **fields: Any) -> None:
        Episode(**self._fields | fields)  # raises if a field is invalid
        self._fields |= fields

    def add_result(self) -> None:
        if self._started:
            self.update(**vars(_expect(Result, self._env.result(), "result")))

    def episode(self) -> Episode:
        unread = self._messages[len(self._turns[-1].messages) :] if self._turns else []
        episode = Episode(
            **self._fields, turns=self._turns, steps=self._steps, last_messages=unread
        )
        episode.metadata.update(self._metadata)
        if not (self._steps or episode.status == "error" or _is_dataset(self._env)):
            episode.total_reward = 0.0  # an empty plan's reward is known to be zero
        return episode


def _is_server_fault(error: Exception) -> bool:
    """Also as the clients of OpenAI, Anthropic and LiteLLM raise it, in a policy of the user's."""
    if isinstance(error, ServerFaultError | ConnectionError):
        return True
    if is_context_overflow(str(error)):  # which some servers answer with a 500
        return False
    is_lost = any(kind.__name__ == "APIConnectionError" for kind in type(error).__mro__)
    return is_lost or getattr(error, "status_code", None) in (408, 429, 500, 502, 503, 504, 529)


def _with_ids(calls: Sequence[dict[str, Any]], turn: int) -> list[dict[str, Any]]:
    """A server pairs each result with its call by id, and a local model writes none."""
    return [
        call if call.get("id") else call | {"id": f"call_{turn}_{index}"}
        for index, call in enumerate(calls)
    ]


@cache
def _warn_of_calls_without_tools() -> None:
    log.warning(
        "the model called a tool, but none is offered, so only its text was used. The call is "
        "stored. Offer tools with --tools, or with the environment's model_tools()."
    )


def _expect(kind: type[T], returned: object, method: str) -> T:
    if not isinstance(returned, kind):
        wanted = "text" if kind is str else f"a rollbook.{kind.__name__}"
        raise RollbookError(
            f"the environment's {method} gave {type(returned).__name__}: it must give {wanted}"
        )
    return returned
