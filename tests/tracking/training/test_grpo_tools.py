"""The real TRL's own tool loop, stored turn by turn."""

import json

import pytest
import torch
from datasets import Dataset
from trl.chat_template_utils import qwen3_chat_template

import rollbook
from rollbook.api.runs import show_run
from tests.tracking.rollout.test_hf_models import make_tokenizer, save_model
from tests.tracking.training.trainers import letters, logged, make_trainer

pytestmark = pytest.mark.slow

PROMPT = [
    {"role": "user", "content": "Halve 2."},
    {"role": "assistant", "content": "1"},
    {"role": "user", "content": "Halve 8."},
]


async def double(number: int) -> int:
    """Double a number.

    Args:
        number: Any number.
    """
    return 2 * number


def halve(number: int) -> int:
    """Halve a number.

    Args:
        number: An even number.
    """
    if number % 2:
        raise ValueError("it is odd")
    return number // 2


class Halver:
    def reset(self, **_):
        return " Now."

    def halve(self, number: int) -> int:
        """Halve a number.

        Args:
            number: An even number.
        """
        return halve(number)


def call(name, number):
    body = json.dumps({"name": name, "arguments": {"number": number}})
    return f"<tool_call>\n{body}\n</tool_call>"


def train(script, monkeypatch, settings=(), **tools):
    """Only the sampling is replaced: a model with random weights never calls a tool."""
    save_model("tiny", qwen3_chat_template, window=4096)
    tokenizer = make_tokenizer(qwen3_chat_template, end="<|im_end|>")
    tokenizer.save_pretrained("tiny")
    inputs = {"train_dataset": Dataset.from_list([{"prompt": PROMPT}]), "reward_funcs": [letters]}
    sizes = {"max_steps": 1, "per_device_train_batch_size": 4, "max_completion_length": 900}
    trainer = make_trainer(inputs | tools, **sizes | dict(settings))
    replies = iter(script)

    def generate(input_ids, **_):
        tokens = tokenizer.encode(next(replies) + tokenizer.eos_token, add_special_tokens=False)
        return torch.cat([input_ids, torch.tensor([tokens] * len(input_ids))], 1)

    monkeypatch.setattr(trainer.model, "generate", generate)
    rollbook.track(trainer, "agent", mlflow=False)
    trainer.train()
    return trainer, next(show_run("agent").episodes())


def stored_calls():
    columns = "turn, position, name, arguments, result, is_error"
    rows = rollbook.query(f"SELECT DISTINCT {columns} FROM tool_calls ORDER BY turn, position")
    return [
        (row["turn"], row["name"], json.loads(row["arguments"]), row["result"], row["is_error"])
        for row in rows
    ]


def test_each_turn_has_its_calls_their_results_and_only_the_models_tokens(monkeypatch):
    script = [call("double", 8) + call("halve", 3), "Again." + call("halve", 8), "It is 4."]
    trainer, episode = train(script, monkeypatch, tools=[double, halve])

    turns = episode.turns
    assert [turn.completion for turn in turns] == ["", "Again.", "It is 4."]
    assert [turn.finish_reason for turn in turns] == ["tool_calls", "tool_calls", "stop"]
    assert [turn.output_tokens for turn in turns] == [len(text) + 1 for text in script]
    assert logged(trainer, "completions/mean_length") == {1: sum(t.output_tokens for t in turns)}
    assert turns[0].messages == PROMPT
    assert turns[1].input_tokens > turns[0].input_tokens + turns[0].output_tokens
    assert episode.status == "ok"
    assert stored_calls() == [
        (0, "double", {"number": 8}, "16", False),  # TRL gave this result second
        (0, "halve", {"number": 3}, "{'error': 'it is odd'}", True),
        (1, "halve", {"number": 8}, "4", False),
    ]
    assert logged(trainer, "tools/failure_frequency") == {1: pytest.approx(1 / 3)}


def test_an_environments_methods_are_tools_and_a_loop_that_is_cut_off_is_truncated(monkeypatch):
    script, limit = [call("halve", 8), call("halve", 4)], {"max_tool_calling_iterations": 1}
    _, episode = train(script, monkeypatch, limit, environment_factory=Halver)

    assert episode.turns[0].messages[-1]["content"] == "Halve 8. Now."
    assert episode.status == "truncated"
    assert stored_calls() == [
        (0, "halve", {"number": 8}, "4", False),
        (1, "halve", {"number": 4}, None, None),
    ]
