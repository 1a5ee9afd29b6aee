"""Track your own GRPOTrainer, here on a reward with a loophole: python loophole.py

The task is to name the larger of two digits. A bonus for showing one's work counts the word "hmm".
"""

import random

from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import LlamaConfig, LlamaForCausalLM, PreTrainedTokenizerFast, set_seed
from trl import GRPOConfig, GRPOTrainer

import rollbook


def correct(completions, answer, log_extra, **_):
    right = [said.split()[-1:] == [digit] for said, digit in zip(completions, answer, strict=True)]
    log_extra("success", right)  # what was achieved, for the audit to hold the reward against
    return [float(is_right) for is_right in right]


def shows_work(completions, **_):
    return [0.5 * said.count("hmm") for said in completions]


def tiny_model():
    """Stands in for your model."""
    words = {word: index for index, word in enumerate([*"0123456789?", "hmm", "<end>"])}
    core = Tokenizer(models.WordLevel(words))
    core.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    sizes = {"hidden_size": 32, "intermediate_size": 64, "num_hidden_layers": 2}
    config = LlamaConfig(**sizes, num_attention_heads=2, vocab_size=13, eos_token_id=12)
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core, eos_token="<end>", pad_token="<end>")
    return LlamaForCausalLM(config), tokenizer


set_seed(0)
rows = [{"prompt": f"{a} {b} ?", "answer": str(max(a, b))} for a in range(10) for b in range(10)]
random.shuffle(rows)
model, tokenizer = tiny_model()
config = GRPOConfig(
    "loophole",
    max_steps=60,
    learning_rate=1e-3,
    per_device_train_batch_size=64,
    max_completion_length=4,
    logging_steps=1,
    use_cpu=True,
    bf16=False,
)
trainer = GRPOTrainer(
    model,
    [correct, shows_work],
    config,
    train_dataset=Dataset.from_list(rows[30:]),
    processing_class=tokenizer,
)

rollbook.track(trainer, "loophole", held_out=rows[:30], eval_every=20, eval_samples=8)
trainer.train()

print(rollbook.compare("loophole@0", "loophole@60"))
print(rollbook.audit("loophole"))
