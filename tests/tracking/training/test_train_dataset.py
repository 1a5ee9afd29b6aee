"""`rollbook train` on a dataset, with the real TRL."""

import json
from pathlib import Path

import pytest

import rollbook
from tests.tracking.rollout.test_datasets import numbered, write_lines
from tests.tracking.rollout.test_hf_models import TEMPLATE, save_model
from tests.tracking.rollout.test_tools import search

pytestmark = pytest.mark.slow

SMALL = {"model": "tiny", "steps": 2, "group_size": 4, "groups": 2, "max_tokens": 6}


def variety(completion, answer):
    return len(set(completion)) / 6 + int(answer)


def test_it_trains_on_some_rows_and_evaluates_on_the_others(call):
    save_model("tiny", TEMPLATE, window=2048)
    options = [f"--{name.replace('_', '-')}={value}" for name, value in SMALL.items()]
    data = ["--dataset", write_lines("d.jsonl", numbered(20)), "--reward", f"{__name__}:variety"]
    printed = call("train", *data, *options, "--output-dir=out", "--no-mlflow", "--json").stdout

    rollouts, held_out = rollbook.episodes("grpo"), rollbook.episodes("grpo@2")
    assert (len(rollouts), len(held_out)) == (16, 4)
    assert not {one.task for one in rollouts} & {one.task for one in held_out}
    for one in (*rollouts, *held_out):
        expected = variety(one.turns[0].completion, one.metadata["answer"])
        assert one.total_reward == pytest.approx(expected)
    trl = rollbook.query("SELECT value FROM metrics WHERE name = 'reward' AND step = 1")
    assert trl[0]["value"] == pytest.approx(sum(one.total_reward for one in rollouts[:8]) / 8)
    assert [one["params"]["held_out"] for one in json.loads(printed)["checkpoints"]] == [True] * 2
    saved = json.loads(Path("out/rollbook-train.json").read_text())["task_options"]
    assert saved == {"dataset": "d.jsonl", "reward": {"variety": f"{__name__}:variety"}}


def test_objects_tools_and_a_dataset_to_evaluate_on():
    from trl.chat_template_utils import qwen3_chat_template

    save_model("tiny", qwen3_chat_template, window=4096)
    data = {"dataset": numbered(6), "eval_dataset": numbered(3, start=5), "tools": search}
    rollbook.train(**data, reward=lambda completion: len(completion), **SMALL, mlflow=False)

    prompts = [
        {one.messages[0]["content"] for one in rollbook.episodes(run)} for run in ("grpo", "grpo@0")
    ]
    assert prompts[1] == {"Say 5.", "Say 6.", "Say 7."}
    assert prompts[0] <= {f"Say {n}." for n in range(5)}
    assert all("Find pages." in one.turns[0].prompt for one in rollbook.episodes("grpo"))
