"""Real GRPO trainers of a tiny model, and environments for them."""

import itertools
import os
import signal
import subprocess
from pathlib import Path

import rollbook
from tests.toys import Counter


def letters(completions, log_extra, **_):
    shares = [sum(map(str.isalpha, _text(each))) / 6 for each in completions]
    log_extra("success", [share > 0.5 for share in shares])
    return shares


def even_only(completions, number, **_):
    pairs = zip(completions, number, strict=True)
    return [None if n % 2 else 0.1 * len(set(_text(each))) for each, n in pairs]


def _text(completion):
    return completion if isinstance(completion, str) else completion[-1]["content"]


def prompts(numbers):
    from datasets import Dataset

    return Dataset.from_list([{"prompt": f"Say {n}:", "number": n} for n in numbers])


def make_trainer(inputs=None, folder="out", eval_dataset=None, kind="GRPO", **settings):
    """Four rollouts a group and eight a batch, unless `settings` say otherwise."""
    import trl

    from tests.tracking.rollout.test_hf_models import save_model

    defaults = {
        "max_steps": 4,
        "num_generations": 4,
        "per_device_train_batch_size": 8,
        "max_completion_length": 6,
        "learning_rate": 0.01,
        "logging_steps": 1,
        "save_strategy": "no",
        "report_to": "none",
        "use_cpu": True,
        "bf16": False,
        "activation_checkpointing": False,
        "disable_tqdm": True,
    }
    inputs = inputs or {"train_dataset": prompts(range(20)), "reward_funcs": [letters, even_only]}
    model = "tiny" if Path("tiny").exists() else save_model("tiny", window=2048)
    config = getattr(trl, f"{kind}Config")(folder, **defaults | settings)
    return getattr(trl, f"{kind}Trainer")(model, args=config, eval_dataset=eval_dataset, **inputs)


def run_script(environment, script, folder="."):
    """Run a script of this folder in an environment that the Makefile makes. Returns its stderr."""
    from tests.conftest import ROOT

    python = ROOT / ".venv" / environment / "bin" / "python"
    assert python.exists(), f"run: make .venv/{environment}/.installed"
    variables = os.environ | {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}
    command = [python, "-P", Path(__file__).with_name(script)]
    done = subprocess.run(
        command, cwd=folder, env=variables, capture_output=True, text=True, timeout=600
    )
    assert done.returncode == 0, done.stderr[-3000:]
    return done.stderr


def logged(trainer, name="reward"):
    """What TRL itself says, by step."""
    history = trainer.state.log_history
    return {entry["step"]: entry[name] for entry in history if entry.get(name) is not None}


def by_step(value, split="train", table="episodes"):
    rows = rollbook.query(
        f"SELECT train_step, {value} AS value FROM {table} WHERE split = '{split}' GROUP BY 1"
    )
    return {row["train_step"]: row["value"] for row in rows}


class Babble(Counter):
    """A counter that any text moves, so that a model with random weights gets varied rewards."""

    max_steps = 3

    def parse(self, completion):
        return {"add": sum(map(ord, completion)) % 3}

    def parse_plan(self, completion):
        return rollbook.Plan([self.parse(letter) for letter in completion])


class ThreeTasks(Babble):
    def reset(self, seed, scenario=None, difficulty=None):
        return rollbook.Start(super().reset(seed).observation, task=f"target-{seed % 3}")


class Doomed(Babble):
    """Kills its process as the update after KILL_AFTER_STEP begins."""

    def step(self, action):
        last = "SELECT MAX(step) AS step FROM metrics WHERE name = 'loss'"
        limit = os.environ.get("KILL_AFTER_STEP")
        if limit and rollbook.query(last)[0]["step"] == int(limit):
            os.kill(os.getpid(), signal.SIGKILL)
        return super().step(action)


if __name__ == "__main__":  # one of two processes
    import json

    import torch

    rank = int(os.environ["RANK"])
    torch.distributed.init_process_group("gloo", Path("meet").resolve().as_uri(), None, 2, rank)
    seen = []

    def witness(completions, trainer_state, number, **_):
        seen.extend(each for each, n in zip(completions, number, strict=True) if n < 100)
        return [float(rank)] * len(completions)

    trainer = make_trainer(
        {"train_dataset": prompts(range(20)), "reward_funcs": [letters, witness]},
        max_steps=3,
        per_device_train_batch_size=6,  # so that one group lies across both processes
        per_device_eval_batch_size=2,
    )
    rollbook.track(trainer, "pair", held_out=prompts(range(100, 105)), mlflow=False)
    trainer.train()
    Path(f"rank-{rank}.json").write_text(json.dumps({"seen": seen, "reward": logged(trainer)}))


class Riddle:
    """For TRL's `environment_factory`: the row sets the riddle, or else each reset draws one."""

    drawn = itertools.count()

    def reset(self, seed=None, secret=None, **_):
        if seed is None and secret is None:
            return f" Riddle {next(self.drawn)}."
        return None


def one_prompt_trainer(kind, numbers):
    """A trainer whose rows differ only in the column `kind`, and a maker of more such rows."""
    from datasets import Dataset
    from PIL import Image
    from trl.chat_template_utils import qwen3_chat_template

    from tests.tracking.rollout.test_hf_models import save_model

    def rows(chosen):
        prompt = [{"role": "user", "content": "Guess."}]
        values = [Image.new("RGB", (8, 8), (n, 0, 0)) if kind == "image" else n for n in chosen]
        return Dataset.from_list([{"prompt": prompt} | ({kind: v} if kind else {}) for v in values])

    inputs = {"train_dataset": rows(numbers), "reward_funcs": [letters]}
    if kind == "image":
        _save_vision_model("tiny")
    else:
        save_model("tiny", qwen3_chat_template, window=2048)
        inputs["environment_factory"] = Riddle
    return make_trainer(inputs, max_steps=1), rows


def _save_vision_model(folder):
    import transformers as hf

    from tests.tracking.rollout.test_hf_models import make_tokenizer

    tokenizer = make_tokenizer()
    tokenizer.add_special_tokens({"additional_special_tokens": ["<image>"], "pad_token": "</s>"})
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    sizes["num_attention_heads"] = 2
    config = hf.LlavaConfig(
        vision_config=hf.CLIPVisionConfig(image_size=8, patch_size=8, **sizes),
        text_config=hf.LlamaConfig(
            vocab_size=len(tokenizer), bos_token_id=0, eos_token_id=1, **sizes
        ),
        image_token_index=len(tokenizer) - 1,
    )
    model = hf.LlavaForConditionalGeneration(config)
    model.generation_config.suppress_tokens = [config.image_token_index]
    model.save_pretrained(folder)
    hf.LlavaProcessor(
        hf.CLIPImageProcessorPil(size=8, crop_size=8),
        tokenizer,
        patch_size=8,
        vision_feature_select_strategy="default",
        num_additional_image_tokens=1,
        chat_template="{% for m in messages %}{% for p in m.content %}"
        "{{ '<image>' if p.type == 'image' else p.text }}{% endfor %}{% endfor %}",
    ).save_pretrained(folder)
