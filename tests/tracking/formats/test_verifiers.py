"""The fields of verifiers' files that are easily misread."""

import json
import lzma

import pytest

from rollbook import InputError
from tests.tracking.formats.common import TOOLS, Read, bring, episodes_of, lines, write

ROW = json.loads((TOOLS / "verifiers-0.3/results.jsonl").read_text().splitlines()[0])
LINE = json.loads((TOOLS / "verifiers/traces.jsonl").read_text().splitlines()[0])
[TRACE] = LINE["traces"]
CALL = {"id": "c", "name": "find", "arguments": '{"city": 1}'}
OPENAI_CALL = {
    "id": "c",
    "type": "function",
    "function": {"name": "find", "arguments": '{"city": 1}'},
}


def read_one(record):
    [episode] = Read(write("file", lines(record))).episodes
    return episode


@pytest.mark.parametrize(
    ("changes", "status", "finish_reason"),
    [
        ({}, "ok", None),
        ({"is_truncated": True}, "truncated", "length"),
        ({"is_truncated": True, "stop_condition": "prompt_too_long"}, "truncated", None),
        ({"stop_condition": "timeout_reached"}, "truncated", None),
    ],
)
def test_a_single_turn_has_its_tokens_and_its_ending(changes, status, finish_reason):
    episode = read_one(ROW | changes)
    [turn] = episode.turns
    assert (episode.status, turn.finish_reason) == (status, finish_reason)
    assert (turn.input_tokens, turn.output_tokens) == (10, 5)


def test_several_turns_can_reach_the_limit_and_do_not_split_their_tokens():
    episode = read_one(ROW | {"completion": ROW["completion"] * 2, "answer": 0})
    assert (episode.status, episode.truth) == ("truncated", 0)
    assert [turn.input_tokens for turn in episode.turns] == [None, None]
    assert episode.metadata["token_usage"] == ROW["token_usage"]
    assert episode.metadata["total_usage"] == {"input_tokens": 10, "output_tokens": 5}


@pytest.mark.parametrize("call", [CALL, json.dumps(CALL), OPENAI_CALL, json.dumps(OPENAI_CALL)])
def test_tool_calls_are_kept_in_openais_shape_also_the_last(call):
    calling = {"role": "assistant", "content": None, "tool_calls": [call]}
    result = {"role": "tool", "tool_call_id": "c", "content": "done"}
    episode = read_one(ROW | {"completion": [calling, result] * 2})
    expected = [calling | {"tool_calls": [OPENAI_CALL]}, result]
    assert episode.turns[1].messages[-2:] == episode.last_messages == expected
    assert [turn.tool_calls for turn in episode.turns] == [[OPENAI_CALL]] * 2


@pytest.mark.parametrize(
    ("answer", "completion", "reasoning"),
    [
        ({"content": "4", "reasoning": "hm"}, "4", "hm"),
        ({"content": "4", "thinking_blocks": [{"thinking": "hm"}, {"data": "gAAA"}]}, "4", "hm"),
        ({"content": [{"type": "thinking", "thinking": "hm"}, {"text": "4"}]}, "4", "hm"),
        ({"content": None, "refusal": "I cannot."}, "I cannot.", None),
    ],
)
def test_reasoning_and_refusals_of_other_providers(answer, completion, reasoning):
    [turn] = read_one(ROW | {"completion": [{"role": "assistant"} | answer]}).turns
    assert (turn.completion, turn.reasoning) == (completion, reasoning)


def test_older_metadata_names_the_run_and_shows_that_rows_are_missing():
    about = {"env": "sums", "model": "m", "num_examples": 2, "rollouts_per_example": 2}
    write("out/metadata.json", json.dumps(about | {"avg_correct": 0.25}))
    write("out/results.jsonl", lines(ROW, ROW | {"error": "Timeout"}))
    [run] = bring("out", dry_run=True)
    [warning] = run.warnings
    assert (run.run.label, run.run.env) == ("sums--m", "sums")
    assert "term/correct is 0.25 in the file and 1 from the episodes; " in warning
    assert "episode_count is 4 in the file and 2 from the episodes" in warning


