"""The supervised warm start of `rollbook train`, and the tiny model of `--model scratch`."""

import random
from collections import Counter
from collections.abc import Callable, Iterator, Sequence
from itertools import accumulate
from typing import Any

from datasets import Dataset
from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast
from trl import SFTConfig, SFTTrainer
from trl.trainer.sft_trainer import DataCollatorForLanguageModeling

from rollbook.records.episode import Episode
from rollbook.rollout.policies.hf_model import Chat
from rollbook.training.adapter import generated_spans
from rollbook.training.trl.generation import TokenSequence

_IGNORED = -100
_RATE, _SCRATCH_RATE = 2e-5, 3e-3
_EPISODES_PER_STEP = 2
# An untrained model learns much faster from short excerpts that end in an answer. Longer ones then
# teach it to ignore irrelevant context. Each pair is a fraction of the training, and the excerpt
# lengths that are used up to that point. None stands for a whole episode.
_CURRICULUM = ((0.4, (64,)), (0.7, (64, 128, 256)), (0.9, (256, None)), (1.0, (None,)))
_TOKENS_PER_STEP = 1024
_MIN_CONTEXT_TOKENS = 24
_END = "<end>"
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)


def sft_trainer(
    model: Any, chat: Chat, episodes: Sequence[Episode], is_new: bool, **config: Any
) -> Any:
    """A trainer that teaches the model these episodes' completions. `config` is for `SFTConfig`."""
    examples = [_tokenize(episode, chat) for episode in episodes]
    draw_excerpts, pad = _excerpt_sampler(examples), DataCollatorForLanguageModeling(0)
    args = SFTConfig(
        learning_rate=_SCRATCH_RATE if is_new else _RATE,
        lr_scheduler_type="cosine",
        warmup_steps=config["max_steps"] // 30,
        adam_beta2=0.98,
        save_strategy="no",
        report_to="none",
        bf16=False,
        activation_checkpointing=False,
        # The curriculum varies the batch size, so a row is a step and the collator draws its batch.
        per_device_train_batch_size=1,
        train_sampling_strategy="sequential",
        remove_unused_columns=False,
        dataset_kwargs={"skip_prepare_dataset": True},
        **config,
    )

    def draw_batch(rows: list[dict[str, int]]) -> Any:
        progress = rows[0]["step"] / args.max_steps
        lengths = next(lengths for until, lengths in _CURRICULUM if progress < until)
        length = random.choice(lengths) if is_new else None
        batch = draw_excerpts(length) if length else random.choices(examples, k=_EPISODES_PER_STEP)
        return pad([{"input_ids": each.tokens, "labels": _labels(each)} for each in batch])

    steps = Dataset.from_dict({"step": range(args.max_steps)})
    return SFTTrainer(model, args, draw_batch, steps, processing_class=chat.tokenizer)


def _tokenize(episode: Episode, chat: Chat) -> TokenSequence:
    conversation = TokenSequence()
    for turn in episode.turns:
        context = conversation.context(chat, turn.messages)
        conversation.add_turn(context, chat.encode_answer(turn.completion or ""))
    return conversation


def _labels(example: TokenSequence) -> list[int]:
    pairs = zip(example.tokens, example.mask, strict=True)
    return [token if is_trained else _IGNORED for token, is_trained in pairs]


def _excerpt_sampler(examples: Sequence[TokenSequence]) -> Callable[[int], list[TokenSequence]]:
    """A function that draws a batch of excerpts. It favours rare answers, which are harder."""
    answers = [(whole, span) for whole in examples for span in generated_spans(whole.mask)]
    texts = [tuple(whole.tokens[span]) for whole, span in answers]
    counts = Counter(texts)
    weights = list(accumulate(counts[text] ** -0.5 for text in texts))

    def draw(length: int) -> list[TokenSequence]:
        batch = []
        for whole, span in random.choices(
            answers, cum_weights=weights, k=_TOKENS_PER_STEP // length
        ):
            start = max(0, min(span.stop - length, span.start - _MIN_CONTEXT_TOKENS))
            lead = min(start, _MIN_CONTEXT_TOKENS)  # an answer there would lack its question
            mask = [0] * lead + whole.mask[start + lead : span.stop]
            batch.append(TokenSequence(whole.tokens[start : span.stop], mask))
        return batch

    return draw


def new_model(episodes: Sequence[Episode]) -> tuple[Any, Any]:
    """A Llama small enough for a laptop, with a tokenizer trained on these episodes."""
    tokenizer = _train_tokenizer(
        text
        for last in (episode.turns[-1] for episode in episodes)
        for text in (*(message["content"] for message in last.messages), last.completion or "")
    )
    config = LlamaConfig(
        hidden_size=96,
        intermediate_size=192,
        num_hidden_layers=3,
        num_attention_heads=4,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
    )
    return LlamaForCausalLM(config), tokenizer


def _train_tokenizer(texts: Iterator[str]) -> Any:
    """Common phrases become one token each, which keeps episodes short. Digits stay separate, so
    that a number can be copied."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=1024,
        special_tokens=[_END, "<system>", "<user>", "<assistant>"],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE
    )
