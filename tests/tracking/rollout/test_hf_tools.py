"""Tools for `hf:`, through the chat templates of real models."""

# ruff: noqa: E402

import pytest

from tests.programs import require_module

require_module("torch")
require_module("trl")

from trl import chat_template_utils as templates

import rollbook
from rollbook.records.message import read_tool_call
from rollbook.rollout.policies.hf import Decoder
from rollbook.rollout.policies.hf_model import Chat
from tests.tracking.rollout import test_hf_models as tiny
from tests.tracking.rollout.test_policy_tools import results, shop

pytestmark = pytest.mark.slow

JSON_CALL = '{"name": "price", "arguments": {"item": "tea"}}'
TAGGED = f"<tool_call>\n{JSON_CALL}\n</tool_call>"
XML = (
    "<tool_call>\n<function=price>\n<parameter=item>\ntea\n</parameter>\n</function>\n</tool_call>"
)
LLAMA = JSON_CALL.replace("arguments", "parameters") + "<|eot_id|>"
HARMONY = ' to=functions.price<|channel|>commentary json<|message|>{"item": "tea"}'
UNKNOWN_TO_TRL = templates.qwen2_5_chat_template + "{# edited #}"


def run(template, script, monkeypatch):
    """Only the sampling is replaced: a model with random weights never calls a tool."""
    model = tiny.save_model("model", template, window=8192)
    encode, replies = tiny.make_tokenizer().encode, iter([*script, '{"total": 7}</s>'])
    monkeypatch.setattr(
        Decoder, "generate", lambda *_: [encode(next(replies), add_special_tokens=False)]
    )
    return shop(f"hf:{model}")


@pytest.mark.parametrize(
    ("template", "written", "reasoning"),
    [
        (templates.qwen3_chat_template, f"<think>\nLook.\n</think>\n\n{TAGGED}", "Look."),
        (templates.qwen3_5_think_chat_template, f"Look.\n</think>\n\n{XML}", "Look."),
        (templates.llama3_1_chat_template, LLAMA, None),
        (templates.gptoss_chat_template, HARMONY, None),
        (UNKNOWN_TO_TRL, TAGGED, None),
    ],
    ids=["qwen3", "qwen3.5", "llama3", "gpt-oss", "unknown"],
)
def test_the_template_shows_the_tools_and_calls_are_read_in_its_form(
    template, written, reasoning, monkeypatch, caplog
):
    episode = run(template, [written + "</s>"], monkeypatch)

    first, second = episode.turns
    assert results(episode) == ["3"]
    assert (first.completion, first.reasoning) == ("", reasoning)
    assert (first.finish_reason, first.output_tokens) == ("tool_calls", len(written) + 1)
    assert "Look up a price." in first.prompt
    assert written.rpartition("\n\n")[2] in second.prompt
    assert second.prompt.count("Look.") == bool(reasoning)
    assert "Rollbook" not in caplog.text


@pytest.mark.parametrize("ending", ["</tool_call></s>", ""], ids=["broken", "cut off"])
def test_a_call_that_does_not_parse_is_an_error_that_the_model_sees(ending, monkeypatch):
    written = '<tool_call>\n{"name": "price", "arguments": {"item": "te' + ending
    episode = run(templates.qwen3_chat_template, [written], monkeypatch)
    assert "Error: the arguments are not a JSON object" in episode.turns[1].prompt
    assert episode.total_reward == 1


@pytest.mark.parametrize("template", [tiny.TEMPLATE, None])
def test_a_template_that_ignores_tools_gets_them_as_text_with_a_warning(
    template, monkeypatch, caplog
):
    episode = run(template, [TAGGED + "</s>"], monkeypatch)
    assert "Look up a price." in episode.turns[0].prompt
    assert "<tool_response>\n3\n</tool_response>" in episode.turns[1].prompt
    assert caplog.text.count("they are described in the system message") == 1


