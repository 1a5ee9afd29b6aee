"""A draft in a model's reasoning is never taken for its answer, whoever produced the text."""

from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

import rollbook
from rollbook.records.reasoning import THINK_TAGS, USUAL_TAGS, leading_reasoning, strip_reasoning
from tests.toys import Counter

DRAFT, FINAL = '[{"add": 7}]', '[{"add": 1}]'
PIECES = st.lists(st.sampled_from(["<think>", "</think>", " ", "\n", "a", "[0]", "<", "think>"]))


def raw_completion(episode, index):
    """A turn's completion as the model wrote it, rebuilt from what is stored."""
    turn = episode.turns[index]
    if turn.reasoning is None:
        return turn.completion
    opening, closing = episode.metadata.get(THINK_TAGS, {}).get(str(index), USUAL_TAGS)
    return f"{opening}{turn.reasoning}{closing}{turn.completion}"


@pytest.mark.parametrize(
    ("text", "answer"),
    [
        (" [1]\n", " [1]\n"),
        ("<think>[0]? no</think>[1]", "[1]"),
        ("[0]? no\n</think>\n\n[1]", "[1]"),
        ("[0]</think>[2]</think>[1]", "[1]"),
        ("<think>a<think>b</think>[0]</think>[1]", "[1]"),
        ("a<think>b</think>[0]</think>[1]", "[1]"),
        ("<think><think>[0]</think>[1]", "[1]"),
        ("<think>[0]</think>[1]<think>[2]</think>!", "[1]!"),
        ("<think>[0], or", ""),
        ("Well. <think>[0], or", "Well. "),
        ("<think>a</think>[1]<think>[0], or", "[1]"),
        ('{"say": "a </think> tag"}', '{"say": "a </think> tag"}'),
        ('<think>a</think>["<think>", "\\"</think>"]', '["<think>", "\\"</think>"]'),
        ('Is it {"a": "0</think>{"a": "1"}', '{"a": "1"}'),
    ],
)
def test_the_answer_is_the_text_outside_the_reasoning(text, answer):
    assert strip_reasoning(text) == answer


@given(PIECES, st.booleans())
def test_reasoning_that_is_stored_apart_can_be_put_back_exactly(pieces, opened):
    text = "".join(pieces)
    answer = strip_reasoning("<think>" * opened + text)
    if reasoning := leading_reasoning(text, answer):
        assert "".join(reasoning) + answer == text
    else:
        assert answer == text or not text.endswith(answer)


@given(
    st.recursive(
        st.just("[0]"),
        lambda inner: st.lists(inner, max_size=3).map(
            lambda s: f"[0]<think>{''.join(s)}</think>[0]"
        ),
    )
)
def test_no_draft_survives_however_blocks_nest(thought):
    assert strip_reasoning(f"<think>{thought}</think>[1]") == "[1]"
    assert strip_reasoning(f"{thought}</think>[1]") == "[1]"
    assert strip_reasoning(f"<think>{thought}".removesuffix("</think>[0]") + "<think>") == ""


@pytest.mark.parametrize("mode", ["turns", "plan"])
@pytest.mark.parametrize("kind", ["function", "command"])
@pytest.mark.parametrize(
    ("text", "actions"),
    [
        (f"<think>{DRAFT}? no</think>{FINAL}", [{"add": 1}]),
        (f"{DRAFT}? no\n</think>\n{FINAL}\n", [{"add": 1}]),
        (f"<think>{DRAFT}, or", None),
    ],
)
@pytest.mark.slow
def test_the_answer_is_parsed_and_the_text_is_stored_word_for_word(kind, mode, text, actions):
    Path("text").write_text(text)
    policy = {"policy": lambda: text} if kind == "function" else {"completion_command": "cat text"}
    result = rollbook.evaluate(Counter, **policy, seeds=0, mode=mode, max_steps=1, mlflow=False)
    (episode,) = result.episodes()
    (turn,) = episode.turns
    assert (turn.completion, turn.reasoning, raw_completion(episode, 0)) == (text, None, text)
    assert ([step.action for step in episode.steps] if turn.parsed_ok else None) == actions


def test_an_environment_may_ask_to_read_the_reasoning():
    class Format(Counter):
        def strip_reasoning(self, completion):
            return completion

        def parse(self, completion):
            return {"add": int(completion.startswith("<think>"))}

    episode = rollbook.collect_episode(env=Format, seed=0, generate_fn=lambda *_: "<think></think>")
    assert episode.success
