"""Write trl/ with the real trainer: `python -m tests.data.tools.make_trl`, from the root."""

import shutil
import tempfile
from pathlib import Path

from datasets import Dataset
from trl import GRPOConfig, GRPOTrainer

from tests.tracking.rollout.test_hf_models import save_model


def digits(completions, **_):
    return [float(sum(c.isdigit() for c in messages[0]["content"])) for messages in completions]


def letters(completions, **_):
    return [sum(c.isalpha() for c in messages[0]["content"]) / 8 for messages in completions]


def train(scratch, output):
    prompts = [{"prompt": [{"role": "user", "content": f"Count to {n}."}]} for n in range(4)]
    settings = GRPOConfig(
        output_dir=str(output),
        max_steps=4,
        per_device_train_batch_size=8,
        num_generations=4,
        max_completion_length=8,
        beta=0.01,
        logging_steps=1,
        save_steps=2,
        log_completions=True,
        num_completions_to_print=0,
        report_to=[],
        use_cpu=True,
        bf16=False,
    )
    model = save_model(scratch / "model")
    GRPOTrainer(model, [digits, letters], settings, Dataset.from_list(prompts)).train()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        output, kept = Path(scratch, "output"), Path(__file__).with_name("trl")
        train(Path(scratch), output)
        for path in [*output.glob("*/trainer_state.json"), *output.glob("completions/*")]:
            (kept / path.parent.name).mkdir(parents=True, exist_ok=True)
            shutil.copy(path, kept / path.parent.name)
