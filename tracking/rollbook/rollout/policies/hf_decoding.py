"""Generating a batch in which no row's tokens depend on the other rows."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Any, NamedTuple, Self

import torch
import transformers

from rollbook.rollout.policies.base import Sampling, ToolSchema

DEFAULT_MAX_TOKENS = 1024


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
        temperature = sampling.temperature
        if temperature is None and (config.do_sample or sampling.top_p):
            temperature = 1.0 if config.temperature is None else config.temperature
        return cls(
            temperature=temperature or 0.0,
            top_p=sampling.top_p or config.top_p or 1.0,
            top_k=config.top_k or 0,
            min_p=config.min_p or 0.0,
            repetition_penalty=config.repetition_penalty or 1.0,
            max_tokens=sampling.max_tokens or config.max_new_tokens or DEFAULT_MAX_TOKENS,
        )


class Row(NamedTuple):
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
        tokens, mask = left_pad([row.prompt for row in rows], self._model.device)
        samplers = [_RowSampler(self.decoding, rows)] if self.decoding.temperature else []
        output = self._model.generate(
            input_ids=tokens,
            attention_mask=mask,
            max_new_tokens=limit,
            logits_processor=transformers.LogitsProcessorList(samplers),
        )
        return [self._until_end(new) for new in output[:, tokens.shape[1] :].tolist()]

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


class _RowSampler:
    """Makes greedy search sample, by the Gumbel-max trick, with a generator for each row.

    Transformers' config sampling draws for the whole batch from the global generator.
    """

    def __init__(self, decoding: Decoding, rows: Sequence[Row]) -> None:
        self._generators = [torch.Generator().manual_seed(row.seed) for row in rows]
        self._temperature, self._filters = decoding.temperature, logits_filters(decoding)

    def __call__(self, input_ids: Any, scores: Any) -> Any:
        # Shifted first, so that a tiny temperature cannot overflow the best score.
        scores = (scores - scores.amax(-1, keepdim=True)) / self._temperature
        uniform = torch.stack([torch.rand(scores.shape[1], generator=g) for g in self._generators])
        return self._filters(input_ids, scores) - (-uniform.to(scores.device).log()).log()
