"""Generating a batch in which no row's tokens depend on the other rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, Self

import torch
import transformers

from rollbook.rollout.policies.base import Sampling

DEFAULT_MAX_TOKENS = 1024


@dataclass(frozen=True)
class Decoding:
    """Every setting that shapes a completion. A temperature of 0 takes the likeliest token."""

    temperature: float
    top_p: float
    top_k: int
    min_p: float
    repetition_penalty: float
    max_tokens: int

    @classmethod
    def resolve(cls, asked: Sampling, own: Any) -> Self:
        """What the user asked for, and otherwise what the checkpoint's generation config says."""
        temperature = asked.temperature
        if temperature is None and (own.do_sample or asked.top_p):
            temperature = 1.0 if own.temperature is None else own.temperature
        return cls(
            temperature=temperature or 0.0,
            top_p=asked.top_p or own.top_p or 1.0,
            top_k=own.top_k or 0,
            min_p=own.min_p or 0.0,
            repetition_penalty=own.repetition_penalty or 1.0,
            max_tokens=asked.max_tokens or own.max_new_tokens or DEFAULT_MAX_TOKENS,
        )


@dataclass(frozen=True)
class Row:
    prompt: list[int]
    seed: int


class Decoder:
    def __init__(
        self, model: Any, tokenizer: Any, sampling: Sampling, timeout: float | None
    ) -> None:
        """A batch stops at the first token after `timeout` seconds."""
        own = model.generation_config
        self.decoding = Decoding.resolve(sampling, own)
        ends = own.eos_token_id if isinstance(own.eos_token_id, list) else [own.eos_token_id]
        self.end_tokens = sorted({*ends, tokenizer.eos_token_id} - {None})
        self._model = model
        # Replaced whole, or a setting that we do not record, such as beam search, would apply.
        plain_model = model.get_base_model() if hasattr(model, "get_base_model") else model
        plain_model.generation_config = model.generation_config = transformers.GenerationConfig(
            repetition_penalty=self.decoding.repetition_penalty,
            eos_token_id=self.end_tokens or None,
            pad_token_id=min(self.end_tokens, default=0),
            use_cache=True,
            max_time=timeout,
        )

    def generate(self, rows: Sequence[Row], limit: int) -> list[list[int]]:
        """Each row's new tokens, up to and including its end token."""
        width = max(len(row.prompt) for row in rows)
        gaps = [width - len(row.prompt) for row in rows]
        # Padded with its own first token, as the repetition penalty does not heed the mask.
        tokens = [row.prompt[:1] * gap + row.prompt for row, gap in zip(rows, gaps, strict=True)]
        mask = [[0] * gap + [1] * (width - gap) for gap in gaps]
        samplers = [_RowSampler(self.decoding, rows)] if self.decoding.temperature else []
        output = self._model.generate(
            input_ids=torch.tensor(tokens, device=self._model.device),
            attention_mask=torch.tensor(mask, device=self._model.device),
            max_new_tokens=limit,
            logits_processor=transformers.LogitsProcessorList(samplers),
        )
        return [self._until_end(new) for new in output[:, width:].tolist()]

    def _until_end(self, tokens: list[int]) -> list[int]:
        ends = (index + 1 for index, token in enumerate(tokens) if token in self.end_tokens)
        return tokens[: next(ends, None)]


class _RowSampler:
    """Makes greedy search sample, by the Gumbel-max trick, with a generator for each row.

    Transformers' own sampling draws for the whole batch from the global generator.
    """

    def __init__(self, decoding: Decoding, rows: Sequence[Row]) -> None:
        self._generators = [torch.Generator().manual_seed(row.seed) for row in rows]
        self._temperature = decoding.temperature
        self._filters = transformers.LogitsProcessorList()
        if decoding.top_k > 0:
            self._filters.append(transformers.TopKLogitsWarper(decoding.top_k))
        if decoding.top_p < 1:
            self._filters.append(transformers.TopPLogitsWarper(decoding.top_p))
        if decoding.min_p > 0:
            self._filters.append(transformers.MinPLogitsWarper(decoding.min_p))

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # Shifted first, so that a tiny temperature cannot overflow the best score.
        scores = (scores - scores.amax(-1, keepdim=True)) / self._temperature
        uniform = torch.stack([torch.rand(scores.shape[1], generator=g) for g in self._generators])
        return self._filters(input_ids, scores) - (-uniform.to(scores.device).log()).log()
