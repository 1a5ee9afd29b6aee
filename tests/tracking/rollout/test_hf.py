"""`hf:PATH`, on tiny models that are made from a config."""

# ruff: noqa: E402

import collections
import json
import os
import re
import shutil
import signal
import subprocess
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from pathlib import Path

import pytest

from tests.programs import require_module

require_module("torch")
require_module("transformers")

import torch
from transformers import AutoModelForCausalLM

import rollbook
from rollbook.rollout.policies.base import PolicyError, Request, Sampling, flat_prompt
from rollbook.rollout.policies.hf import Decoder, HfPolicy
from tests.conftest import ROLLBOOK, ROOT
from tests.toys import Counter
from tests.tracking.rollout import test_hf_models as tiny
from tests.tracking.rollout.test_reasoning import raw_completion

pytestmark = pytest.mark.slow

CHAT = [{"role": "system", "content": "Rules."}, {"role": "user", "content": "Go."}]
WARM = Sampling(temperature=1, max_tokens=12)


@pytest.fixture(scope="module", autouse=True)
def one_thread():
    """Threads only get in one another's way on models this small."""
    before = torch.get_num_threads()
    torch.set_num_threads(1)
    yield
    torch.set_num_threads(before)


@pytest.fixture(scope="module")
def model(tmp_path_factory):
    return tiny.save_model(tmp_path_factory.mktemp("model"))


@pytest.fixture
def batches(monkeypatch):
    """The size of each batch that was generated."""
    sizes, generate = [], Decoder.generate

    def counted(self, rows, limit):
        sizes.append(len(rows))
        return generate(self, rows, limit)

    monkeypatch.setattr(Decoder, "generate", counted)
    return sizes


def request(prompt="Go.", seed=0, sample=0, turn=0):
    return Request([], prompt, seed, sample, turn, "turns")


def one_by_one(model, sampling, requests):
    with closing(HfPolicy(model, sampling)) as policy:
        return [policy.complete(each) for each in requests]


def together(model, sampling, requests):
    """The reply to each request, or its exception."""
    ready = threading.Barrier(len(requests))
    with closing(HfPolicy(model, sampling)) as policy, ThreadPoolExecutor(len(requests)) as pool:

        def call(each):
            ready.wait()
            return policy.complete(each)

        calls = [pool.submit(call, each) for each in requests]
        return [call.exception() or call.result() for call in calls]


def test_a_run_records_what_transformers_itself_would_answer(model, batches):
    result = rollbook.evaluate(
        Counter, f"hf:{model}", seeds="0-7", max_steps=2, max_tokens=6, mlflow=False
    )
    turns = [turn for episode in result.episodes() for turn in episode.turns]

    reference = AutoModelForCausalLM.from_pretrained(model)
    assert len(turns) == sum(batches) == 16
    assert max(batches) > 1
    for turn in turns:
        assert turn.prompt.startswith(f"<s>[system]{Counter.goal}[user]")
        assert turn.completion == tiny.greedy(reference, turn.prompt, 6)
        assert turn.input_tokens == len(turn.prompt) - len("<s>") + 1
    expected = {"temperature": 0, "top_p": 1, "max_tokens": 6}
    assert result.run.params.items() >= expected.items()


@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_sample_does_not_depend_on_its_batch(kind, batches):
    model = tiny.save_model("model", kind=kind, do_sample=True, top_k=20, repetition_penalty=3.0)
    requests = [request("Go on. " * (seed + 1), seed) for seed in range(8)]
    assert together(model, WARM, requests) == one_by_one(model, WARM, requests)
    assert max(batches) > 1


def test_the_seed_the_sample_and_the_turn_each_change_the_draw(model):
    requests = [request(), request(seed=1), request(sample=1), request(turn=1)]
    assert len({reply.completion for reply in one_by_one(model, WARM, requests)}) == 4
    draws = [one_by_one(model, WARM | {"seed": seed}, [request()]) for seed in (1, 1, 2)]
    assert draws[0] == draws[1] != draws[2]


