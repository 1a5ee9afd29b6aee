"""Trainings by verl's own trainers, on a CPU and without Ray. Run by the Python that has verl.

The configuration, dataset, agent loops, reward manager, TransferQueue, advantages, `fit` and
`Tracking` are verl's. Only what needs a GPU is replaced: the model server and the actor's workers.
Each training gets a home of its own, and `result.json` says what verl itself computed.
"""

import os

# Ray must not start a cluster by itself, or look for this machine's address beyond loopback.
os.environ |= {"RAY_ENABLE_AUTO_CONNECT": "0", "RAY_ENABLE_WINDOWS_OR_OSX_CLUSTER": "0"}
os.environ |= {"HF_HUB_OFFLINE": "1", "HF_HUB_DISABLE_TELEMETRY": "1"}

import asyncio
import copy
import json
import shutil
import sys
import threading
from collections import Counter
from functools import partial
from pathlib import Path
from types import SimpleNamespace
from unittest.mock import Mock, patch

import hydra
import pandas
import ray
import torch
import transfer_queue as tq
import transformers
import verl
from omegaconf import OmegaConf
from tensordict import TensorDict
from tokenizers import Tokenizer, decoders, models, pre_tokenizers
from verl.experimental.agent_loop.agent_loop import (
    AgentLoopBase,
    AgentLoopOutput,
    AgentLoopWorker,
    register,
)
from verl.experimental.reward_loop.reward_loop import RewardLoopWorker
from verl.trainer.ppo.ray_trainer import RayPPOTrainer
from verl.trainer.ppo.utils import Role
from verl.trainer.ppo.v1 import get_trainer_cls
from verl.trainer.ppo.v1.agent_loop_tq import AgentLoopWorkerTQ
from verl.utils import tensordict_utils
from verl.utils.tracking import Tracking
from verl.workers.rollout.replica import TokenOutput

LOADED_AT_IMPORT = sorted(name for name in sys.modules if name.startswith("rollbook"))
TEMPLATE = (
    "{% for m in messages %}<|im_start|>{{ m.role }}\n{{ m.content }}<|im_end|>\n{% endfor %}"
    "{% if add_generation_prompt %}<|im_start|>assistant\n{% endif %}"
)
LIMIT = 200
REWARD = """
def score(data_source, solution_str, ground_truth, extra_info):
    is_right = solution_str.endswith(ground_truth)
    return {"score": is_right + 0.1, "acc": is_right, "style": 0.5, "pred": solution_str[-1:]}
"""


def save_inputs():
    alphabet = sorted(pre_tokenizers.ByteLevel.alphabet())
    core = Tokenizer(models.BPE({letter: index for index, letter in enumerate(alphabet)}, []))
    core.pre_tokenizer = pre_tokenizers.ByteLevel(add_prefix_space=False)
    core.decoder = decoders.ByteLevel()
    core.add_special_tokens(["<|im_start|>", "<|im_end|>", "<pad>"])
    tokenizer = transformers.PreTrainedTokenizerFast(
        tokenizer_object=core, eos_token="<|im_end|>", pad_token="<pad>", chat_template=TEMPLATE
    )
    tokenizer.save_pretrained("tiny")
    transformers.LlamaConfig(architectures=["LlamaForCausalLM"]).save_pretrained("tiny")
    Path("reward.py").write_text(REWARD)
    for name, numbers, agent in (
        ("train", range(6), None),
        ("test", range(6, 9), None),
        ("agent-train", range(6), "scripted"),
        ("agent-test", range(6, 9), "scripted"),
    ):
        rows = [
            {
                "data_source": "odd" if number % 2 else "even",
                "prompt": [{"role": "user", "content": f"Say {number}"}],
                "ability": "echo",
                "reward_model": {"style": "rule", "ground_truth": str(number)},
                "extra_info": {"index": index},
            }
            | ({"agent_name": agent} if agent else {})
            for index, number in enumerate(numbers)
        ]
        pandas.DataFrame(rows).to_parquet(f"{name}.parquet")
    return tokenizer


TOKENIZER = save_inputs()
encode = partial(TOKENIZER.encode, add_special_tokens=False)
VERSIONS = {"min_global_steps": 0, "max_global_steps": 0}


