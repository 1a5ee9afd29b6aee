"""Trainings logged through miles's own `Sample` and logging code, which calls slime's two hooks.

Run by the Python that has miles. SGLang and Weights & Biases, which that code imports and does not
use here, are replaced. Each training gets a home of its own.
"""

import json
import logging
import os
import sys
from argparse import Namespace
from contextlib import suppress
from importlib.machinery import ModuleSpec
from pathlib import Path
from unittest.mock import MagicMock, patch

from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from transformers import PreTrainedTokenizerFast

from rollbook.errors import TrainingStopped

CALL = '<tool_call>\n{"name": "look", "arguments": {}}\n</tool_call>'
RESULT = "\nuser\n<tool_response>\n7\n</tool_response>\nassistant\n"


class Arguments(Namespace):
    def __getattr__(self, name):
        """Every flag that is not given is off."""
        if name.startswith("__"):
            raise AttributeError(name)


def arguments(name, **changes):
    os.environ["ROLLBOOK_HOME"] = f"homes/{name}"
    settings = {
        "custom_rollout_log_function_path": "rollbook.slime.log_rollouts",
        "custom_eval_rollout_log_function_path": "rollbook.slime.log_evaluation",
        "save": "checkpoints/echo",
        "hf_checkpoint": "tiny",
        "prompt_data": "data/echo.jsonl",
        "input_key": "prompt",
        "label_key": "label",
        "num_rollout": 3,
        "advantage_estimator": "grpo",
        "rollout_num_gpus": 1,
        "wandb_key": "0123456789abcdef0123456789abcdef",
    }
    return Arguments(**settings | changes)


def save_tokenizer():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=core)
    tokenizer.save_pretrained("tiny")
    return tokenizer


def run_trainings(sample_class, log_rollouts, log_evaluation):
    encode, status = save_tokenizer().encode, sample_class.Status

    def sample(number, parts, reward, prompt=None, **fields):
        prompt, response = prompt or f"Say {number}", "".join(text for text, _ in parts)
        return sample_class(
            **{"status": status.COMPLETED, "weight_versions": ["1"]} | fields,
            prompt=prompt,
            label=str(number),
            tokens=encode(prompt + response),
            response=response,
            response_length=len(encode(response)),
            loss_mask=[flag for text, flag in parts for _ in encode(text)],
            reward=reward,
        )

    def batch(rollout_id, reward=float):
        samples = []
        for number in (2 * rollout_id, 2 * rollout_id + 1):
            fields = {"group_index": number, "weight_versions": [str(rollout_id + 1)]}
            samples += [
                sample(number, [(f"It is {number}", 1)], reward(1), **fields),
                sample(number, [("No", 1)], reward(0), **fields),
                sample(number, [("x" * 20, 1)], reward(0), status=status.TRUNCATED, **fields),
            ]
        return samples

    def evaluation(solved):
        data = {}
        for name, numbers in (("easy", (10, 11)), ("hard", (12, 13))):
            samples = [sample(n, [("Well", 1)], float(n < 10 + solved)) for n in numbers * 2]
            data[name] = {"rewards": [each.reward for each in samples], "samples": samples}
        return data

    args = arguments("plain", eval_interval=1)
    log_evaluation(0, args, evaluation(0), None)
    for rollout_id in range(3):
        log_rollouts(rollout_id, args, batch(rollout_id), {"rollout/dropped": 2}, 1.5)
        if rollout_id != 1:
            Path(args.save, f"iter_{rollout_id:07d}").mkdir(parents=True)
        log_evaluation(rollout_id, args, evaluation(rollout_id + 1), None)

    args = arguments("stopped", num_rollout=40)
    with patch.dict(os.environ, ROLLBOOK_STOP_ON="no_learning_signal"), suppress(TrainingStopped):
        for rollout_id in range(40):
            log_rollouts(rollout_id, args, batch(rollout_id, lambda _: 0.0), None, 1.0)

    # MLflow and the evidence take seconds for each training, and one has shown that they work.
    patch("rollbook.training.active.Watcher").start()

    class Manager:
        def get_num_rollout_per_epoch(self):
            return 1

        def generate(self, rollout_id, args):
            samples = batch(rollout_id, lambda right: {"score": right - 0.5, "acc": bool(right)})
            log_rollouts(rollout_id, args, samples, None, 1.0)

    args = arguments("epochs", num_rollout=None, num_epoch=2, reward_key="score")
    for rollout_id in range(2):
        Manager().generate(rollout_id, args)
    unforeseen = {"easy": evaluation(1)["easy"]}
    log_evaluation(1, arguments("epochs", num_rollout=None, reward_key=None), unforeseen, None)

    shared = {"group_index": 0, "metadata": {"instance_id": "repo-7"}}
    samples = [
        sample(7, [(CALL, 1), (RESULT, 0), ("7", 1)], 1.0, **shared),
        sample(7, [("Thinking", 1)], 0.5, **shared),
        sample(7, [("No", 1)], 0.5, "Summary.", **shared | {"weight_versions": ["2"]}),
        sample(7, [("Cut", 1)], None, status=status.ABORTED, **shared),
    ]
    samples[1].rollout_id = samples[2].rollout_id = 1
    # With this flag, the trainer's own metrics are skipped. They need a reward of every sample.
    args = arguments("agent", num_rollout=1, load_debug_rollout_data=True)
    log_rollouts(0, args, samples, None, 1.0)

    with patch("rollbook.slime._Tracker._episode", side_effect=KeyError("ours")):
        log_rollouts(0, arguments("fault", num_rollout=1), batch(0), None, 1.0)

    for first, last in ((0, 3), (2, 4)):
        args = arguments("resumed", num_rollout=last)
        for rollout_id in range(first, last):
            log_rollouts(rollout_id, args, batch(rollout_id), None, 1.0)


class Absent:
    """Imports a mock for each module of the packages that need a GPU or an account."""

    def find_spec(self, name, path, target=None):
        if name.partition(".")[0] in ("sglang", "sglang_router", "wandb"):
            return ModuleSpec(name, self, is_package=True)
        return None

    def create_module(self, spec):
        return MagicMock(__spec__=spec, __path__=[])

    def exec_module(self, module):
        pass


def main():
    # Ray must not start a cluster by itself, or look for this machine's address beyond loopback.
    os.environ |= {"RAY_ENABLE_AUTO_CONNECT": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
    sys.meta_path.insert(0, Absent())
    from miles.ray import rollout

    logged = []
    logging.disable(logging.INFO)
    with patch.object(rollout.tracking_utils, "log", lambda _, data, **__: logged.append(data)):
        run_trainings(rollout.Sample, rollout._log_rollout_data, rollout._log_eval_rollout_data)
    Path("result.json").write_text(json.dumps(logged, default=float))


if __name__ == "__main__":
    main()
