import pytest

import rollbook
from tests.toys import record

OVERFLOW = {"error": "HTTP 400: This model's maximum context length is 4096 tokens."}


def run(label, solved, failed, overflows, others=0, key="success"):
    results = [{key: True}] * solved + [{key: False}] * failed
    results += [OVERFLOW] * overflows + [{"error": "timed out"}] * others
    return record([{"task": task} | result for task, result in enumerate(results)], label)


def test_the_summary_counts_overflows_apart_from_other_errors(home):
    result = run("long", solved=4, failed=1, overflows=3, others=2)
    counts = [result.metrics[name] for name in ("error_episode_count", "context_overflow_count")]
    assert counts == [5, 3]
    assert "5 errored (3 context overflows)" in repr(result)
    assert "With them as failures, the success rate is 0.5000 instead of 0.8000." in repr(result)
    assert "overflow" not in repr(run("short", solved=1, failed=1, overflows=0, others=1))


@pytest.mark.parametrize(("reward", "has_rate"), [(1, True), (2.5, False)])
def test_without_success_only_a_reward_of_0_or_1_can_count_them_as_failures(reward, has_rate):
    text = repr(record([{"task": "a", "total_reward": reward}, {"task": "b"} | OVERFLOW]))
    assert "1 episode overflowed" in text
    assert ("the mean reward is 0.5000 instead of 1.0000" in text) == has_rate


@pytest.mark.parametrize("metric", ["success", "total_reward"])
def test_compare_gives_the_difference_that_overflows_hide(metric):
    old = run("old", solved=20, failed=0, overflows=0, key=metric)
    new = run("new", solved=12, failed=0, overflows=8, key=metric)
    result = rollbook.compare(old, new, metric=metric)
    assert result.candidates[0].deciding.difference == 0
    text = "\n".join(result.warnings)
    assert "new: 8 episodes overflowed" in text
    assert "is 0.6000 instead of 1.0000" in text
    assert f"as failures, {metric} changes by -0.4000 from old to new (95% interval -0." in text