class Server:
    """For each prompt in turn: a right answer, two wrong ones, and one that never ends."""

    def __init__(self):
        self.calls = Counter()

    async def generate(self, prompt_ids, **_):
        number = TOKENIZER.decode(prompt_ids).split("Say ")[1][0]
        replies = [f"It is {number}<|im_end|>", "No<|im_end|>", "Well, no<|im_end|>", "x" * LIMIT]
        tokens = encode(replies[self.calls[number] % 4])
        self.calls[number] += 1
        return TokenOutput(token_ids=tokens, log_probs=[-1.0] * len(tokens), extra_fields=VERSIONS)


@register("scripted")
class ScriptedAgent(AgentLoopBase):
    """Session 0 calls a tool. Session 1 starts a second context, or fails for 1 and 8."""

    async def run(self, sampling_params, raw_prompt, session_id=0, **_):
        number = raw_prompt[0]["content"][-1]
        prompt = encode(TOKENIZER.apply_chat_template(list(raw_prompt), tokenize=False))
        if session_id == 0:
            call = '<tool_call>\n{"name": "look", "arguments": {"at": 1}}\n</tool_call><|im_end|>'
            result = f"\n<|im_start|>user\n<tool_response>\n{number}\n</tool_response><|im_end|>\n"
            parts = [(call, 1), (f"{result}<|im_start|>assistant\n", 0), (f"{number}<|im_end|>", 1)]
            return self.output(prompt, parts)
        if number in "18":
            raise RuntimeError("the sandbox is down")
        first = self.output(prompt, [("Thinking<|im_end|>", 1)])
        return [first, self.output(encode("Summary."), [("No<|im_end|>", 1)])]

    def output(self, prompt, parts):
        mask = [flag for text, flag in parts for _ in encode(text)]
        return AgentLoopOutput(
            prompt_ids=prompt,
            response_ids=[token for text, _ in parts for token in encode(text)],
            response_mask=mask,
            response_logprobs=[-1.0] * len(mask),
            num_turns=len(parts) + 1,
            metrics={},
            extra_fields=dict(VERSIONS),
        )


class Actor:
    """The actor's workers. They keep the advantage that they are to train each sequence on."""

    def __init__(self):
        self._dispatch_info, self.trained = {"actor": [0]}, []
        self.kept, self.loss = [], 0.25

    def compute_log_prob(self, batch):
        data = batch if isinstance(batch, TensorDict) else self.read(batch, ["input_ids"])
        rows = [torch.full(ids.shape, -1.0) for ids in data["input_ids"].unbind()]
        values = torch.nested.as_nested_tensor(rows, layout=torch.jagged)
        fields = {"log_probs": values, "entropy": -values}
        if isinstance(batch, TensorDict):
            return tensordict_utils.get_tensordict(fields, {"metrics": {"mfu": 0.0}})
        return tq.kv_batch_put(batch.keys, batch.partition_id, TensorDict(fields, len(batch)))

    def update_actor(self, batch):
        if isinstance(batch, TensorDict):
            data, is_padding = batch, [False] * len(batch)
        else:
            data = self.read(batch, ["advantages"])
            is_padding = [tag.get("is_padding") for tag in batch.tags]
        rows = zip(data["advantages"].unbind(), is_padding, strict=True)
        self.trained.append([values[0].item() for values, padding in rows if not padding])
        metrics = {"mfu": [0.0], "pg_loss": [self.loss], "grad_norm": [2.0]}
        return tensordict_utils.get_tensordict({}, {"metrics": metrics})

    def save_checkpoint(self, path, remote_path, step, max_ckpt_to_keep):
        Path(path).mkdir(parents=True, exist_ok=True)
        self.kept.append(path)
        if max_ckpt_to_keep and len(self.kept) > max_ckpt_to_keep:
            shutil.rmtree(self.kept.pop(0))

    def load_checkpoint(self, *_, **__):
        pass

    def read(self, batch, fields):
        return tq.kv_batch_get(batch.keys, batch.partition_id, fields)


LOOP = asyncio.new_event_loop()
threading.Thread(target=LOOP.run_forever, daemon=True).start()


def run(coroutine):
    return asyncio.run_coroutine_threadsafe(coroutine, LOOP).result()


def without_ray(actor_class):
    return actor_class.__ray_actor_class__


