"""Converting the rollouts that TRL has scored to episodes.

`AsyncGRPOTrainer` scores in a child process, and receives neither the rewards nor the groups that
have no signal. So the child writes each scored group to a file, and the trainer's process stores it
once an update has consumed it.
"""

import math
import pickle
import tempfile
from collections.abc import Collection, Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass
from functools import partial
from itertools import count
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.errors import RollbookError
from rollbook.records.alignment import conversation_fields
from rollbook.records.episode import Episode
from rollbook.records.message import TOOL, Message, read_tool_call, role_of
from rollbook.records.run import SuccessRule
from rollbook.records.turn import Turn
from rollbook.records.values import total
from rollbook.rollout.datasets.dataset import row_task
from rollbook.rollout.datasets.environment import extras_as_fields
from rollbook.rollout.rewards.scorer import number_repeats
from rollbook.training.adapter import ROLLOUTS, Faults, generated_spans, without_media

_NOT_METADATA = ("prompt", "task_id", "image", "images")
_TOOL_ERROR = "{'error': "  # how TRL shows the model an exception
# The data loader reads ahead, so a group that it accepted may be trained on this much later.
_READ_AHEAD_VERSIONS = 2


class ModelCall(NamedTuple):
    input_tokens: int
    output_tokens: int
    last_token: int | None


def model_calls(
    prompt_length: int, tokens: Sequence[int], mask: Sequence[int] | None
) -> list[ModelCall]:
    """The calls that wrote a completion. `mask` is 1 for each token that the model generated."""
    spans = generated_spans(mask) if mask else [slice(0, len(tokens))]
    return [
        ModelCall(
            prompt_length + span.start,
            span.stop - span.start,
            tokens[span.stop - 1] if tokens else None,
        )
        for span in spans
    ]


class ScoredRollout(NamedTuple):
    task: str | None
    """None to name it after its first prompt."""
    row: Mapping[str, Any]
    prompt: Any
    completion: Any
    calls: Sequence[ModelCall]
    scores: Mapping[str, float]
    """What each reward function returned, with NaN for None."""
    extras: Mapping[str, Any]
    """What the reward functions passed to `log_extra`."""
    advantage: float | None


def task_of(row: Mapping[str, Any], id_column: str | None, has_environments: bool) -> str | None:
    """The row's task id. None if the row leaves it to TRL's environment to draw the problem."""
    if has_environments and all(row[name] is None for name in row if name != "prompt"):
        return None
    return row_task(row, "task_id" if "task_id" in row else id_column)


@dataclass(frozen=True)
class Converter:
    """The settings of a trainer that decide how its rollouts are stored."""

    weights: Mapping[str, float]
    """By reward function. One that is not listed has the weight 1."""
    eos_token_ids: Collection[int]
    has_tools: bool
    rule: SuccessRule | None

    def episode(self, rollout: ScoredRollout) -> Episode:
        metadata = {k: v for k, v in rollout.row.items() if k not in _NOT_METADATA}
        episode = Episode(task=rollout.task, metadata=metadata, **self._transcript(rollout))
        return self.with_scores(episode, rollout)

    def with_scores(
        self, episode: Episode, rollout: ScoredRollout, in_steps: str | None = None
    ) -> Episode:
        """`in_steps` names the reward that the episode's steps already hold, term by term."""
        terms = {
            name: None if math.isnan(score) else self.weights.get(name, 1.0) * score
            for name, score in rollout.scores.items()
        }
        episode.total_reward, episode.advantage = total(terms.values()), rollout.advantage
        episode.terms |= {name: value for name, value in terms.items() if name != in_steps}
        if in_steps:
            _scale_steps(episode, self.weights[in_steps])
        if rollout.extras:
            for name, value in extras_as_fields(without_media(rollout.extras)).items():
                is_mapping = isinstance(value, dict)
                setattr(episode, name, getattr(episode, name) | value if is_mapping else value)
        if self.rule:
            episode.success = self.rule.holds(rollout.scores.get(self.rule.name or ""))
        return episode

    def _transcript(self, rollout: ScoredRollout) -> dict[str, Any]:
        """The fields of an `Episode` that hold the text. A tool loop has several turns."""
        fields = _conversation(rollout.prompt, rollout.completion)
        turns, calls = fields["turns"], rollout.calls
        if calls and len(calls) != len(turns):  # a rollout function gives all its turns as one
            written = sum(call.output_tokens for call in calls)
            calls = [ModelCall(calls[0].input_tokens, written, calls[-1].last_token)]
        for turn, call in zip(turns, calls, strict=False):
            ending = "tool_calls" if turn.tool_calls else "stop"
            turn.finish_reason = ending if call.last_token in self.eos_token_ids else "length"
            turn.input_tokens, turn.output_tokens = call.input_tokens, call.output_tokens
        if self.has_tools and turns[-1].tool_calls:  # it ran out of tokens or of iterations
            fields["status"] = "truncated"
        return fields


def _scale_steps(episode: Episode, weight: float) -> None:
    if weight != 1:
        for step in episode.steps:
            step.reward = step.reward and step.reward * weight
            step.terms = {name: value and value * weight for name, value in step.terms.items()}
        episode.terminal_reward = episode.terminal_reward and episode.terminal_reward * weight


def _conversation(prompt: Any, completion: Any) -> dict[str, Any]:
    if isinstance(prompt, str):
        return {"turns": [Turn(prompt=prompt, completion=completion)]}
    asked, written = without_media([prompt, completion])
    _link_results(written)
    fields = conversation_fields(asked + written, first_reply=len(asked))
    last = fields["last_messages"]
    return {"turns": fields["turns"], "last_messages": last if len(last) > 1 else []}