@pytest.mark.parametrize("varying", ["prompt", "answer"])
def test_ids_that_do_not_match_the_examples_are_replaced(varying):
    base = {"prompt": "Guess.", "completion": "a", "answer": "x"}
    rows = [base | {"id": n // 3, varying: f"v{n % 4}", "reward": n % 4} for n in range(12)]
    [run] = bring(write("file", lines(*rows)))
    episodes = episodes_of(run)
    assert len({(one.task, one.total_reward) for one in episodes}) == run.metrics["task_count"] == 4
    assert [(one.sample, one.metadata["example_id"]) for one in episodes] == [
        (n // 4, n // 3) for n in range(12)
    ]
    assert ["ids do not match its prompts" in warning for warning in run.warnings] == [True]


@pytest.mark.parametrize("key", ["example_id", "task"])
def test_ids_with_prompts_of_their_own_are_kept_and_named(key):
    rows = [{key: n // 2, "prompt": f"Q{n}", "completion": "a", "reward": 1} for n in range(4)]
    [run] = bring(write("file", lines(*rows)), dry_run=True)
    assert run.metrics["task_count"] == 2
    assert ["2 task ids have several first prompts" in one for one in run.warnings] == [True]


@pytest.mark.parametrize(
    ("changes", "status"),
    [
        ({"stop_condition": "max_turns"}, "truncated"),
        ({"stop_condition": "compaction_failed"}, "truncated"),
        ({"stop_condition": "agent_timeout", "is_timeout": True}, "truncated"),
        ({"calls": [{"finish_reason": "length"}, {"error": {"type": "Busy"}}]}, "truncated"),
        ({"calls": [{"finish_reason": "length"}, {"finish_reason": "stop"}]}, "ok"),
    ],
)
def test_a_trace_is_truncated_by_verifiers_rule(changes, status):
    assert read_one(LINE | {"traces": [TRACE | changes]}).status == status


def test_the_end_of_every_branch_of_a_trace_is_kept():
    asking = {"message": {"role": "user", "content": "Go."}}
    calling = {"role": "assistant", "tool_calls": [CALL]}
    nodes = [asking, {"parent": 0, "sampled": True, "message": calling}]
    nodes += [
        asking,
        {"parent": 2, "sampled": True, "message": {"role": "assistant", "content": "4"}},
    ]
    episode = read_one(LINE | {"traces": [TRACE | {"nodes": nodes}]})
    assert episode.last_messages == [calling | {"tool_calls": [OPENAI_CALL]}]
    assert episode.metadata["calls"] == TRACE["calls"]


def test_a_traces_calls_have_their_cost():
    nodes = [{"message": {"role": "user"}}, {"parent": 0, "sampled": True, "message": {}}]
    trace = TRACE | {"nodes": nodes, "calls": [{"node": 1, "usage": {"cost": 0.5}}]}
    assert read_one(LINE | {"traces": [trace]}).turns[0].cost == 0.5


def test_a_user_who_outlived_the_policy_is_no_success_and_each_agent_is_a_run():
    user = TRACE | {"agent": {"name": "user", "trainable": False}}
    assert read_one(LINE | {"ok": False, "traces": [user]}).status == "error"
    rival = TRACE | {"agent": {"name": "rival"}}
    rival["rewards"] = {"won": 8}
    failed = LINE | {"ok": False, "traces": [user]}
    found = bring(write("file", lines(failed, LINE | {"traces": [TRACE, user, rival]})))
    assert [list(one.run.params["agents"]) for one in found] == [["agent"], ["rival"]]
    assert len({one.run.label for one in found}) == 2
    assert [one.metrics["error_episode_count"] for one in found] == [1, 1]
    assert found[1].metrics["mean_total_reward"] == 4
    other = TRACE | {"agent": {"name": "agent", "config": {"model": "other"}}}
    both = LINE, LINE | {"traces": [other]}
    assert Read(write("models", lines(*both))).runs[1].policy == "other"
    with pytest.raises(InputError, match="a failure that names none"):
        Read(write("unknown", lines(*both, failed)))


def test_compressed_results_in_a_folder_are_found_with_their_metadata():
    for name in ("results.jsonl", "metadata.json"):
        write(f"out/{name}.xz", lzma.compress((TOOLS / "verifiers-0.3" / name).read_bytes()))
    [compressed], [plain] = bring("out"), bring(TOOLS / "verifiers-0.3", home="other")
    assert (compressed.run_id, compressed.run.label) == (plain.run_id, plain.run.label)