def agent_worker(worker_class, config):
    """A worker whose reward worker gets a copy of the data, as it does through Ray."""

    async def build():
        reward = RewardLoopWorker(config)
        remote = SimpleNamespace(remote=lambda data: reward.compute_score(copy.deepcopy(data)))
        return worker_class(config, Server(), None, [SimpleNamespace(compute_score=remote)])

    with patch.object(tq, "init"):
        return run(build())


def start_transfer_queue():
    from transfer_queue import controller, interface
    from transfer_queue.storage.simple_storage import SimpleStorageUnit

    settings = OmegaConf.load(Path(tq.__file__).with_name("config.yaml"))
    settings._set_flag("allow_objects", True)
    settings.backend.SimpleStorage.num_data_storage_units = 1
    parts = (
        without_ray(controller.TransferQueueController)(),
        without_ray(SimpleStorageUnit)(dict(settings.backend.SimpleStorage)),
    )
    settings.controller.zmq_info = parts[0].get_zmq_server_info()
    settings.backend.SimpleStorage.zmq_info = {"unit": parts[1].get_zmq_server_info()}
    interface._maybe_create_tq_client(settings)
    return parts


def fit_v0(config, actor):
    pool = SimpleNamespace(get_n_gpus=lambda: 1)
    trainer = RayPPOTrainer(config, TOKENIZER, {Role.ActorRollout: None}, pool)
    worker = agent_worker(AgentLoopWorker, config)

    def generate_sequences(batch):
        output = run(worker.generate_sequences(copy.deepcopy(batch)))
        del output.meta_info["metrics"]  # verl's manager turns these into the timing
        output.meta_info["timing"] = {}
        return output

    trainer.async_rollout_manager = SimpleNamespace(generate_sequences=generate_sequences)
    trainer.actor_rollout_wg, trainer.checkpoint_manager = actor, Mock()
    trainer.fit()


def length_model(data):
    """In place of a reward model that shares the actor's GPUs, and so scores whole batches."""
    lengths = data.batch["attention_mask"][:, data.batch["prompts"].shape[1] :].sum(1)
    scores = torch.zeros(data.batch["responses"].shape)
    scores[range(len(data)), lengths - 1] = 1 / lengths
    extras, keys = {"tokens": lengths.numpy()}, {"reward_extra_keys": ["tokens"]}
    return verl.DataProto.from_dict({"rm_scores": scores}, extras, keys)


def fit_v1(config, actor, is_colocated=False):
    trainer = get_trainer_cls(config.trainer.v1.trainer_mode)(config)
    trainer._init_tokenizer()
    trainer._init_dataloader()
    trainer._init_dump_executor()
    trainer.resource_pool_manager = SimpleNamespace(get_n_gpus=lambda: 1)
    trainer.reward_loop_manager = SimpleNamespace(
        reward_loop_worker_handles=None if is_colocated else ["streaming"],
        compute_rm_score=length_model,
    )
    trainer.actor_rollout_wg, trainer.checkpoint_manager = actor, Mock()
    trainer.replay_buffer.poll_interval = 0.01
    trainer._load_checkpoint()
    worker = agent_worker(without_ray(AgentLoopWorkerTQ), config)

    def generate_sequences(batch):
        run(worker.generate_sequences(copy.deepcopy(batch)))

    trainer.fit(SimpleNamespace(generate_sequences=generate_sequences))


def train(name, fit, *overrides, home=None):
    """What the actor was to train on, what verl logged, and the error if there was one."""
    os.environ["ROLLBOOK_HOME"] = home or f"homes/{name}"
    os.environ["VERL_FILE_LOGGER_PATH"] = log = f"{name}.jsonl"
    settings = [
        *("data.train_files=train.parquet", "data.val_files=test.parquet"),
        *("data.train_batch_size=2", "data.dataloader_num_workers=0", "data.shuffle=False"),
        *("data.max_prompt_length=64", f"data.max_response_length={LIMIT}"),
        *("actor_rollout_ref.model.path=tiny", "actor_rollout_ref.actor.ppo_mini_batch_size=2"),
        *("actor_rollout_ref.rollout.name=vllm", "actor_rollout_ref.rollout.n=4"),
        *("actor_rollout_ref.rollout.val_kwargs.n=2", "algorithm.adv_estimator=grpo"),
        "reward.custom_reward_function.path=reward.py",
        "reward.custom_reward_function.name=score",
        *("trainer.logger=[file,rollbook]", "trainer.experiment_name=echo"),
        *("trainer.total_training_steps=3", "trainer.test_freq=1", "trainer.save_freq=2"),
        *(f"trainer.default_local_dir=checkpoints/{name}", "trainer.balance_batch=True"),
    ]
    with hydra.initialize_config_module("verl.trainer.config", version_base=None):
        config = hydra.compose("ppo_trainer", [*settings, *overrides])
    actor, error = Actor(), None
    try:
        fit(config, actor)
    except Exception as raised:
        if "failing" not in name:
            raise
        error = str(raised)
    lines = map(json.loads, Path(log).read_text().splitlines() if Path(log).exists() else ())
    logged = {line["step"]: line["data"] for line in lines}
    return {"trained": actor.trained, "logged": logged, "error": error}


