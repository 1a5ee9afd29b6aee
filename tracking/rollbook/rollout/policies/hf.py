"""A local Transformers model as a policy."""

import itertools
import queue
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict
from typing import Any

import torch

from rollbook.records.episode import Message
from rollbook.rollout.fingerprint import weights_hash
from rollbook.rollout.policies.base import (
    Policy,
    PolicyError,
    PolicyTimeoutError,
    Reply,
    Request,
    Sampling,
    ToolSchema,
    turn_seed,
)
from rollbook.rollout.policies.hf_decoding import Decoder, Row
from rollbook.rollout.policies.hf_model import Chat, context_window, load_checkpoint

_CPU_WORKERS, _GPU_WORKERS = 8, 32
# The workers that one batch releases come back a moment apart.
_GATHER_S = 0.02


def _check_open(closed: threading.Event) -> None:
    if closed.is_set():
        raise PolicyError("the run has stopped")


class HfPolicy(Policy):
    """The calls that are waiting when the model becomes free form its next batch."""

    stores_reasoning_apart = True

    def __init__(self, name_or_path: str, sampling: Sampling, timeout: float | None = None) -> None:
        self.name, self._timeout = f"hf:{name_or_path}", timeout
        option = f"--policy {self.name}"
        model, tokenizer = load_checkpoint(name_or_path, option)
        self._weights = weights_hash(name_or_path)
        self.default_workers = _CPU_WORKERS if model.device.type == "cpu" else _GPU_WORKERS
        self._window = context_window(model)
        self._decoder = Decoder(model, tokenizer, sampling, timeout)
        self._chat = Chat(tokenizer, self._decoder.end_tokens, option)
        self._params = asdict(self._decoder.decoding) | {
            "device": model.device.type,
            "dtype": str(model.dtype).removeprefix("torch."),
        }
        self._waiting: queue.SimpleQueue[tuple[Request, Future[Reply]]] = queue.SimpleQueue()
        # Not a daemon, unlike the workers: Python aborts if it exits with one inside PyTorch.
        self._thread = ThreadPoolExecutor(1, thread_name_prefix="rollbook-batcher")
        self._closed = closed = threading.Event()
        # A check between tokens would come too late: on a CPU, the first can take minutes.
        stacks = (module for module in model.modules() if isinstance(module, torch.nn.ModuleList))
        for layer in itertools.chain.from_iterable(stacks):
            layer.register_forward_pre_hook(lambda *_: _check_open(closed))

    def params(self) -> dict[str, Any]:
        return self._params

    def fingerprint(self) -> str | None:
        return self._weights

    def format_prompt(self, messages: Sequence[Message], tools: Sequence[ToolSchema] = ()) -> str:
        return self._chat.prompt(messages, tools)

    def complete(self, request: Request) -> Reply:
        _check_open(self._closed)
        future: Future[Reply] = Future()
        self._waiting.put((request, future))
        self._thread.submit(self._answer_waiting)
        return future.result()

    def close(self) -> None:
        self._closed.set()
        self._thread.shutdown()

    def _answer_waiting(self) -> None:
        if self._waiting.empty():
            return
        batch = []
        with suppress(queue.Empty):
            while True:
                batch.append(self._waiting.get(timeout=_GATHER_S))
        try:
            answers = self._answer([request for request, _ in batch])
        except Exception as error:
            answers = [error] * len(batch)
        for (_, future), answer in zip(batch, answers, strict=True):
            if isinstance(answer, Exception):
                future.set_exception(answer)
            else:
                future.set_result(answer)

    def _answer(self, requests: list[Request]) -> list[Reply | Exception]:
        rows = [
            Row(self._chat.encode(r.prompt), turn_seed(r.seed, r.sample, r.turn), r.tools)
            for r in requests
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
            return PolicyTimeoutError("the model", self._timeout)
        return self._chat.reply(row.prompt, tokens, row.tools)

    def _too_long(self, row: Row) -> PolicyError:
        return PolicyError(
            f"context overflow: the prompt has {len(row.prompt)} tokens, and the model's context "
            f"window holds {self._window}: lower --max-steps or --max-tokens"
        )
