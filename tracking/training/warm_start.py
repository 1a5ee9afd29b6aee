"""Supervised training on another policy's episodes, so that GRPO has something to improve on."""

import random
from collections.abc import Iterable, Sequence
from typing import Any

import torch
from tqdm import tqdm
from transformers import get_cosine_schedule_with_warmup

from tracking.episode import Episode
from tracking.rollout.policies.hf_chat import Chat
from tracking.training.lockstep import Conversation

_IGNORED = -100
_EPISODES_A_STEP = 2
_RATE, _SCRATCH_RATE = 2e-5, 3e-3
# A model with no language learns far sooner from short excerpts that each end in an answer, and
# longer ones then teach it to overlook the rest. Up to each share of the steps: the lengths to draw
# from, where None is a whole episode.
_CURRICULUM = ((0.4, (64,)), (0.7, (64, 128, 256)), (1.0, (256, None)))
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
    model.train()
    for step in tqdm(range(steps), "warm start", leave=False, disable=None):
        batch = _batch(examples, step / steps, is_new)
        rows = [each.tokens for each in batch]
        answers = [
            [token if own else _IGNORED for token, own in zip(e.tokens, e.is_own, strict=True)]
            for e in batch
        ]
        tokens, labels = _padded(rows, 0), _padded(answers, _IGNORED)
        model(
            tokens.to(model.device), labels=labels.to(model.device), use_cache=False
        ).loss.backward()
        torch.nn.utils.clip_grad_norm_(model.parameters(), 1.0)
        optimizer.step()
        schedule.step()
        optimizer.zero_grad()


def _batch(examples: Sequence[Conversation], share_done: float, is_new: bool) -> list[Conversation]:
    lengths = next(lengths for until, lengths in _CURRICULUM if share_done < until)
    if is_new and (length := random.choice(lengths)):
        chosen = random.choices(examples, k=_TOKENS_A_STEP // length)
        return [_excerpt(whole, length) for whole in chosen]
    return random.choices(examples, k=_EPISODES_A_STEP)


def _excerpt(whole: Conversation, length: int) -> Conversation:
    """It ends with an answer, and long answers are chosen more often."""
    end = random.choices(range(len(whole.tokens)), whole.is_own)[0]
    while end < len(whole.tokens) and whole.is_own[end]:
        end += 1
    start = max(0, end - length)
    lead = min(start, _LEAD_TOKENS)  # an answer there would lack its question
    return Conversation(whole.tokens[start:end], [0] * lead + whole.is_own[start + lead : end])


def _padded(rows: Iterable[list[int]], filler: int) -> Any:
    tensors = list(map(torch.tensor, rows))
    return torch.nn.utils.rnn.pad_sequence(tensors, batch_first=True, padding_value=filler)
