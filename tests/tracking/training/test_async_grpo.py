"""TRL's `AsyncGRPOTrainer` and its rollout process, on a CPU.

Only what needs a GPU is replaced: vLLM's sampling and weight transfer, and the attention kernel.
"""

import json
import threading
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from itertools import pairwise
from types import SimpleNamespace
from unittest.mock import Mock

import pytest
import torch
from datasets import Dataset
from trl import AsyncGRPOConfig, AsyncGRPOTrainer
from trl.chat_template_utils import qwen3_chat_template
from trl.trainer import async_grpo_trainer

import rollbook
from rollbook.api.runs import show_run
from tests.tracking.rollout.test_hf_models import make_tokenizer, save_model
from tests.tracking.training.async_rewards import brevity, correct, halve
from tests.tracking.training.trainers import logged

pytestmark = pytest.mark.slow
ROWS = [{"prompt": [{"role": "user", "content": f"Halve {n}."}], "half": n // 2} for n in (2, 4, 0)]


@pytest.fixture
def vllm():
    """In turn for each prompt: a tool call and then its result, and a wrong answer. The two
    answers to "Halve 0." are the same, so that group has no signal."""
    tokenizer, calls = make_tokenizer(qwen3_chat_template, end="<|im_end|>"), {}

    def reply(prompt):
        number = int(prompt.split("Halve ")[-1][0])
        if "<tool_response>" in prompt:
            return str(number // 2)
        calls[number] = calls.get(number, 0) + 1
        if number and calls[number] % 2:
            call = json.dumps({"name": "halve", "arguments": {"number": number}})
            return f"<tool_call>\n{call}\n</tool_call>"
        return "No idea."

    class Handler(BaseHTTPRequestHandler):
        def do_POST(self):
            request = json.loads(self.rfile.read(int(self.headers["Content-Length"])))
            with lock:
                text = reply(tokenizer.decode(request["prompt"])) + tokenizer.eos_token
                tokens = tokenizer.encode(text, add_special_tokens=False)
            choice = {"token_ids": tokens, "logprobs": {"token_logprobs": [-4.0] * len(tokens)}}
            body = json.dumps({"choices": [choice]}).encode()
            self.send_response(200)
            self.send_header("Content-Type", "application/json")
            self.end_headers()
            self.wfile.write(body)

        def log_message(self, *_):
            pass

    lock = threading.Lock()
    with ThreadingHTTPServer(("127.0.0.1", 0), Handler) as server:
        threading.Thread(target=server.serve_forever, daemon=True).start()
        yield f"http://127.0.0.1:{server.server_port}", tokenizer
        server.shutdown()


def varlen_attention(query, key, value, cu_seqlens_q, cu_seqlens_k, softmax_scale, **_):
    parts = []
    for (a, b), (c, d) in zip(pairwise(cu_seqlens_q), pairwise(cu_seqlens_k), strict=True):
        mask = torch.ones(b - a, d - c, dtype=torch.bool).tril(int((d - c) - (b - a)))
        heads = (each.transpose(0, 1) for each in (query[a:b], key[c:d], value[c:d]))
        attended = torch.nn.functional.scaled_dot_product_attention(
            *heads, mask, scale=softmax_scale, enable_gqa=True
        )
        parts.append(attended.transpose(0, 1))
    return torch.cat(parts)


def test_every_scored_group_is_stored_at_the_update_that_consumed_it(vllm, monkeypatch, capsys):
    url, tokenizer = vllm
    kernel = SimpleNamespace(flash_attn_varlen_func=varlen_attention)
    monkeypatch.setattr(async_grpo_trainer, "_flash_attn", lambda _: kernel)
    monkeypatch.setattr(async_grpo_trainer, "WeightTransferClient", Mock())
    monkeypatch.setattr(async_grpo_trainer, "get_peak_flops_per_device", lambda *_: None)
    save_model("tiny", qwen3_chat_template, window=4096)
    config = AsyncGRPOConfig(
        "out",
        vllm_server_base_url=url,
        max_steps=3,
        score_centering=False,
        num_generations=2,
        token_budget=1500,
        gradient_accumulation_steps=1,
        max_concurrent_rollouts=2,
        logging_steps=1,
        save_strategy="no",
        report_to="none",
        use_cpu=True,
        bf16=False,
        dtype="float32",
        disable_tqdm=True,
    )
    rows = Dataset.from_list(ROWS)
    trainer = AsyncGRPOTrainer("tiny", [correct, brevity], config, rows, tokenizer, tools=[halve])
    consumed, train_on = {}, trainer.training_step

    def training_step(model, inputs, *arguments):
        for group in inputs["global_group_ids"][0].tolist():
            consumed.setdefault(group, trainer.state.global_step + 1)
        return train_on(model, inputs, *arguments)

    trainer.training_step = training_step
    with pytest.raises(rollbook.InputError, match="cannot evaluate: leave out held_out"):
        rollbook.track(trainer, held_out=rows)
    with pytest.raises(rollbook.InputError, match="NAME is correct or brevity"):
        rollbook.track(trainer, success="right>=1")
    rollbook.track(trainer, "async", success="correct>=1", mlflow=False)
    trainer.train()

    result = show_run("async")
    assert (result.run.status, sorted(logged(trainer, "loss"))) == ("finished", [1, 2, 3])
    assert f"Rollbook has recorded run {result.run_id}" in capsys.readouterr().err
    episodes = list(result.episodes())
    trained = [each for each in episodes if each.metadata["trained"]]
    assert {int(each.group.split("-")[-1]): each.train_step for each in trained} == consumed
    assert len(trained) == 2 * len(consumed)
    for episode in trained:
        texts = [turn.completion for turn in episode.turns]
        is_right = texts != ["No idea."]
        assert texts == (["", str(episode.metadata["half"])] if is_right else ["No idea."])
        assert episode.terms == {"correct": is_right, "brevity": -0.25 * len(texts)}
        assert episode.success == is_right
        assert episode.advantage == pytest.approx(1 if is_right else -1)
        assert episode.turns[-1].output_tokens == len(texts[-1]) + 1
    assert {each.metadata["trained"] for each in episodes if each.metadata["half"] == 0} == {False}
    assert {row["name"] for row in rollbook.query("SELECT name FROM tool_calls")} == {"halve"}

    options = {"reward": "exact", "answer_column": "half", "mlflow": False}
    baseline = rollbook.evaluate(dataset=ROWS, policy=lambda _: "1", **options)
    assert {each.task for each in episodes} == {each.task for each in baseline.episodes()}
