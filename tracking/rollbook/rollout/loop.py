"""The one rollout loop: prompt, complete, parse, step."""

import time
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, TypeVar

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Episode, Message, Step, Turn
from rollbook.records.values import plain
from rollbook.rollout.environment import Environment, Mode, Result, Start, Transition
from rollbook.rollout.failures import describe_failure
from rollbook.rollout.masking import mask_episode
from rollbook.rollout.policies.base import Policy, Reply, Request
from rollbook.rollout.reasoning import OPEN, THINK_TAGS, USUAL_TAGS, leading_reasoning

T = TypeVar("T")


@dataclass(frozen=True)
class EpisodeSpec:
    """Which episode to play."""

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
    """Play to the end. Whatever goes wrong, bar bad input, gives an `error` episode."""
    play = _Play(env, policy, spec)
    try:
        play.run()
        play.note_result()
    except InputError:
        raise
    except (Exception, SystemExit) as error:
        with suppress(Exception):  # the first failure is the one worth reporting
            play.note_result()
        play.note(status="error", error=describe_failure(error))
    return mask_episode(play.episode(), policy.secrets)


class _Play:
    """An episode under way. Each part is checked as it is noted, so that what came before a
    failure always makes a valid record."""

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
        self.note(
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
        """Take one step, and say whether the episode goes on."""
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
        if transition.truncated or len(self._steps) >= (
            self._spec.max_steps or self._env.max_steps
        ):
            self.note(status="truncated")
            return False
        return True

    def note(self, **fields: Any) -> None:
        Episode(**self._fields | fields)
        self._fields |= fields

    def note_result(self) -> None:
        if self._started:
            self.note(**vars(_expect(Result, self._env.result(), "result")))

    def episode(self) -> Episode:
        episode = Episode(**self._fields, turns=self._turns, steps=self._steps)
        if self._think_tags:
            episode.metadata[THINK_TAGS] = self._think_tags
        if not self._steps and episode.status != "error":
            episode.total_reward = 0.0  # an empty plan is paid nothing, which is known
        return episode


def _expect(kind: type[T], returned: object, method: str) -> T:
    if not isinstance(returned, kind):
        wanted = "text" if kind is str else f"a rollbook.{kind.__name__}"
        raise RollbookError(
            f"the environment's {method} gave {type(returned).__name__}: it must give {wanted}"
        )
    return returned
