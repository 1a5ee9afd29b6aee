"""The fields of Inspect's logs that are easily misread."""

import json
import warnings
import zipfile

import pytest

from tests.tracking.formats.common import AGENTS, Read, agents_log, bring, episodes_of, write


def by_task(log):
    return {one.task: one for one in Read(write("log", json.dumps(log))).episodes}


def small_log(*samples, **header):
    spec = {"task": "quiz", "model": "m", "config": header.pop("config", {})}
    return {"version": 2, "status": "success", "eval": spec, "samples": samples} | header


def answered(text, usage=None, **fields):
    output = {"choices": [{"message": {"role": "assistant", "content": text}}], "usage": usage}
    asked = [{"role": "user", "content": "Go."}]
    return {"event": "model", "model": "m", "input": asked, "output": output} | fields


def test_a_log_of_agents_has_inspects_results():
    [run] = bring(AGENTS)
    [score] = agents_log()["results"]["scores"]
    assert run.metrics["mean_scored_reward"] == score["metrics"]["accuracy"]["value"]
    assert (run.metrics["non_finite_count"], run.warnings) == (0, [])
    episodes = {one.task: one for one in episodes_of(run)}
    assert (episodes["unscored"].total_reward, episodes["crash"].total_reward) == (None, 0)
    assert "the sandbox is gone" in episodes["crash"].error
    cut = {task for task, one in episodes.items() if one.status == "truncated"}
    assert cut == {"crash", "overflow"}
    [long], [redacted] = episodes["long"].turns, episodes["redacted"].turns
    assert (long.finish_reason, long.input_tokens, long.output_tokens) == ("length", 130, 5)
    assert (redacted.completion, redacted.reasoning) == ("4", "I add them.")


@pytest.mark.parametrize("has_origins", [True, False])
def test_a_solvers_own_calls_are_turns_and_a_graders_and_a_critics_are_not(has_origins):
    log = agents_log()
    for event in (event for sample in log["samples"] for event in sample["events"]):
        if not has_origins:
            event.pop("origin", None)
    assert [(t.messages[0]["content"], t.completion) for t in by_task(log)["direct"].turns] == [
        (part, f"Reply to {part}. " * 8) for part in ("part 1", "part 2")
    ]


def test_tool_calls_are_kept_in_openais_shape_also_the_last():
    episode = by_task(agents_log())["tools"]
    messages = episode.turns[-1].messages + episode.last_messages
    assert [one["role"] for one in messages] == ["user", *["assistant", "tool"] * 2]
    assert [one["tool_calls"][0]["function"] for one in messages[1::2]] == [
        {"name": "add", "arguments": json.dumps({"a": a, "b": 2})} for a in (1, 3)
    ]
    assert [one["content"] for one in messages[2::2]] == ["3", "5"]
    assert [turn.tool_calls for turn in episode.turns] == [m["tool_calls"] for m in messages[1::2]]


def test_a_calls_cost_is_kept_and_an_unpriced_one_has_none():
    events = [answered("a", {"total_cost": 0.25}), answered("b", {"output_tokens": 1})]
    episode = by_task(small_log({"id": 1, "events": events}))["1"]
    assert [turn.cost for turn in episode.turns] == [0.25, None]


def test_the_earliest_log_format_with_a_score_in_the_middle_and_a_failed_call():
    scoring = [{"event": "step", "type": "scorer", "action": side} for side in ("begin", "end")]
    events = [answered("attachment://a"), scoring[0], answered("GRADE: I"), scoring[1]]
    events += [answered("", error="HTTP 500"), answered("second")]
    transcript = {"events": events, "content": {"a": "first"}}
    sample = {"id": 1, "score": {"value": "C"}, "transcript": transcript}
    results = {"scorer": {"name": "match"}, "metrics": {"accuracy": {"value": 1}}}
    episode = by_task(small_log(sample, results=results))["1"]
    assert [turn.completion for turn in episode.turns] == ["first", "second"]
    assert (episode.terms, episode.success) == ({"match": 1}, True)


