"""A local Transformers model as a policy."""

import itertools
import threading
from collections import defaultdict
from collections.abc import Sequence
from dataclasses import asdict
from typing import Any

import torch

from rollbook.records.episode import Message
from rollbook.rollout.policies.base import Policy, PolicyError, Reply, Request, Sampling, timed_out
from rollbook.rollout.policies.batcher import Batcher
from rollbook.rollout.policies.hf_chat import Chat
from rollbook.rollout.policies.hf_checkpoint import load_checkpoint
from rollbook.rollout.policies.hf_decoding import Decoder, Row
from rollbook.rollout.policies.turn_seed import turn_seed

_CPU_WORKERS, _GPU_WORKERS = 8, 32


class HfPolicy(Policy):
    """The calls that are waiting when the model falls free make its next batch."""

    stores_reasoning_apart = True

    def __init__(self, name_or_path: str, sampling: Sampling, timeout: float | None = None) -> None:
        self._timeout = timeout
        self.name = f"hf:{name_or_path}"
        option = f"--policy {self.name}"
        model, tokenizer = load_checkpoint(name_or_path, option)
        self.usual_workers = _CPU_WORKERS if model.device.type == "cpu" else _GPU_WORKERS
        self._window = getattr(model.config.get_text_config(), "max_position_embeddings", None)
        self._decoder = Decoder(model, tokenizer, sampling, timeout)
        self._chat = Chat(tokenizer, self._decoder.end_tokens, option)
        self._params = asdict(self._decoder.decoding) | {
            "device": model.device.type,
            "dtype": str(model.dtype).removeprefix("torch."),
        }
        self._batcher = Batcher(self._answer)
        self._closed = threading.Event()
        _stop_between_layers(model, self._closed)

    def params(self) -> dict[str, Any]:
        return self._params

    def format_prompt(self, messages: Sequence[Message]) -> str:
        return self._chat.prompt(messages)

    def complete(self, request: Request) -> Reply:
        _check_open(self._closed)
        return self._batcher.ask(request)

    def close(self) -> None:
        self._closed.set()
        self._batcher.close()

    def _answer(self, requests: list[Request]) -> list[Reply | Exception]:
        rows = [
            Row(self._chat.encode(ask.prompt), turn_seed(ask.seed, ask.sample, ask.turn))
            for ask in requests
        ]
        # A batch runs until its last row ends, which would take a row with less room past the
        # end of the context window.
        by_room: defaultdict[int, list[int]] = defaultdict(list)
        for index, row in enumerate(rows):
            by_room[self._room(row)].append(index)
        answers: dict[int, Reply | Exception] = {}
        for room, indices in by_room.items():
            answers |= zip(indices, self._generate([rows[i] for i in indices], room), strict=True)
        return [answers[index] for index in range(len(rows))]

    def _room(self, row: Row) -> int:
        limit = self._decoder.decoding.max_tokens
        return min(limit, self._window - len(row.prompt)) if self._window else limit

    def _generate(self, rows: list[Row], room: int) -> Sequence[Reply | Exception]:
        if room < 1:
            return [self._too_long(row) for row in rows]
        try:
            generated = zip(rows, self._decoder.generate(rows, room), strict=True)
            return [self._reply(row, tokens, room) for row, tokens in generated]
        except torch.OutOfMemoryError:
            if len(rows) == 1:
                size = len(rows[0].prompt)
                return [PolicyError(f"the model ran out of memory on a prompt of {size} tokens")]
        # Outside the handler, whose traceback holds the memory.
        half = len(rows) // 2
        return [*self._generate(rows[:half], room), *self._generate(rows[half:], room)]

    def _reply(self, row: Row, tokens: list[int], room: int) -> Reply | PolicyError:
        if self._timeout and len(tokens) < room and tokens[-1] not in self._decoder.end_tokens:
            return timed_out("the model", self._timeout)
        return self._chat.reply(row.prompt, tokens)

    def _too_long(self, row: Row) -> PolicyError:
        return PolicyError(
            f"context overflow: the prompt has {len(row.prompt)} tokens, and the model's context "
            f"window holds {self._window}: lower --max-steps or --max-tokens"
        )


def _stop_between_layers(model: torch.nn.Module, closed: threading.Event) -> None:
    """A check between tokens would come too late: on a CPU, the first can take minutes."""
    stacks = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
    for layer in itertools.chain.from_iterable(stacks):
        layer.register_forward_pre_hook(lambda *_: _check_open(closed))


def _check_open(closed: threading.Event) -> None:
    if closed.is_set():
        raise PolicyError("the run has stopped")