def test_call_tags_that_are_special_tokens_are_read():
    tokenizer = tiny.make_tokenizer(UNKNOWN_TO_TRL)
    tokenizer.add_special_tokens({"additional_special_tokens": ["<tool_call>", "</tool_call>"]})
    generated = tokenizer.encode(TAGGED + "</s>", add_special_tokens=False)
    reply = Chat(tokenizer, [1], "it").reply([0], generated, [{"type": "function"}])
    assert [read_tool_call(call).name for call in reply.tool_calls] == ["price"]


def test_content_parts_become_text_and_an_image_is_refused():
    parts, chat = [{"type": "text", "text": "What is it?"}], Chat(tiny.make_tokenizer(), [1], "it")
    assert chat.prompt([{"role": "user", "content": parts}]) == "<s>[user]What is it?[assistant]"
    with pytest.raises(rollbook.InputError, match="takes only text"):
        chat.prompt([{"role": "user", "content": [*parts, {"type": "image_url", "image_url": {}}]}])


def answered(template, written, monkeypatch, special=(), prompt="Sum?", **options):
    """The episode of a model that writes this, and goes on unless its turn has ended."""
    model, tokenizer = (
        tiny.save_model("model", template, window=8192),
        tiny.make_tokenizer(template),
    )
    tokenizer.add_special_tokens({"additional_special_tokens": list(special)})
    tokenizer.save_pretrained(model)
    tokens = tokenizer.encode(written, add_special_tokens=False)
    monkeypatch.setattr(Decoder, "generate", lambda self, *_: [self._until_end(tokens)])
    rows = [{"prompt": prompt, "answer": "7"}]
    options = {"reward": "exact", "policy": f"hf:{model}", "mlflow": False} | options
    return next(rollbook.evaluate(dataset=rows, **options).episodes())


CHANNELS = ["<|channel|>", "<|message|>", "<|end|>", "<|start|>", "<|return|>"]
THOUGHT = "<|channel|>analysis<|message|>8?<|end|><|start|>assistant<|channel|>final<|message|>"
MISTRAL = ["[THINK]", "[/THINK]"]


@pytest.mark.parametrize(
    ("template", "special", "written", "reasoning", "completion"),
    [
        (templates.gptoss_chat_template, CHANNELS, THOUGHT + "7<|return|>9", "8?", "7"),
        (templates.gptoss_chat_template, CHANNELS, "<|channel|>analysis<|message|>7", "7", ""),
        (tiny.TEMPLATE, MISTRAL, "[THINK]8?[/THINK]7</s>", "8?", "7"),
        (tiny.TEMPLATE, MISTRAL, "[THINK]7", "7", ""),
        (templates.qwen3_5_think_chat_template, [], "7", "7", ""),
        (templates.qwen2_5_chat_template, ["<|im_end|>"], "7<|im_end|>9</s>", None, "7"),
    ],
    ids=["gpt-oss", "gpt-oss cut", "mistral", "mistral cut", "opened and cut", "end of turn"],
)
def test_only_the_answer_of_the_models_own_turn_is_graded(
    template, special, written, reasoning, completion, monkeypatch
):
    episode = answered(template, written, monkeypatch, special)
    assert (episode.turns[0].reasoning, episode.turns[0].completion) == (reasoning, completion)
    assert episode.success == bool(completion)


def test_a_prefill_is_continued_and_thinking_can_be_switched_off(monkeypatch):
    prompt = [{"role": "user", "content": "Sum?"}, {"role": "assistant", "content": "It is "}]
    sampling = {"chat_template_kwargs": {"enable_thinking": False}}
    episode = answered(
        templates.qwen3_chat_template, "7</s>", monkeypatch, (), prompt, sampling=sampling
    )
    assert episode.turns[0].prompt.endswith("assistant\n<think>\n\n</think>\n\nIt is ")
    assert episode.success


@pytest.mark.parametrize("sampling", [{"presence_penalty": 1}, {"reasoning_effort": "low"}])
def test_a_setting_that_would_be_ignored_is_refused(sampling, monkeypatch):
    with pytest.raises(rollbook.InputError, match=next(iter(sampling))):
        answered(tiny.TEMPLATE, "7", monkeypatch, sampling=sampling)