def test_an_output_that_is_in_no_message_and_a_message_that_no_call_made():
    edited = {"role": "assistant", "content": "The answer is 4."}
    episodes = by_task(
        small_log(
            {"id": "output", "output": answered("4")["output"]},
            {"id": "edited", "messages": [edited], "events": [answered("4", model="other")]},
        )
    )
    assert [[turn.completion for turn in one.turns] for one in episodes.values()] == [["4"]] * 2
    assert episodes["edited"].last_messages == [edited]


@pytest.mark.parametrize(("total", "expected"), [(105, 100), (165, 160), (None, 160)])
def test_cached_tokens_count_once(total, expected):
    usage = {"input_tokens": 100, "input_tokens_cache_read": 60, "output_tokens": 5}
    event = answered("4", usage | {"total_tokens": total})
    assert by_task(small_log({"id": 1, "events": [event]}))["1"].turns[0].input_tokens == expected


def scored(reducer, metric="accuracy", value=1.0):
    metrics = {metric: {"value": value}}
    return {"name": "check", "scorer": "check", "reducer": reducer, "metrics": metrics}


@pytest.mark.parametrize(
    ("scores", "headline", "said"),
    [
        ([scored("max")], None, "accuracy = 1 after reducing each sample's epochs by max"),
        ([scored("mean", value=0.5), scored("max")], None, None),
        ([scored("mean", value=0.5), scored("pass_at_2")], "pass_at_2", "epochs by pass_at_2"),
        ([scored(None, "f1", 0.25)], None, "Inspect reports f1 = 0.25."),
        ([], None, "its score after reducing each sample's epochs by max"),
    ],
)
def test_a_headline_that_is_not_the_mean_is_named(scores, headline, said):
    samples = [{"id": 1, "epoch": n + 1, "scores": {"check": {"value": n}}} for n in (0, 1)]
    results = {"scores": scores, "headline": headline and {"scorer": "check", "reducer": headline}}
    log = small_log(*samples, results=results, config={"epochs": 2, "epochs_reducer": ["max"]})
    [run] = bring(write("log", json.dumps(log)), dry_run=True)
    assert run.metrics["mean_total_reward"] == 0.5
    assert [said in warning for warning in run.warnings] == [True] * bool(said)


def test_invalidated_samples_have_no_score():
    right = {"scores": {"check": {"value": "C"}}, "events": [answered("4")]}
    invalid = {"id": 1, "invalidation": {"author": "me", "reason": "it saw the key"}}
    log = small_log(right | invalid, right | {"id": 2, "invalidation": None}, invalidated=True)
    first, second = Read(write("log", json.dumps(log))).episodes
    assert (first.status, first.total_reward, first.success) == ("error", None, None)
    assert (first.error, first.turns[0].completion) == (
        "the sample was invalidated: it saw the key",
        "4",
    )
    assert (first.metadata["inspect"]["scores"], second.total_reward) == (right["scores"], 1)


@pytest.mark.parametrize("ids", [[1, "1", "2"], ["1", "2", 1]])
def test_a_number_and_its_text_are_two_tasks_in_either_format_and_order(ids):
    samples = [{"id": one, "epoch": 1, "target": repr(one)} for one in ids]
    write("json", json.dumps(small_log(*samples)))
    with zipfile.ZipFile("eval", "w") as archive, warnings.catch_warnings(action="ignore"):
        archive.writestr("header.json", json.dumps(small_log()))
        for sample in [samples[0] | {"target": "replaced by a retry"}, *samples]:
            archive.writestr(f"samples/{sample['id']}_epoch_1.json", json.dumps(sample))
    for read in (Read("json"), Read("eval")):
        tasks = sorted((one.task, one.truth) for one in read.episodes)
        assert tasks == [('"1"', "'1'"), ("1", "1"), ("2", "'2'")]
        assert "differ only in type" in read.warnings[0]
