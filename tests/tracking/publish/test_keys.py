from hypothesis import example, given
from hypothesis import strategies as st
from mlflow.utils.validation import path_not_unique, validate_param_and_metric_name

from rollbook.publish.protocol import mlflow_key
from rollbook.text import escape_markdown

names = st.text("a1/._@ :\n\0\ud800奖", min_size=1, max_size=8)


@given(names)
@example("term/")
@example("x" * 300)
def test_mlflow_takes_every_key(name):
    key = mlflow_key(name)
    assert validate_param_and_metric_name(key)
    assert not path_not_unique(key)
    assert len(key) <= 250


@given(st.sets(names))
@example({"pass@1", "pass_1", "pass#1", "x" * 300, "x" * 301})
def test_different_names_stay_different(different):
    assert len(set(map(mlflow_key, different))) == len(different)


def test_ordinary_names_are_unchanged():
    ordinary = ["mean_total_reward", "term/step cost", "term/奖励", "term/v1.2-a"]
    assert list(map(mlflow_key, ordinary)) == ordinary


def test_a_description_has_no_markup_but_ours():
    assert escape_markdown("term_a: 5% (of 3).") == "term_a: 5% (of 3)."
    assert escape_markdown("<b>![_x_](h://y)") == "&#60;b&#62;&#33;&#91;&#95;x&#95;&#93;(h&#58;//y)"
