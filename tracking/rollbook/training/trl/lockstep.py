"""Playing a batch of episodes with the model in training, one turn of all of them at a time."""

import queue
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from dataclasses import dataclass, field

from rollbook.records.episode import Episode, Message
from rollbook.rollout.global_random import IsolatedEnvs
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.base import Policy, PolicyError, Reply, Request
from rollbook.rollout.policies.hf_chat import Chat
from rollbook.training.trl.generation import Speaker


@dataclass
class Conversation:
    """An episode as one sequence of tokens."""

    tokens: list[int] = field(default_factory=list)
    is_own: list[int] = field(default_factory=list)
    """For each token, 1 if the model chose it. Only those are trained on."""

    def context(self, chat: Chat, messages: Sequence[Message]) -> list[int]:
        """The tokens so far, and then the last of these messages."""
        if not self.tokens:
            return chat.encode(chat.prompt(messages))
        return self.tokens + chat.continuation(self.tokens, messages[-1])

    def add_turn(self, context: list[int], said: list[int]) -> None:
        self.is_own += [0] * (len(context) - len(self.tokens)) + [1] * len(said)
        self.tokens = context + said


class _Seat(Policy):
    """One episode's line to the model. Each thread runs the ordinary loop, and waits here."""

    def __init__(self, chat: Chat) -> None:
        self.conversation = Conversation()
        self.requests: queue.SimpleQueue[Request | None] = queue.SimpleQueue()
        self.replies: queue.SimpleQueue[Reply | PolicyError] = queue.SimpleQueue()
        self._chat = chat

    def format_prompt(self, messages: Sequence[Message]) -> str:
        return self._chat.prompt(messages)

    def complete(self, request: Request) -> Reply:
        self.requests.put(request)
        if isinstance(reply := self.replies.get(), PolicyError):
            raise reply
        return reply

    def play(self, envs: IsolatedEnvs, spec: EpisodeSpec) -> Episode:
        try:
            with envs.open() as env:
                return run_episode(env, self, spec)
        finally:
            self.requests.put(None)


def play_together(
    envs: IsolatedEnvs, specs: Sequence[EpisodeSpec], chat: Chat, speaker: Speaker, room: float
) -> list[tuple[Episode, Conversation]]:
    """The model speaks in the caller's thread, to all rows in order, so that a seed repeats.

    An episode whose context outgrows `room` tokens is an error.
    """
    seats = [_Seat(chat) for _ in specs]
    with ThreadPoolExecutor(len(seats), thread_name_prefix="rollbook-episode") as pool:
        try:
            played: list[Future[Episode]] = [
                pool.submit(seat.play, envs, spec) for seat, spec in zip(seats, specs, strict=True)
            ]
            playing = dict(enumerate(seats))
            while contexts := _next_contexts(playing, chat, room):
                playing = {row: seats[row] for row in contexts}
                for row, said in speaker.speak(contexts).items():
                    seats[row].conversation.add_turn(contexts[row], said)
                    seats[row].replies.put(chat.reply(contexts[row], said))
        finally:
            for seat in seats:
                seat.replies.put(PolicyError("the training has stopped"))
    return [(done.result(), seat.conversation) for done, seat in zip(played, seats, strict=True)]


def _next_contexts(playing: dict[int, _Seat], chat: Chat, room: float) -> dict[int, list[int]]:
    contexts = {}
    for row, seat in playing.items():
        if (request := seat.requests.get()) is None:
            continue
        context = seat.conversation.context(chat, request.messages)
        if len(context) <= room:
            contexts[row] = context
        else:
            seat.replies.put(
                PolicyError(
                    f"context overflow: the prompt has {len(context)} tokens, and the model's "
                    f"context window leaves room for {room}: lower --max-steps or --max-tokens, "
                    "or use another model"
                )
            )
    return contexts
