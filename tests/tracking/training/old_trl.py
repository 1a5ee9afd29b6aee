"""A short tracked training with nothing that only a new TRL has. Run by each version's Python."""

import json
from pathlib import Path

import torch
import transformers as hf
import trl
from datasets import Dataset
from tokenizers import Tokenizer, models, pre_tokenizers

import rollbook

WORDS = ["<pad>", "</s>", "say", "user", *"0123456789"]


def ones(completions, **_):
    return [text.count("1") / 4 for text in completions]


def even_only(completions, number, **_):
    return [None if n % 2 else len(text) / 10 for text, n in zip(completions, number, strict=True)]


def rows(numbers):
    return Dataset.from_list([{"prompt": f"say {' '.join(str(n))}", "number": n} for n in numbers])


def make_trainer(kind, rewards):
    torch.manual_seed(0)
    words = Tokenizer(models.WordLevel({word: n for n, word in enumerate(WORDS)}, "<pad>"))
    words.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "eos_token": "</s>", "padding_side": "left"}
    inputs = ["input_ids", "attention_mask"]
    tokenizer = hf.PreTrainedTokenizerFast(
        tokenizer_object=words, model_input_names=inputs, **special
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = hf.LlamaConfig(vocab_size=len(WORDS), num_attention_heads=2, eos_token_id=1, **sizes)
    hf.LlamaForCausalLM(config).save_pretrained("tiny")
    settings = getattr(trl, f"{kind}Config")(
        "out",
        max_steps=3,
        beta=0,
        num_generations=4,
        per_device_train_batch_size=8,
        max_completion_length=4,
        learning_rate=0.01,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
    )
    return getattr(trl, f"{kind}Trainer")(
        "tiny", rewards, settings, rows(range(20)), processing_class=tokenizer
    )


def train(trainer):
    trainer.train()
    return [entry["reward"] for entry in trainer.state.log_history if "reward" in entry]


if __name__ == "__main__":
    result = {"version": trl.__version__}
    trainer = make_trainer("GRPO", [ones, even_only])
    rollbook.track(trainer, held_out=rows(range(100, 105)), eval_every=2, mlflow=False)
    result["tracked"] = train(trainer)
    result["untracked"] = train(make_trainer("GRPO", [ones, even_only]))
    trainer = make_trainer("RLOO", [even_only])
    rollbook.track(trainer, home="rloo-home", mlflow=False)
    result["rloo"] = {"rewards": train(trainer), "advantages": list(trainer._logs["advantages"])}
    Path("result.json").write_text(json.dumps(result))
