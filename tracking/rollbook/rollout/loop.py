"""The rollout loop: prompt, complete, parse, step."""

import sysconfig
import time
import traceback
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from functools import cache
from pathlib import Path
from typing import Any, TypeVar

from pydantic import ValidationError

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Episode, Message, Step, Turn, describe_invalid
from rollbook.records.values import plain, replace_leaves
from rollbook.redaction import Secret, hide, redact
from rollbook.rollout.environment import Environment, Mode, Result, Start, Transition
from rollbook.rollout.policies.base import Policy, Reply, Request
from rollbook.rollout.reasoning import OPEN, THINK_TAGS, USUAL_TAGS, leading_reasoning

T = TypeVar("T")

_REPLY_FIELDS = ("completion", "reasoning", "finish_reason")
_LIBRARIES = (f"{Path(__file__).parents[1]}/", *map(sysconfig.get_path, ("stdlib", "purelib")), "<")


@dataclass(frozen=True)
class EpisodeSpec:
    """Which episode to run."""

    seed: int
    mode: Mode
    sample: int = 0
    scenario: str | None = None
    difficulty: str | None = None
    max_steps: int | None = None


def opening_messages(env: Environment, observation: Any, mode: Mode) -> list[Message]:
    instructions = _expect(str, env.instructions(mode), "goal or instructions")
    system = [{"role": "system", "content": instructions}] if instructions else []
    return [*system, _user_message(env, observation)]


def _user_message(env: Environment, observation: Any) -> Message:
    return {"role": "user", "content": _expect(str, env.describe(observation), "describe")}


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
    return _mask_secrets(rollout.episode(), policy.secrets)


class _Rollout:
    """An episode in progress. Each part is validated as it is added, so that what came before a
    failure always makes a valid episode."""

    def __init__(self, env: Environment, policy: Policy, spec: EpisodeSpec) -> None:
        self._env, self._policy, self._spec = env, policy, spec
        self._fields: dict[str, Any] = {
            "seed": spec.seed,
            "sample": spec.sample,
            "scenario": spec.scenario,
            "difficulty": spec.difficulty,
        }
        self._turns: list[Turn] = []
        self._steps: list[Step] = []
        self._think_tags: dict[str, list[str]] = {}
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
        messages = opening_messages(env, start.observation, spec.mode)
        while True:
            answer = self._separate_reasoning(self._ask(messages))
            for action in self._parse(answer):
                if not self._act(action):
                    return
            if spec.mode == "plan":
                return
            messages = [
                *messages,
                {"role": "assistant", "content": self._turns[-1].completion},
                _user_message(env, self._observation),
            ]

    def _ask(self, messages: list[Message]) -> Reply:
        spec, index = self._spec, len(self._turns)
        prompt = self._policy.format_prompt(messages)
        tokens = self._turns[-1].input_tokens if index else None
        request = Request(messages, prompt, spec.seed, spec.sample, index, spec.mode, tokens)
        self._turns.append(Turn(prompt=prompt))
        self._turns[-1].messages = messages  # shared between turns; validating would copy them
        began = time.perf_counter()
        reply = self._policy.complete(request)
        self._turns[-1] = Turn(
            prompt=prompt,
            completion=reply.completion,
            reasoning=reply.reasoning,
            finish_reason=reply.finish_reason,
            latency_s=time.perf_counter() - began,
            input_tokens=reply.input_tokens,
            output_tokens=reply.output_tokens,
        )
        self._turns[-1].messages = messages
        return reply

    def _separate_reasoning(self, reply: Reply) -> str:
        """The answer to parse, so that an action that the model only considered is not taken."""
        turn = self._turns[-1]
        text = OPEN + reply.completion if reply.starts_in_reasoning else reply.completion
        answer = _expect(str, self._env.strip_reasoning(text), "strip_reasoning")
        if turn.finish_reason == "stop" and not answer.strip():
            turn.finish_reason = "empty"
        is_split = self._policy.stores_reasoning_apart and reply.reasoning is None
        if is_split and (reasoning := leading_reasoning(reply.completion, answer)):
            turn.reasoning, turn.completion = reasoning.text, answer
            if (tags := (reasoning.opening, reasoning.closing)) != USUAL_TAGS:
                self._think_tags[str(len(self._turns) - 1)] = list(tags)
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
        episode = Episode(**self._fields, turns=self._turns, steps=self._steps)
        if self._think_tags:
            episode.metadata[THINK_TAGS] = self._think_tags
        if not self._steps and episode.status != "error":
            episode.total_reward = 0.0  # an empty plan's reward is known to be zero
        return episode


def _expect(kind: type[T], returned: object, method: str) -> T:
    if not isinstance(returned, kind):
        wanted = "text" if kind is str else f"a rollbook.{kind.__name__}"
        raise RollbookError(
            f"the environment's {method} gave {type(returned).__name__}: it must give {wanted}"
        )
    return returned


def describe_failure(error: BaseException) -> str:
    """One message for the episode, with the last line of the user's own code and no secrets."""
    if isinstance(error, RollbookError):
        return redact(str(error))
    if isinstance(error, ValidationError):
        return redact(describe_invalid(error))
    frames = traceback.extract_tb(error.__traceback__)
    own = [frame for frame in frames if not frame.filename.startswith(_LIBRARIES)]
    place = "".join(
        f" ({Path(at.filename).name}, line {at.lineno}, in {at.name})" for at in own[-1:]
    )
    return redact(f"{type(error).__name__}: {error}{place}")


def _mask_secrets(episode: Episode, secrets: Sequence[Secret]) -> Episode:
    """Mask any secret that the policy repeated. This comes last, so that no result changes."""
    if not secrets:
        return episode
    replies = (getattr(turn, field) for turn in episode.turns for field in _REPLY_FIELDS)
    if all(hide(text, secrets) == text for text in replies if text):
        return episode
    hide_text = cache(lambda text: hide(text, secrets))  # each turn repeats the earlier messages

    def mask(record: object, *fields: str) -> None:
        for field in fields:
            setattr(record, field, replace_leaves(getattr(record, field), mask_leaf))

    def mask_leaf(value: Any) -> Any:
        return hide_text(value) if isinstance(value, str) else value

    mask(episode, "error", "metadata")
    for turn in episode.turns:
        mask(turn, "messages", "prompt", *_REPLY_FIELDS)
    for step in episode.steps:
        mask(step, "action", "action_label", "observation", "info")
    return episode
