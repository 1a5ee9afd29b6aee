"""A model small enough to train on a laptop, made for one environment's text."""

from collections.abc import Iterable
from typing import Any

from tokenizers import Regex, Tokenizer, decoders, models, pre_tokenizers, trainers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast

from rollbook.records.episode import Episode

_END = "<end>"
_ROLES = ("<system>", "<user>", "<assistant>")
_TEMPLATE = (
    "{% for message in messages %}<{{ message.role }}>{{ message.content }}<end>{% endfor %}"
    "{% if add_generation_prompt %}<assistant>{% endif %}"
)
_VOCABULARY_SIZE = 1024
_SIZES = {
    "hidden_size": 96,
    "intermediate_size": 192,
    "num_hidden_layers": 3,
    "num_attention_heads": 4,
}


def new_model(episodes: Iterable[Episode]) -> tuple[Any, Any]:
    """A Llama with random weights, and a tokenizer learnt from these episodes."""
    tokenizer = _learn_tokenizer(
        text
        for last in (episode.turns[-1] for episode in episodes)
        for text in (*(message["content"] for message in last.messages), last.completion or "")
    )
    config = LlamaConfig(
        **_SIZES,
        vocab_size=len(tokenizer),
        max_position_embeddings=8192,
        tie_word_embeddings=True,
        bos_token_id=None,
        eos_token_id=tokenizer.eos_token_id,
        pad_token_id=None,
    )
    return LlamaForCausalLM(config), tokenizer


def _learn_tokenizer(texts: Iterable[str]) -> Any:
    """Stock phrases become one token each, which keeps episodes short. Digits stay apart, so that
    a number can be copied."""
    core = Tokenizer(models.BPE())
    core.pre_tokenizer = pre_tokenizers.Sequence(
        [
            pre_tokenizers.Split(Regex(r"\d"), "isolated"),
            pre_tokenizers.ByteLevel(add_prefix_space=False, use_regex=False),
        ]
    )
    core.decoder = decoders.ByteLevel()
    trainer = trainers.BpeTrainer(
        vocab_size=_VOCABULARY_SIZE,
        special_tokens=[_END, *_ROLES],
        initial_alphabet=pre_tokenizers.ByteLevel.alphabet(),
        show_progress=False,
    )
    core.train_from_iterator(texts, trainer)
    return PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token=_END, pad_token=_END, chat_template=_TEMPLATE
    )