def crashing(fit):
    def fit_until_step_3(config, actor):
        update = actor.update_actor
        actor.update_actor = lambda batch: update(batch) if len(actor.trained) < 2 else 1 / 0
        fit(config, actor)

    return fit_until_step_3


def diverging(config, actor):
    actor.loss = float("nan")
    fit_v1(config, actor)


def main():
    queue = start_transfer_queue()  # noqa: F841 (it stops when it is collected)
    result = {"version": verl.__version__, "loaded_at_import": LOADED_AT_IMPORT}
    result["untracked"] = train("untracked", fit_v1, "trainer.logger=[file]")
    result["loaded_untracked"] = sorted(name for name in sys.modules if name.startswith("rollbook"))
    result["v1"] = train("v1", fit_v1, "trainer.max_actor_ckpt_to_keep=1")
    with patch.dict(os.environ, ROLLBOOK_STOP_ON="non_finite"):
        longer = ["trainer.total_training_steps=40", "trainer.total_epochs=40"]
        result["stopped"] = train(
            "stopped", diverging, *longer, "trainer.save_freq=-1", "trainer.test_freq=-1"
        )

    # MLflow and the evidence take seconds for each training, and one has shown that they work.
    patch("rollbook.training.active.Watcher").start()
    result["v0"] = train("v0", fit_v0, "trainer.max_actor_ckpt_to_keep=1")
    agent = ["data.train_files=agent-train.parquet", "data.val_files=agent-test.parquet"]
    agent += ["actor_rollout_ref.rollout.n=2", "trainer.total_training_steps=1"]
    result["agent"] = train("agent", fit_v1, *agent)
    result["colocated"] = train("colocated", partial(fit_v1, is_colocated=True))
    with patch.dict(os.environ, ROLLBOOK_SUCCESS="style>=0.5"):
        dapo = ["reward.reward_manager.name=dapo", f"+reward.reward_kwargs.max_resp_len={LIMIT}"]
        penalty = "{enable:true,len:100,penalty_factor:1.0,log:false}"
        dapo += [f"+reward.reward_kwargs.overlong_buffer_cfg={penalty}"]
        result["dapo"] = train("dapo", fit_v0, *dapo, "trainer.total_training_steps=1")
    with patch("rollbook.training.verl.trackers.Tracker._episode", side_effect=KeyError("ours")):
        result["fault"] = train("fault", fit_v0)
    for name, fit in (("v0", fit_v0), ("v1", fit_v1)):
        same = {"home": f"homes/resumed-{name}"}
        folder = f"trainer.default_local_dir=checkpoints/resumed-{name}"
        result[f"failing-{name}"] = train(f"failing-{name}", crashing(fit), folder, **same)
        if left := [key for keys in tq.kv_list("train").values() for key in keys]:
            tq.kv_clear(left, "train")  # a real queue would have died with the job
        train(f"resumed-{name}", fit, folder, **same)
        old = f"trainer.resume_from_path=checkpoints/resumed-{name}/global_step_2"
        only = ["trainer.val_only=True", "trainer.resume_mode=resume_path", old]
        train(f"validated-{name}", fit, folder, *only, **same)
    result["async"] = train(
        "async", fit_v1, "trainer.v1.trainer_mode=colocate_async", "trainer.save_freq=-1"
    )
    copied = "ray/runtime_resources/working_dir_files/job/.rollbook"
    result["failing-home"] = train("failing-home", fit_v0, home=copied)
    result["failing-loop"] = train("failing-loop", lambda *_: Tracking("a", "b", ["rollbook"]))
    assert not ray.is_initialized()
    Path("result.json").write_text(json.dumps(result))


if __name__ == "__main__":
    main()
