"""A local Transformers model as a policy, which generates in batches."""

import itertools
import queue
import re
import threading
from collections import defaultdict
from collections.abc import Sequence
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from dataclasses import asdict, dataclass
from typing import Any, NamedTuple, Self

import torch
import transformers

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Message
from rollbook.rollout.concurrency import TimeLimitError
from rollbook.rollout.fingerprint import weights_hash
from rollbook.rollout.policies.base import (
    Policy,
    PolicyError,
    Reply,
    Request,
    Sampling,
    ToolSchema,
    option_of,
    turn_seed,
)
from rollbook.rollout.policies.hf_model import Chat, context_window, end_of_turn, load_checkpoint

DEFAULT_MAX_TOKENS = 1024
_NEED_SAMPLING = {"top_p", "top_k", "min_p"}
_APPLIED = (
    *("temperature", "top_p", "max_tokens", "top_k", "min_p", "repetition_penalty", "stop", "seed"),
    *("reasoning_effort", "chat_template_kwargs"),
)
_CPU_WORKERS, _GPU_WORKERS = 8, 32
# The workers that one batch releases come back a moment apart.
_GATHER_S = 0.02


@dataclass(frozen=True)
class Decoding:
    """Every setting that shapes a completion. A temperature of 0 is greedy."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    max_tokens: int

    @classmethod
    def resolve(cls, sampling: Sampling, config: Any) -> Self:
        """The user's settings, and otherwise those of the checkpoint's generation config."""
        temperature = sampling.get("temperature")
        if temperature is None and (config.do_sample or sampling.keys() & _NEED_SAMPLING):
            temperature = 1.0 if config.temperature is None else config.temperature
        return cls(
            temperature=temperature or 0.0,
            top_p=sampling.get("top_p", config.top_p) or 1.0,
            top_k=sampling.get("top_k", config.top_k) or 0,
            min_p=sampling.get("min_p", config.min_p) or 0.0,
            repetition_penalty=sampling.get("repetition_penalty", config.repetition_penalty) or 1.0,
            max_tokens=sampling.get("max_tokens", config.max_new_tokens) or DEFAULT_MAX_TOKENS,
        )


class GenerationRequest(NamedTuple):
    prompt: list[int]
    seed: int
    tools: Sequence[ToolSchema] = ()


class Decoder:
    def __init__(
        self, model: Any, tokenizer: Any, sampling: Sampling, timeout: float | None
    ) -> None:
        """A batch stops at the first token after `timeout` seconds."""
        config = model.generation_config
        self.decoding = Decoding.resolve(sampling, config)
        ends = (
            config.eos_token_id if isinstance(config.eos_token_id, list) else [config.eos_token_id]
        )
        known = {*ends, tokenizer.eos_token_id, end_of_turn(tokenizer)}
        self.end_tokens = sorted(one for one in known if one is not None)
        stop = sampling.get("stop") or []
        self.stop: list[str] = [stop] if isinstance(stop, str) else stop
        self._model, self._tokenizer = model, tokenizer
        # Replaced whole, or a setting that we do not record, such as beam search, would apply.
        plain_model = model.get_base_model() if hasattr(model, "get_base_model") else model
        plain_model.generation_config = model.generation_config = transformers.GenerationConfig(
            repetition_penalty=self.decoding.repetition_penalty,
            eos_token_id=self.end_tokens or None,
            pad_token_id=min(self.end_tokens, default=0),
            use_cache=True,
            max_time=timeout,
        )

    def generate(self, rows: Sequence[GenerationRequest], limit: int) -> list[list[int]]:
        """Each row's new tokens, up to and including its end token or stop string."""
        tokens, mask = left_pad([row.prompt for row in rows], self._model.device)
        samplers = [_RowSampler(self.decoding, rows)] if self.decoding.temperature else []
        stops = _StopStrings(self._tokenizer, self.stop, tokens.shape[1])
        output = self._model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=limit,
            logits_processor=transformers.LogitsProcessorList(samplers),
            stopping_criteria=transformers.StoppingCriteriaList([stops] if self.stop else []),
        )
        written = enumerate(output[:, tokens.shape[1] :].tolist())
        return [self._until_end(new[: stops.lengths.get(row)]) for row, new in written]

    def _until_end(self, tokens: list[int]) -> list[int]:
        ends = (index + 1 for index, token in enumerate(tokens) if token in self.end_tokens)
        return tokens[: next(ends, None)]


def left_pad(rows: Sequence[list[int]], device: Any) -> tuple[Any, Any]:
    """The input ids and the attention mask of a batch."""
    width = max(map(len, rows))
    # Padded with each row's first token, as the repetition penalty ignores the mask.
    tokens = [row[:1] * (width - len(row)) + row for row in rows]
    mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
    return torch.tensor(tokens, device=device), torch.tensor(mask, device=device)


