"""Multi-turn rollouts with the model being trained, one turn of the whole batch at a time."""

import math
import queue
import threading
from collections.abc import Collection, Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from dataclasses import dataclass, field
from itertools import takewhile
from typing import Any

import torch
import transformers

from rollbook.records.episode import Episode, Message
from rollbook.rollout.loop import EpisodeSpec, run_episode
from rollbook.rollout.policies.base import Policy, PolicyError, Reply, Request, ToolSchema
from rollbook.rollout.policies.hf import left_pad, logits_filters
from rollbook.rollout.policies.hf_model import Chat, context_window
from rollbook.rollout.workers import IsolatedEnvs

# A fast tokenizer raises "Already borrowed" if one thread sets its padding as another encodes.
_tokenizer_lock = threading.Lock()


@dataclass
class TokenSequence:
    """An episode as one sequence of tokens."""

    tokens: list[int] = field(default_factory=list)
    mask: list[int] = field(default_factory=list)
    """1 for each token that the model generated. Only those are trained on."""

    def context(
        self, chat: Chat, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()
    ) -> list[int]:
        """The tokens so far, followed by those of these messages that came after the last reply."""
        if not self.tokens:
            return chat.encode(chat.prompt(messages, tools))
        added = takewhile(lambda message: message["role"] != "assistant", reversed(messages))
        return self.tokens + chat.continuation(self.tokens, list(added)[::-1], tools)

    def add_turn(self, context: list[int], completion: list[int]) -> None:
        self.mask += [0] * (len(context) - len(self.tokens)) + [1] * len(completion)
        self.tokens = context + completion


def generate_episodes(
    envs: IsolatedEnvs, specs: Sequence[EpisodeSpec], chat: Chat, model: Any, config: Any
) -> list[tuple[Episode, TokenSequence]]:
    """Each episode runs the ordinary loop in its own thread. The model runs in the caller's, on
    all rows in order, so that a seed reproduces the batch. `config` is a generation config."""
    sampler = TurnSampler(model, config, chat.end_tokens)
    max_context = (context_window(model) or math.inf) - config.max_new_tokens
    rows = [_QueuedPolicy(chat, max_context) for _ in specs]
    with ThreadPoolExecutor(len(rows), thread_name_prefix="rollbook-episode") as pool:
        try:
            episodes = pool.map(lambda row, spec: row.run(envs, spec), rows, specs)
            active: Collection[int] = range(len(rows))
            while active := {i: context for i in active if (context := rows[i].contexts.get())}:
                for index, completion in sampler.sample(active).items():
                    rows[index].completions.put(completion)
        finally:
            for row in rows:
                row.completions.put(None)
    return [(episode, row.conversation) for episode, row in zip(episodes, rows, strict=True)]


class _QueuedPolicy(Policy):
    """The policy of one episode: it queues each context, and waits for the batch's next turn.
    A None in either queue means that nothing more will come."""

    def __init__(self, chat: Chat, max_context: float) -> None:
        self.conversation = TokenSequence()
        self.contexts: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()
        self.completions: queue.SimpleQueue[list[int] | None] = queue.SimpleQueue()
        self._chat, self._max_context = chat, max_context

    def run(self, envs: IsolatedEnvs, spec: EpisodeSpec) -> Episode:
        try:
            with envs.open() as env:
                return run_episode(env, self, spec)
        finally:
            self.contexts.put(None)

    def format_prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        return self._chat.prompt(messages, tools)

    def complete(self, request: Request) -> Reply:
        with _tokenizer_lock:
            context = self.conversation.context(self._chat, request.messages, request.tools)
        if len(context) > self._max_context:
            raise PolicyError(
                f"context overflow: the prompt has {len(context)} tokens, and the model's context "
                f"window leaves room for {self._max_context}: lower --max-steps or --max-tokens, "
                "or use another model"
            )
        self.contexts.put(context)
        if (completion := self.completions.get()) is None:
            raise PolicyError("the training has stopped")
        self.conversation.add_turn(context, completion)
        with _tokenizer_lock:
            return self._chat.reply(context, completion, request.tools)


class TurnSampler:
    """Samples turn after turn for a batch of conversations, keeping the KV cache between turns.

    Rows are padded within each turn, so the attention mask has holes. Sliding-window and recurrent
    layers would count those as text, so such models re-read their whole history instead.
    """

    def __init__(self, model: Any, config: Any, end_tokens: Collection[int]) -> None:
        self._model, self._limit = model, config.max_new_tokens
        self._end_tokens = torch.tensor(list(end_tokens), device=model.device)
        self._filters = logits_filters(config)
        self._filters.insert(0, transformers.TemperatureLogitsWarper(float(config.temperature)))
        layers = transformers.DynamicCache(config=model.config.get_text_config()).layers
        self._keeps_cache = all(type(layer) is transformers.DynamicLayer for layer in layers)
        self._cached: dict[int, int] = {}  # the number of tokens in the cache, by row
        self._cache: Any = None
        self._mask: Any = None

    def sample(self, contexts: Mapping[int, list[int]]) -> dict[int, list[int]]:
        """Each row's next completion. A context must extend the row's last one and its reply."""
        self._select_rows(list(contexts))
        unread = [context[self._cached[row] :] for row, context in contexts.items()]
        tokens, mask = left_pad(unread, self._model.device)
        unfinished = torch.ones(len(contexts), dtype=torch.bool, device=tokens.device)
        sampled: list[Any] = []
        lengths = torch.zeros_like(unfinished, dtype=torch.long)
        while unfinished.any() and len(sampled) < self._limit:
            scores = self._filters(tokens, self._next_logits(tokens, mask))
            tokens = torch.multinomial(scores.softmax(-1), 1)
            sampled.append(tokens)
            lengths += unfinished
            unfinished &= ~torch.isin(tokens[:, 0], self._end_tokens)
            mask = unfinished[:, None].long()
        self._cached = dict(zip(contexts, self._mask.sum(1).tolist(), strict=True))
        padded = zip(contexts, torch.cat(sampled, 1).tolist(), lengths.tolist(), strict=True)
        return {row: completion[:length] for row, completion, length in padded}

    def _select_rows(self, rows: list[int]) -> None:
        if self._cache is None or not self._keeps_cache:
            self._cache, self._cached = None, dict.fromkeys(rows, 0)
            self._mask = torch.zeros(len(rows), 0, dtype=torch.long, device=self._model.device)
        elif rows != (previous := list(self._cached)):
            kept = torch.tensor([previous.index(row) for row in rows], device=self._mask.device)
            self._cache.batch_select_indices(kept)
            self._mask = self._mask[kept]

    def _next_logits(self, tokens: Any, mask: Any) -> Any:
        self._mask = torch.cat([self._mask, mask], 1)
        positions = (self._mask.cumsum(1) - 1).clamp(min=0)[:, -tokens.shape[1] :]
        output = self._model(
            input_ids=tokens,
            attention_mask=self._mask,
            position_ids=positions,
            cache=self._cache,
            use_cache=True,
            logits_to_keep=1,
        )
        self._cache = output.cache
        return output.logits[:, -1].float()