def test_each_row_of_a_batch_ends_at_its_own_stop_string(model):
    requests = [request(seed=seed) for seed in range(6)]
    whole = [reply.completion for reply in together(model, WARM, requests)]
    stop = ["Go.", *(re.findall("[a-zA-Z]", text)[-1] for text in whole[:3])]
    stopped = together(model, WARM | {"stop": stop}, requests)
    cut = [re.split("|".join(map(re.escape, stop)), text)[0] for text in whole]
    assert [reply.completion for reply in stopped] == cut != whole
    assert min(reply.output_tokens for reply in stopped) < WARM["max_tokens"]


def test_a_top_k_of_one_is_greedy(model):
    greedy = one_by_one(model, WARM | {"temperature": 0}, [request()])
    assert one_by_one(model, WARM | {"top_k": 1}, [request()]) == greedy


def test_tokens_are_drawn_with_the_models_probabilities(model):
    tokenizer, sampling = tiny.make_tokenizer(), Sampling(temperature=0.5, top_p=0.7, max_tokens=1)
    given = tokenizer("Go.", add_special_tokens=False, return_tensors="pt").input_ids
    logits = AutoModelForCausalLM.from_pretrained(model)(given).logits[0, -1].detach()
    chances, tokens = (logits / 0.5).softmax(0).sort(descending=True)
    kept = chances.cumsum(0) - chances < 0.7
    letters = [tokenizer.decode(token, skip_special_tokens=True) for token in tokens[kept]]
    expected = dict(zip(letters, (chances[kept] / chances[kept].sum()).tolist(), strict=True))

    replies = together(model, sampling, [request(seed=seed) for seed in range(500)])
    counts = collections.Counter(reply.completion for reply in replies)
    assert len(expected) > 2
    assert {letter: n / 500 for letter, n in counts.items()} == pytest.approx(expected, abs=0.06)


def test_options_override_the_checkpoints_own_settings():
    own = {"temperature": 0.6, "top_p": 0.9, "top_k": 20}
    model = tiny.save_model("model", do_sample=True, max_new_tokens=7, num_beams=3, **own)
    assert HfPolicy(model, Sampling()).params().items() >= (own | {"max_tokens": 7}).items()
    assert HfPolicy(model, Sampling(top_p=0.5)).params().items() >= (own | {"top_p": 0.5}).items()
    (reply,) = one_by_one(model, Sampling(temperature=0), [request()])
    plain = AutoModelForCausalLM.from_pretrained(tiny.save_model("plain"))
    assert reply.completion == tiny.greedy(plain, "Go.", 7)


def test_the_finish_reason_tells_an_end_from_a_cut(model):
    limit = Sampling(max_tokens=5)
    (cut,) = one_by_one(model, limit, [request()])
    assert (cut.finish_reason, cut.input_tokens, cut.output_tokens) == ("length", 3, 5)
    for length, reason in [(0, "empty"), (1, "stop")]:
        end = tiny.VOCABULARY[cut.completion[length]]
        (reply,) = one_by_one(tiny.save_model(reason, eos_token_id=[end]), limit, [request()])
        assert (reply.completion, reply.finish_reason) == (cut.completion[:length], reason)
        assert reply.output_tokens == length + 1


def test_a_prompt_beyond_the_window_fails_alone():
    model = tiny.save_model("model", kind="gpt2")  # which has no position past its window
    prompts = ["a", "a" * (tiny.WINDOW - 2), "a" * tiny.WINDOW, "\ud83d"]
    short, tight, long, odd = together(model, Sampling(max_tokens=9), list(map(request, prompts)))
    assert [reply.output_tokens for reply in (short, tight, odd)] == [9, 2, 9]
    assert isinstance(long, PolicyError)
    assert str(long).startswith("context overflow: ")
    assert "has 256 tokens, and the model's context window holds 256" in str(long)


def test_a_batch_too_large_for_the_memory_is_split(model, monkeypatch):
    requests = [request(seed=seed) for seed in range(5)]
    expected, generate = one_by_one(model, WARM, requests), Decoder.generate

    def cramped(self, rows, limit):
        if sum(len(row.prompt) for row in rows) > 6:
            raise torch.OutOfMemoryError
        return generate(self, rows, limit)

    monkeypatch.setattr(Decoder, "generate", cramped)
    *replies, failure = together(model, WARM, [*requests, request("Too long")])
    assert replies == expected
    assert "out of memory on a prompt of 8 tokens" in str(failure)


