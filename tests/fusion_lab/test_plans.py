import json

import pytest
from hypothesis import given
from hypothesis import strategies as st

from fusion_lab.llm_agent import parse_action_plan
from fusion_lab.models import StellaratorAction
from fusion_lab.prompts import read_plan

RUN = {"intent": "run", "parameter": "elongation", "direction": "decrease", "magnitude": "large"}
SUBMIT = {"intent": "submit"}
PLAN = json.dumps([RUN, SUBMIT], indent=2)


@pytest.mark.parametrize(
    "text",
    [
        PLAN,
        f"```json\n{PLAN}\n```",
        f"Let me think [carefully] about it's \"best [guess. \n{PLAN}\nThat [should] do.",
        f"[my plan: {PLAN}]",
        f'{{"actions": {PLAN}}}',
        "\ufeff" + PLAN.replace("\n", "\r\n"),
        "[" * 5000 + " no: " + PLAN,
        f"<think>{json.dumps([SUBMIT])}? No.</think>{PLAN}",
    ],
    ids=range(8),
)
def test_a_plan_is_found_anywhere_in_the_text(text):
    assert parse_action_plan(text) == [StellaratorAction(**RUN), StellaratorAction(**SUBMIT)]


@pytest.mark.parametrize(
    ("items", "expected"),
    [
        ([RUN] * 8, [RUN] * 6),
        ([RUN] * 8 + [SUBMIT], [RUN] * 5 + [SUBMIT]),
        ([RUN] * 5 + [SUBMIT], [RUN] * 5 + [SUBMIT]),
        ([RUN, SUBMIT, RUN], [RUN, SUBMIT]),
        ([RUN, 7, {"intent": "fly"}, RUN], [RUN, RUN]),
        ([{k: v for k, v in RUN.items() if k != "magnitude"}], [RUN | {"magnitude": "small"}]),
        ([SUBMIT | {"parameter": "nonsense", "why": "done"}], [SUBMIT]),
    ],
)
def test_what_is_kept_of_a_plan(items, expected):
    assert read_plan(json.dumps(items)).actions == expected


def test_each_dropped_item_is_explained():
    items = [
        "go",
        {},
        RUN | {"parameter": "beta"},
        RUN | {"direction": None},
        RUN | {"magnitude": 3},
    ]
    plan = read_plan(json.dumps(items))
    assert plan.actions == []
    assert [problem.partition(": use ")[0] for problem in plan.problems] == [
        'item 1 is "go", not an object',
        "item 2 has no intent",
        'item 3 has the parameter "beta"',
        "item 4 has no direction",
        "item 5 has the magnitude 3",
    ]
    assert "'increase' or 'decrease'" in plan.problems[3]


junk = st.recursive(st.none() | st.integers() | st.text(max_size=5), st.lists, max_leaves=3)
items = st.fixed_dictionaries(
    {}, optional={key: st.just(value) | junk for key, value in RUN.items()}
)


@given(st.lists(items | st.just(RUN) | st.just(SUBMIT) | junk, max_size=12))
def test_any_list_gives_a_legal_plan(anything):
    actions = parse_action_plan(json.dumps(anything))
    assert len(actions) <= 6
    assert all(action.move for action in actions[:-1])
    assert any(action.intent == "submit" for action in actions) == (SUBMIT in anything)
