import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook.rollout import environment
from rollbook.rollout.environment import find_json

PIECES = ["[", "]", "{", "}", '"', ",", ":", "1", "-", ".5", " ", "\n", "\\", "a", "null", '"k":']


def by_trying_every_bracket(text, opener):
    for start, char in enumerate(text):
        if char == opener:
            try:
                return json.JSONDecoder().raw_decode(text, start)[0]
            except ValueError:
                continue
    return None


@settings(max_examples=1500)
@given(st.lists(st.sampled_from(PIECES), max_size=25).map("".join))
@pytest.mark.slow
def test_it_finds_what_the_slow_way_finds(text):
    assert find_json(text, list) == by_trying_every_bracket(text, "[")
    assert find_json(text, dict) == by_trying_every_bracket(text, "{")


values = st.recursive(
    st.none() | st.booleans() | st.integers() | st.floats(-1e300, 1e300) | st.text(),
    lambda inner: st.lists(inner) | st.dictionaries(st.text(), inner),
    max_leaves=10,
)


@given(st.lists(values), st.text().filter(lambda text: "[" not in text), st.text(), st.booleans())
def test_any_list_is_found_among_prose(items, before, after, ascii_only):
    assert find_json(before + json.dumps(items, ensure_ascii=ascii_only) + after, list) == items


@pytest.mark.parametrize(
    "hostile",
    [
        lambda n: "[" * n,
        lambda n: "[" * (n // 2) + "x" + "]" * (n // 2),
        lambda n: '["' * (n // 2),
        lambda n: '[{"a":' * (n // 6),
        lambda n: '["[",' * (n // 5),
        lambda n: '["' + '[\\"' * (n // 3),
    ],
)
def test_the_work_is_linear(hostile, monkeypatch):
    pattern, reads = environment._TOKEN, []

    class Counting:
        def match(self, text, position):
            token = pattern.match(text, position)
            reads.append(len(token[0]) if token else 1)
            return token

    monkeypatch.setattr(environment, "_TOKEN", Counting())
    assert find_json(hostile(30_000), list) is None
    assert sum(reads) <= 3 * 30_000


@pytest.mark.slow
def test_a_megabyte_of_brackets_does_not_hide_a_plan():
    assert find_json("[" * 2**20 + ' so: [{"a": 1}]', list) == [{"a": 1}]


@pytest.mark.parametrize("text", ["[" * 50_000 + "]" * 50_000, f"[{'9' * 5000}] []"], ids="ab")
def test_what_would_overwhelm_the_decoder_is_passed_over(text):
    assert len(json.dumps(find_json(text, list))) <= 128


@pytest.mark.parametrize("constant", ["NaN", "Infinity", "-Infinity"])
@pytest.mark.parametrize("padding", ["", " " * 200], ids=["short", "long"])
def test_what_only_python_takes_for_json_is_passed_over(constant, padding):
    assert find_json(f"[{padding}{constant}] [{padding}1]", list) == [1]
