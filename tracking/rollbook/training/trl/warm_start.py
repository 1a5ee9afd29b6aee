"""Supervised training on another policy's episodes, so that GRPO has something to improve on."""

import random
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import accumulate, pairwise
from typing import Any

import torch
from tqdm import tqdm
from transformers import get_cosine_schedule_with_warmup

from rollbook.records.episode import Episode
from rollbook.rollout.policies.hf_chat import Chat
from rollbook.training.trl.lockstep import Conversation

_IGNORED = -100
_EPISODES_A_STEP = 2
_RATE, _SCRATCH_RATE = 2e-5, 3e-3
# A model with no language learns far sooner from short excerpts that each end in an answer, and
# longer ones then teach it to overlook the rest. Up to each share of the steps: the lengths to draw
# from, where None is a whole episode.
_CURRICULUM = ((0.4, (64,)), (0.7, (64, 128, 256)), (0.9, (256, None)), (1.0, (None,)))
_TOKENS_A_STEP = 1024
_LEAD_TOKENS = 24


def as_conversation(episode: Episode, chat: Chat) -> Conversation:
    conversation = Conversation()
    for turn in episode.turns:
        context = conversation.context(chat, turn.messages)
        conversation.add_turn(context, chat.encode_answer(turn.completion or ""))
    return conversation


def imitate(model: Any, examples: Sequence[Conversation], steps: int, is_new: bool) -> None:
    """Train the model, in place, to give these conversations' answers."""
    rate = _SCRATCH_RATE if is_new else _RATE
    optimizer = torch.optim.AdamW(model.parameters(), rate, (0.9, 0.98), weight_decay=0, fused=True)
    schedule = get_cosine_schedule_with_warmup(optimizer, steps // 30, steps)
    excerpts = _Excerpts(examples)
    model.train()
    for step in tqdm(range(steps), "warm start", leave=False, disable=None):
        lengths = next(lengths for until, lengths in _CURRICULUM if step / steps < until)
        length = random.choice(lengths) if is_new else None
        batch = excerpts.draw(length) if length else random.choices(examples, k=_EPISODES_A_STEP)
        tokens = _padded((each.tokens for each in batch), 0).to(model.device)
        is_own = _padded((each.is_own for each in batch), 0).to(model.device)
        labels = tokens.masked_fill(is_own == 0, _IGNORED)
        model(tokens, labels=labels, use_cache=False).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


class _Excerpts:
    """Rare answers, such as those that copy a number, are the hard ones, and are drawn more."""

    def __init__(self, examples: Sequence[Conversation]) -> None:
        self._answers = [(whole, span) for whole in examples for span in _answer_spans(whole)]
        texts = [tuple(whole.tokens[span]) for whole, span in self._answers]
        counts = Counter(texts)
        self._weights = list(accumulate(counts[text] ** -0.5 for text in texts))

    def draw(self, length: int) -> list[Conversation]:
        count, batch = _TOKENS_A_STEP // length, []
        for whole, answer in random.choices(self._answers, cum_weights=self._weights, k=count):
            start, end = max(0, min(answer.stop - length, answer.start - _LEAD_TOKENS)), answer.stop
            lead = min(start, _LEAD_TOKENS)  # an answer there would lack its question
            is_own = [0] * lead + whole.is_own[start + lead : end]
            batch.append(Conversation(whole.tokens[start:end], is_own))
        return batch


def _answer_spans(whole: Conversation) -> Iterator[slice]:
    changes = enumerate(pairwise([0, *whole.is_own, 0]))
    edges = [index for index, (before, after) in changes if before != after]
    return map(slice, edges[::2], edges[1::2])


def _padded(rows: Iterable[list[int]], filler: int) -> Any:
    tensors = list(map(torch.tensor, rows))
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)