def _link_results(messages: list[Message]) -> None:
    """TRL gives calls no ids, and lists the results of async tools after those of the others."""
    waiting: list[dict[str, Any]] = []
    for position, message in enumerate(messages):
        if role_of(message) != TOOL:
            waiting = list(message.get("tool_calls") or [])
            for number, call in enumerate(waiting):
                call.setdefault("id", f"call_{position}_{number}")
            continue
        message["is_error"] = str(message["content"]).startswith(_TOOL_ERROR)
        names = [read_tool_call(call).name for call in waiting]
        if message.get("name") in names:
            message["tool_call_id"] = waiting.pop(names.index(message["name"]))["id"]


class ScoredGroup(NamedTuple):
    group_id: int
    model_version: int
    episodes: list[Episode]


class AsyncRollouts:
    def __init__(self, trainer: Any, folder: Path) -> None:
        self._trainer, self._folder = trainer, folder
        self._waiting: list[ScoredGroup] = []

    def take(self, step: int, faults: Faults, *, is_last: bool = False) -> list[Episode]:
        """The groups that were trained on or dropped since the last call, as those of `step`."""
        for file in sorted(self._folder.glob("*.pickle")):
            found = pickle.loads(file.read_bytes())
            file.unlink()
            with faults.catching(ROLLOUTS):
                if isinstance(found, str):
                    raise RollbookError(found)
                self._waiting.append(found)
        trainer, episodes, waiting = self._trainer, [], []
        oldest = trainer.model_version - trainer.args.max_staleness - _READ_AHEAD_VERSIONS
        for group in self._waiting:
            is_trained = group.group_id in trainer._trained_groups
            is_dropped = group.group_id in trainer._dropped_groups or group.model_version < oldest
            if not (is_trained or is_dropped or is_last):
                waiting.append(group)
                continue
            for sample, episode in enumerate(group.episodes):
                episode.group, episode.sample = f"train-{step}-{group.group_id}", sample
                episode.metadata |= {"weight_version": group.model_version, "trained": is_trained}
                episodes.append(episode)
        self._waiting = waiting
        return episodes


@contextmanager
def following_worker(
    trainer: Any, converter: Converter, id_column: str | None
) -> Iterator[AsyncRollouts]:
    """Make the rollout worker that is started in the block report its groups."""
    worker = trainer.rollout_worker
    loop_class = worker._loop_cls
    with tempfile.TemporaryDirectory(prefix="rollbook-") as folder:
        worker._loop_cls = partial(_reporting_loop, loop_class, Path(folder), converter, id_column)
        try:
            yield AsyncRollouts(trainer, Path(folder))
        finally:
            worker._loop_cls = loop_class


def _reporting_loop(
    loop_class: Any, folder: Path, converter: Converter, id_column: str | None, **options: Any
) -> Any:
    """Runs in the child. TRL scores one group at a time: its rewards, and then its advantages."""
    loop = loop_class(**options)
    calculate_rewards, compute_advantages = loop._calculate_rewards, loop.compute_advantages
    generate_one, numbers, faults, rewards = loop.generate_one, count(), Faults(), None
    calls: dict[int, list[ModelCall]] = {}  # by the `id` of a completion; a group lacks them

    async def generate_and_keep(*arguments: Any, **options: Any) -> Any:
        rollout = await generate_one(*arguments, **options)
        with faults.catching("token counts"):
            calls[id(rollout.completion)] = list(map(_model_call, rollout.turns))
        return rollout

    async def calculate_and_keep(group: Any) -> Any:
        nonlocal rewards
        rewards = await calculate_rewards(group)
        return rewards

    def compute_and_report(group: Any) -> Any:
        advantages = compute_advantages(group)
        file = folder / f"{next(numbers):012}"
        with faults.catching(ROLLOUTS):
            rollouts = _scored_rollouts(loop, group, rewards, advantages, calls, id_column)
            episodes = list(map(converter.episode, rollouts))
            _write(file, ScoredGroup(group.group_id, group.model_version, episodes))
        if reason := faults.reasons.get(ROLLOUTS):  # the trainer's process must say so too
            with faults.catching(ROLLOUTS):
                _write(folder / "fault", reason)
        return advantages

    loop._calculate_rewards, loop.compute_advantages = calculate_and_keep, compute_and_report
    loop.generate_one = generate_and_keep
    return loop


def _model_call(turn: Any) -> ModelCall:
    written = turn.output_ids
    return ModelCall(len(turn.prompt_ids), len(written), written[-1] if len(written) else None)


def _write(file: Path, content: ScoredGroup | str) -> None:
    file.write_bytes(pickle.dumps(content))
    file.rename(file.with_suffix(".pickle"))  # only now is it read


def _scored_rollouts(
    loop: Any,
    group: Any,
    rewards: Any,
    advantages: Any,
    calls: dict[int, list[ModelCall]],
    id_column: str | None,
) -> Iterator[ScoredRollout]:
    columns = dict(zip(number_repeats(loop.reward_func_names), rewards.tolist(), strict=True))
    if all(reward is None for reward in group.rollout_rewards):
        columns.popitem()  # the last column is for a reward that `generate_one` returns
    has_environments = loop.environment_factories is not None
    row = {name: values[0] for name, values in group.reward_kwargs.items()}
    row["prompt"] = group.prompts[0]
    if has_environments and hasattr(loop.dataset, "__len__"):  # `reset` has added to the prompt
        row = loop.dataset[group.row_index]
    task = task_of(row, id_column, has_environments)
    for index, completion in enumerate(group.completions):
        yield ScoredRollout(
            task=task,
            row=row,
            prompt=group.prompts[index],
            completion=completion,
            calls=calls.pop(id(completion), ()),
            scores={name: values[index] for name, values in columns.items()},
            extras={},
            advantage=float(advantages[index]),
        )