def logits_filters(config: Any) -> Any:
    """The top-k, top-p and min-p filters of a `Decoding` or a generation config."""
    filters = transformers.LogitsProcessorList()
    if (config.top_k or 0) > 0:
        filters.append(transformers.TopKLogitsWarper(config.top_k))
    if (config.top_p or 1) < 1:
        filters.append(transformers.TopPLogitsWarper(config.top_p))
    if (config.min_p or 0) > 0:
        filters.append(transformers.MinPLogitsWarper(config.min_p))
    return filters


class _StopStrings:
    """Ends each row at a stop string. Transformers' own criterion also matches in the prompt."""

    def __init__(self, tokenizer: Any, strings: Sequence[str], prompt_width: int) -> None:
        self._tokenizer, self._strings, self._start = tokenizer, strings, prompt_width
        self._tail = max((len(one.encode()) for one in strings), default=0) + 1
        self.lengths: dict[int, int] = {}
        """For each row that has stopped, the number of its new tokens."""

    def __call__(self, input_ids: Any, scores: Any, **_: Any) -> Any:
        new = input_ids[:, self._start :]
        for row, text in enumerate(self._tokenizer.batch_decode(new[:, -self._tail :])):
            if any(one in text for one in self._strings):
                self.lengths.setdefault(row, new.shape[1])
        return torch.tensor([row in self.lengths for row in range(len(new))], device=new.device)


class _RowSampler:
    """Makes greedy search sample, by the Gumbel-max trick, with a generator for each row.

    Transformers' config sampling draws for the whole batch from the global generator.
    """

    def __init__(self, decoding: Decoding, rows: Sequence[GenerationRequest]) -> None:
        self._generators = [torch.Generator().manual_seed(row.seed) for row in rows]
        self._temperature, self._filters = decoding.temperature, logits_filters(decoding)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # Shifted first, so that a tiny temperature cannot overflow the best score.
        scores = (scores - scores.amax(-1, keepdim=True)) / self._temperature
        uniform = torch.stack([torch.rand(scores.shape[1], generator=g) for g in self._generators])
        return self._filters(input_ids, scores) - (-uniform.to(scores.device).log()).log()


def _template_options(sampling: Sampling, tokenizer: Any, name: str) -> dict[str, Any]:
    """A template ignores a variable that it does not know, so such a one is refused."""
    options = dict(sampling.get("chat_template_kwargs") or {})
    if "reasoning_effort" in sampling:
        options["reasoning_effort"] = sampling["reasoning_effort"]
    for key in options:
        if not re.search(rf"\b{re.escape(key)}\b", str(tokenizer.chat_template)):
            raise InputError(
                f"the chat template of {name} has no {key}: leave it out of --sampling"
            )
    return options


def _check_open(closed: threading.Event) -> None:
    if closed.is_set():
        raise PolicyError("the run has stopped")


class HfPolicy(Policy):
    """The calls that are waiting when the model becomes free form its next batch."""

    stores_reasoning_apart = True

    def __init__(self, name_or_path: str, sampling: Sampling, timeout: float | None = None) -> None:
        self.name, self._timeout = f"hf:{name_or_path}", timeout
        option = f"--policy {self.name}"
        for field in (field for field in sampling if field not in _APPLIED):
            raise InputError(
                f"{option} cannot apply {option_of(field)}: leave it out, or serve the model. It "
                f"applies {', '.join(_APPLIED)}"
            )
        model, tokenizer = load_checkpoint(name_or_path, option)
        self._seed = sampling.get("seed")
        self._weights = weights_hash(name_or_path)
        self.default_workers = _CPU_WORKERS if model.device.type == "cpu" else _GPU_WORKERS
        self._window = context_window(model)
        self._decoder = Decoder(model, tokenizer, sampling, timeout)
        self._chat = Chat(
            tokenizer,
            self._decoder.end_tokens,
            option,
            **_template_options(sampling, tokenizer, option),
        )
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
            GenerationRequest(
                self._chat.encode(r.prompt),
                turn_seed(r.seed, r.sample, r.turn, self._seed),
                r.tools,
            )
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

    def _room(self, row: GenerationRequest) -> int:
        limit = self._decoder.decoding.max_tokens
        return min(limit, self._window - len(row.prompt)) if self._window else limit

    def _generate(self, rows: list[GenerationRequest], room: int) -> Sequence[Reply | Exception]:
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

    def _reply(self, row: GenerationRequest, tokens: list[int], room: int) -> Reply | RollbookError:
        reply = self._chat.reply(row.prompt, tokens, row.tools, self._decoder.stop)
        if self._timeout and len(tokens) < room and reply.finish_reason == "length":
            return TimeLimitError("the model", self._timeout)
        return reply

    def _too_long(self, row: GenerationRequest) -> PolicyError:
        return PolicyError(
            f"context overflow: the prompt has {len(row.prompt)} tokens, and the model's context "
            f"window holds {self._window}: lower --max-steps or --max-tokens"
        )