@pytest.mark.parametrize(
    ("template", "expected"),
    [
        (tiny.TEMPLATE, "<s>[system]Rules.[user]Go.[assistant]"),
        (None, flat_prompt(CHAT)),
        (
            "{% if messages[0].role == 'system' %}{{ raise_exception('no') }}{% endif %}"
            + tiny.TEMPLATE,
            "<s>[user]Rules.\n\nGo.[assistant]",
        ),
        (
            tiny.TEMPLATE.replace("in messages", "in messages if m.role != 'system'"),
            "<s>[user]Rules.\n\nGo.[assistant]",
        ),
    ],
    ids=["template", "none", "refuses system", "drops system"],
)
def test_the_prompt_follows_the_chat_template(template, expected):
    assert HfPolicy(tiny.save_model("model", template), WARM).format_prompt(CHAT) == expected


def test_a_broken_template_stops_the_run():
    with pytest.raises(rollbook.InputError, match="its chat template failed"):
        HfPolicy(tiny.save_model("model", "{% for %}"), WARM).format_prompt(CHAT)


@pytest.mark.parametrize("special", [False, True])
@pytest.mark.parametrize(
    ("text", "opened", "expected"),
    [
        ("<think>\n1?\n</think>\n\n2", False, ("1?", "2")),
        ("1?</think>2", True, ("1?", "2")),
        ("<think>1? Or", False, ("1? Or", "")),
        ("1? Or", True, ("1? Or", "")),
        (" 2 <think>", False, (None, " 2 <think>")),
    ],
)
def test_thinking_is_kept_apart_from_the_answer(text, opened, expected, special, monkeypatch):
    template = tiny.TEMPLATE + "<think>\n" * opened
    model, tokenizer = tiny.save_model("model"), tiny.make_tokenizer(template)
    tokenizer.add_tokens(["<think>", "</think>"], special_tokens=special)
    tokenizer.save_pretrained(model)
    monkeypatch.setattr(Decoder, "generate", lambda *_: [tokenizer.encode(text)])
    result = rollbook.evaluate(Counter, f"hf:{model}", seeds=0, max_steps=1, mlflow=False)
    (episode,) = result.episodes()
    assert (episode.turns[0].reasoning, episode.turns[0].completion) == expected
    assert raw_completion(episode, 0) == text


@pytest.mark.parametrize("own_tokenizer", [False, True])
def test_an_adapter_runs_on_its_base_and_the_global_generator_is_untouched(model, own_tokenizer):
    require_module("peft")
    tokenizer = tiny.make_tokenizer()
    if own_tokenizer:
        tokenizer.add_tokens(["Go"])
    adapted = tiny.save_adapter("adapter", model, tokenizer if own_tokenizer else None)
    limit, state = Sampling(max_tokens=12), torch.get_rng_state()

    (reply,) = one_by_one("adapter", limit, [request()])
    one_by_one("adapter", WARM, [request()])

    assert torch.equal(torch.get_rng_state(), state)
    assert reply.completion == tiny.greedy(adapted, "Go.", 12, tokenizer)
    assert reply.completion != one_by_one(model, limit, [request()])[0].completion


def edit_config(**fields):
    path = Path("model/config.json")
    path.write_text(json.dumps(json.loads(path.read_text()) | fields))


def ask_for_own_code():
    Path("model/own.py").write_text("open('ran', 'w')")
    edit_config(model_type="own", auto_map={"AutoConfig": "own.C", "AutoModelForCausalLM": "own.M"})


