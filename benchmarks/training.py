"""How long large batches hold a trainer up: python -m benchmarks.training [STEPS]

Each step has 4,096 rollouts of 12 kB. They come from a real `GRPOTrainer`, whose tiny model has
tokens of 1 kB, and then from a loop that calls `log_rollouts`.
"""

import os
import random
import sys
import tempfile
import time
from contextlib import chdir

from rollbook.publish.local import mlflow_environment

ROLLOUTS, GROUP, TOKENS = 4096, 8, 12
_random = random.Random(0)
WORDS = ["".join(_random.choices("abcdefgh ", k=1000)).strip() for _ in range(200)]


def timed(owner, name, spent, clock=time.perf_counter):
    """Add the seconds spent in a method to `spent`."""
    method = getattr(owner, name)

    def wrapper(*arguments, **options):
        began = clock()
        try:
            return method(*arguments, **options)
        finally:
            spent[name] = spent.get(name, 0.0) + clock() - began

    setattr(owner, name, wrapper)


def grpo_trainer(steps):
    import transformers
    from datasets import Dataset
    from tokenizers import Tokenizer, models
    from trl import GRPOConfig, GRPOTrainer

    vocabulary = {word: index for index, word in enumerate([*WORDS, "<end>"])}
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=Tokenizer(models.WordLevel(vocabulary, WORDS[0])),
        eos_token="<end>",
        pad_token="<end>",
    )
    sizes = {"hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1}
    config = transformers.LlamaConfig(vocab_size=len(vocabulary), num_attention_heads=2, **sizes)
    settings = GRPOConfig(
        "out",
        max_steps=steps,
        num_generations=GROUP,
        per_device_train_batch_size=GROUP,
        gradient_accumulation_steps=ROLLOUTS // GROUP,
        max_completion_length=TOKENS,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        disable_tqdm=True,
    )

    def first_letter(completions, **_):
        return [float(text.startswith("a")) for text in completions]

    rows = Dataset.from_dict({"prompt": [f"Task {n}" for n in range(steps * ROLLOUTS // GROUP)]})
    model = transformers.LlamaForCausalLM(config)
    return GRPOTrainer(model, first_letter, settings, rows, processing_class=tokenizer)


def measure_track(steps):
    import rollbook
    from rollbook.training.adapter import AdaptedTraining

    trainer, spent, cpu = grpo_trainer(steps), {}, {}
    tracker = rollbook.track(trainer)
    for name in ("_on_scored_batch", "on_step_end", "on_log"):
        timed(tracker, name, spent)
        timed(tracker, name, cpu, time.thread_time)
    timed(AdaptedTraining, "__exit__", spent)
    trainer.train()
    report("track", steps, spent, cpu)


def measure_loop(steps):
    import rollbook

    training, spent, cpu = rollbook.start_training(), {}, {}
    for name in ("log_rollouts", "log_metrics"):
        timed(training, name, spent)
        timed(training, name, cpu, time.thread_time)
    timed(training, "__exit__", spent)
    for step in range(1, steps + 1):
        rollouts = [
            {
                "task": f"{step}-{n // GROUP}",
                "group": f"{step}-{n // GROUP}",
                "total_reward": _random.random(),
                "turns": [{"prompt": "Go", "completion": " ".join(_random.sample(WORDS, TOKENS))}],
            }
            for n in range(ROLLOUTS)
        ]
        training.log_rollouts(step, rollouts)
        training.log_metrics(step, {"loss": 1})
    training.finish()
    report("log_rollouts", steps, spent, cpu)


def report(title, steps, spent, cpu):
    ending = spent.pop("__exit__")
    waited, worked = (sum(times.values()) / steps for times in (spent, cpu))
    print(f"{title}: {waited:.2f} s a step ({worked:.2f} s of CPU), and {ending:.1f} s at the end")


def main():
    import psutil

    steps = int(sys.argv[1]) if sys.argv[1:] else 10
    os.environ.update(mlflow_environment(HF_HUB_DISABLE_TELEMETRY="1", OMP_NUM_THREADS="1"))
    for measure in (measure_track, measure_loop):
        with tempfile.TemporaryDirectory() as folder, chdir(folder):
            os.environ["ROLLBOOK_HOME"] = folder
            measure(steps)
            began = time.perf_counter()
            psutil.wait_procs(psutil.Process().children())
            print(f"  its report took {time.perf_counter() - began:.0f} s more, in the background")


if __name__ == "__main__":
    main()
