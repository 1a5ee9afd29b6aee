"""Sampling the turns of many conversations from the model in training."""

from collections.abc import Collection, Mapping
from typing import Any

import torch
import transformers


class Speaker:
    """Answers a batch of conversations turn after turn, and reads each token only once.

    Rows are padded within each turn, so the attention mask has holes. A model whose layers have a
    window or a state would count those as text, and reads its whole history again instead.
    """

    def __init__(self, model: Any, sampling: Any, ends: Collection[int]) -> None:
        """`sampling` is a generation config."""
        self._model, self._limit = model, sampling.max_new_tokens
        self._ends = torch.tensor(list(ends), device=model.device)
        self._filters = _filters(sampling)
        self._skips_holes = _has_only_full_attention(model.config.get_text_config())
        self._rows: list[int] = []
        self._read: dict[int, int] = {}
        self._cache: Any = None
        self._mask: Any = None

    def speak(self, contexts: Mapping[int, list[int]]) -> dict[int, list[int]]:
        """Each row's next turn. A context must go on from the row's last, and what it said."""
        self._keep(list(contexts))
        tokens, mask = self._padded([contexts[row][self._read[row] :] for row in self._rows])
        speaking = torch.ones(len(contexts), dtype=torch.bool, device=tokens.device)
        chosen: list[Any] = []
        counts = torch.zeros_like(speaking, dtype=torch.long)
        while speaking.any() and len(chosen) < self._limit:
            scores = self._filters(tokens, self._next_scores(tokens, mask))
            tokens = torch.multinomial(scores.softmax(-1), 1)
            chosen.append(tokens)
            counts += speaking
            speaking &= ~torch.isin(tokens[:, 0], self._ends)
            mask = speaking[:, None].long()
        self._read = dict(zip(self._rows, self._mask.sum(1).tolist(), strict=True))
        said = zip(self._rows, torch.cat(chosen, 1).tolist(), counts.tolist(), strict=True)
        return {row: turn[:count] for row, turn, count in said}

    def _keep(self, rows: list[int]) -> None:
        if self._cache is None or not self._skips_holes:
            self._cache, self._read = None, dict.fromkeys(rows, 0)
            self._mask = torch.zeros(len(rows), 0, dtype=torch.long, device=self._model.device)
        elif rows != self._rows:
            kept = torch.tensor([self._rows.index(row) for row in rows], device=self._mask.device)
            self._cache.batch_select_indices(kept)
            self._mask = self._mask[kept]
        self._rows = rows

    def _padded(self, rows: list[list[int]]) -> tuple[Any, Any]:
        width = max(map(len, rows))
        tokens = [row[:1] * (width - len(row)) + row for row in rows]
        mask = [[0] * (width - len(row)) + [1] * len(row) for row in rows]
        device = self._model.device
        return torch.tensor(tokens, device=device), torch.tensor(mask, device=device)

    def _next_scores(self, tokens: Any, mask: Any) -> Any:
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


def _filters(sampling: Any) -> Any:
    filters = [transformers.TemperatureLogitsWarper(float(sampling.temperature))]
    if sampling.top_k:
        filters.append(transformers.TopKLogitsWarper(sampling.top_k))
    if (sampling.top_p or 1) < 1:
        filters.append(transformers.TopPLogitsWarper(sampling.top_p))
    if sampling.min_p:
        filters.append(transformers.MinPLogitsWarper(sampling.min_p))
    return transformers.LogitsProcessorList(filters)


def _has_only_full_attention(config: Any) -> bool:
    layers = transformers.DynamicCache(config=config).layers
    return all(type(layer) is transformers.DynamicLayer for layer in layers)