@pytest.mark.parametrize(
    "spoil",
    [
        lambda: Path("model").rename("moved"),
        lambda: Path("model/config.json").unlink(),
        lambda: Path("model/model.safetensors").write_bytes(b"half"),
        lambda: [path.unlink() for path in Path("model").glob("tokenizer*")],
        lambda: edit_config(num_hidden_layers=3),
        ask_for_own_code,
    ],
    ids=["no folder", "no config", "torn weights", "no tokenizer", "missing weights", "own code"],
)
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
def test_a_bad_checkpoint_is_one_line(spoil, kind, capfd):
    tiny.save_model("model", kind=kind)
    spoil()
    capfd.readouterr()
    with pytest.raises(rollbook.InputError, match=r"^--policy hf:./model .*: give .*\Z"):
        HfPolicy("./model", WARM)
    assert tuple(capfd.readouterr()) == ("", "")
    assert not Path("ran").exists()


def endless_model():
    """With no end token, it goes on for minutes."""
    model = tiny.save_model("model", window=10**6, eos_token_id=None, max_new_tokens=10**5)
    tokenizer = tiny.make_tokenizer()
    tokenizer.eos_token = None
    tokenizer.save_pretrained(model)
    return model


def test_a_timeout_ends_a_generation_and_the_run_continues():
    result = rollbook.evaluate(
        Counter, f"hf:{endless_model()}", seeds="0,1", workers=1, timeout=0.2, mlflow=False
    )
    expected = "the model timed out after 0.2 s: raise --timeout if it is slow"
    assert [episode.error for episode in result.episodes()] == [expected] * 2


def test_a_timeout_keeps_the_rows_that_have_ended(model):
    requests = [request("Go."), request("Stop!")]
    first, second = one_by_one(model, Sampling(max_tokens=1), requests)
    assert first.completion != second.completion
    ending = tiny.save_model("ending", eos_token_id=[tiny.VOCABULARY[first.completion]])
    with closing(HfPolicy(ending, Sampling(max_tokens=9), timeout=1e-9)) as policy:
        ended, unfinished = policy._answer(requests)
    assert (ended.output_tokens, "timed out" in str(unfinished)) == (1, True)


def test_closing_ends_the_calls_in_progress(batches):
    policy = HfPolicy(endless_model(), Sampling())
    with ThreadPoolExecutor() as pool:
        call = pool.submit(policy.complete, request())
        while not (batches or call.done()):
            time.sleep(0.01)
        policy.close()
        assert "the run has stopped" in str(call.exception(timeout=5))
    with pytest.raises(PolicyError, match="the run has stopped"):
        policy.complete(request())


def test_ctrl_c_in_mid_generation_exits_cleanly_and_without_noise():
    Path("loud.py").write_text(
        "from tests.toys import Counter\n"
        "class Env(Counter):\n"
        "    def describe(self, observation):\n"
        "        print('asking', flush=True)\n"
        "        return 'Go.'\n"
    )
    arguments = ["--env=loud:Env", f"--policy=hf:{endless_model()}", "--seeds=0", "--no-mlflow"]
    with subprocess.Popen(
        [ROLLBOOK, "evaluate", *arguments],
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
        env=os.environ | {"PYTHONPATH": str(ROOT), "OMP_NUM_THREADS": "1"},
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            assert process.stdout.readline() == "asking\n"
            time.sleep(0.5)
            process.send_signal(signal.SIGINT)
            assert process.wait(30) == 130
            hint, ending = process.stdout.read().strip().splitlines()
            assert ("rollbook resume" in hint, ending) == (True, "Interrupted.")
        finally:
            process.kill()


def test_a_run_is_not_resumed_on_weights_that_were_saved_over(model):
    folder = shutil.copytree(model, "checkpoint")
    options = {"seeds": 0, "max_steps": 1, "max_tokens": 2, "mlflow": False}
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(Decoder, "generate", None)
        run = rollbook.evaluate(Counter, f"hf:{folder}", **options)
    trained = AutoModelForCausalLM.from_pretrained(model)
    next(trained.parameters()).data[0, 0] += 1
    trained.save_pretrained(folder)
    with pytest.raises(rollbook.InputError, match=r"weights.*--allow-changes"):
        rollbook.resume(run, retry_errors=True, mlflow=False)
    shutil.copytree(model, folder, dirs_exist_ok=True)
    assert rollbook.resume(run, retry_errors=True, mlflow=False).run.status == "finished"
