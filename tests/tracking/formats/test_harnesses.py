"""verl, Harbor, tau-bench, lm-eval, SWE-bench, and the other shapes of chat."""

import json
from pathlib import Path

import pytest

import rollbook
from tests.tracking.formats.harness_files import (
    harbor_job,
    harbor_trial,
    save,
    trajectory,
    verl_lines,
    verl_step,
    verl_validation,
)

USER, STAMP = {"role": "user", "content": "Hi"}, "2026-01-02T03-04-05.678"


def imported(*paths, **options):
    return rollbook.import_runs(*paths, mlflow=False, **options).runs


def rows(sql):
    return [tuple(row.values()) for row in rollbook.query(sql)]


def calls():
    return rows("SELECT name, result, is_error FROM tool_calls ORDER BY episode_id, position")


def test_a_verl_folder_becomes_a_training_with_groups_and_checkpoints(home):
    for step in (1, 2, 10):
        verl_step(step, wins=min(step, 3))
    verl_validation(0, 1), verl_validation(10, 3)
    logged = [
        {"step": n, "data": {"actor/pg_loss": 0.1, "critic/score/mean": 0.25}} for n in (1, 2)
    ]
    save("exp/exp.jsonl", *logged)
    training, *checkpoints = imported("exp")
    assert (training.run.kind, [one.run.name for one in checkpoints]) == (
        "train",
        ["exp@0", "exp@10"],
    )
    assert "at step 2, critic/score/mean is 0.25" in training.warnings[0]
    assert set(rows("SELECT COUNT(*) FROM episodes WHERE split = 'train' GROUP BY group_id")) == {
        (4,)
    }
    assert rows("SELECT step, value FROM metrics WHERE name = 'reward' ORDER BY 1") == [
        (1, 0.25),
        (2, 0.5),
        (10, 0.75),
    ]
    assert rollbook.compare("exp").candidates[0].deciding.verdict == "better"
    assert rollbook.audit("exp").passed
    assert rollbook.scan("exp").episode_count == 36
    assert rollbook.evidence("exp").held_out
    episode = rollbook.episodes("exp")[0]
    assert [m["role"] for m in episode.messages] == ["system", "user", "assistant"]
    assert episode.turns[0].prompt == verl_lines(1)[0]["input"]
    assert not any(one.is_new for one in imported("exp"))


def test_verl_trainings_side_by_side_each_take_their_own_validations():
    for name, wins in (("a", 1), ("b", 2)):
        (
            verl_step(1, f"rollout_data/{name}", wins=wins),
            verl_validation(0, wins, f"val_data/{name}"),
        )
    found = {
        one.run.name: one.metrics["mean_total_reward"]
        for one in imported("rollout_data", "val_data")
    }
    assert found == {"a": 0.25, "a@0": 0.25, "b": 0.5, "b@0": 0.5}


def test_verls_pieces_padding_tools_and_extras():
    line = {"input": "user\nQ\nassistant\n", "output": "x", "gts": 1, "score": 1, "step": 1}
    tools = 'A<tool_call>{"name": "add", "arguments": {}}</tool_call>'
    tools += "user\n<tool_response>\n2\n</tool_response>\nassistant\nB"
    save(
        "run/1.jsonl",
        line | {"uid": "g_0_0", "score": 0},
        line | {"uid": "g_0_1", "ok": "True", "pred": "7"},
        line | {"uid": "g_1_0", "output": tools},
        line | {"uid": "pad1_0_0", "input": "", "output": ""},
    )
    imported("run")
    first, second = rollbook.episodes("run")
    assert (first.total_reward, len(first.turns), first.outcomes, first.metadata["pred"]) == (
        1,
        2,
        {"ok": True},
        "7",
    )
    assert (second.group, [turn.completion for turn in second.turns]) == ("g", ["A", "B"])
    assert calls() == [("add", "2", None)]


def test_verl_rollouts_with_one_prompt_get_no_group_unless_a_column_names_the_task():
    save("run/1.jsonl", *(verl_lines(1)[0] | {"index": n // 8} for n in range(80)))
    assert "one prompt" in imported("run")[0].warnings[0]
    assert rows("SELECT COUNT(group_id) FROM episodes") == [(0,)]
    assert imported("run", columns={"task": "index"})[0].metrics["task_count"] == 10
    with pytest.raises(rollbook.InputError, match="--column step does not apply"):
        imported("run", columns={"step": "index"})


@pytest.mark.parametrize("claimed", [2 / 3, 0.4], ids=["today", "zeros"])
def test_harbors_mean_comes_out_whether_it_leaves_out_errors_or_counts_them_as_zero(claimed):
    harbor_trial("a__1", 1), harbor_trial("a__2", 0), harbor_trial("b__1", 1, "AgentTimeoutError")
    harbor_trial("c__1", 1, "RateLimitError"), harbor_trial("d__1", 1, is_finished=False)
    harbor_trial("a__3", 1, model="small")
    harbor_job(claimed, trials=7)
    big, small = imported("job")
    assert (big.run.label, small.run.label) == ("term/big", "term/small")
    counts = [big.metrics[f"{name}episode_count"] for name in ("", "error_", "truncated_")]
    assert counts == [5, 2, 1]
    assert big.metrics["mean_scored_reward"] == pytest.approx(2 / 3)
    assert big.metrics["mean_total_reward"] == 0.4
    assert not [warning for warning in big.warnings if "disagrees" in warning]
    assert "6 of its 7 trials" in big.warnings[-1]
    assert (big.metrics["mean_input_tokens"], big.metrics["total_cost"]) == (7, 2.5)
    assert "hunter2" not in json.dumps(rows("SELECT params FROM runs"))
    assert [one.run_id for one in imported("job/result.json")] == [big.run_id, small.run_id]


@pytest.mark.parametrize(
    ("fault", "status"),
    [
        ({"exception_type": "ApiRateLimitError"}, "error"),
        ({"exception_type": "AgentTimeoutError"}, "truncated"),
        ({"exception_type": "NewError", "policy": {"has_valid_reward": False}}, "error"),
        (
            {"exception_type": "ApiError", "policy_override": {"has_valid_reward": True}},
            "truncated",
        ),
    ],
)
def test_a_harbor_steps_exception_is_its_trials_and_steps_keep_their_order(fault, status):
    harbor_trial("a__1", 0)
    Path("job/a__1/agent/trajectory.json").unlink()
    steps = [{"step_name": "write"}, {"step_name": "check", "exception_info": fault}]
    result = json.loads(Path("job/a__1/result.json").read_text())
    save("job/a__1/result.json", result | {"step_results": steps})
    for name in ("write", "check"):
        own = trajectory()
        own["steps"][1] |= {"message": name, "observation": {"results": [{"content": name * 2}]}}
        save(f"job/a__1/steps/{name}/agent/trajectory.json", own)
    [run] = imported("job")
    [episode] = rollbook.episodes(run.run_id)
    assert (episode.status, episode.metadata["exception"]) == (status, fault["exception_type"])
    assert [turn.completion for turn in episode.turns] == ["write", "check"]
    assert {"writewrite", "checkcheck"} <= {message["content"] for message in episode.messages}
    assert run.metrics["total_cost"] == 1


def test_a_killed_harbor_job_has_the_date_of_its_trajectory():
    harbor_trial("a__1", 1, is_finished=False)
    first = {"source": "user", "message": "Fix it.", "timestamp": "2026-05-02T09:00:00Z"}
    save("job/a__1/agent/trajectory.json", trajectory(steps=[first]))
    [killed] = imported("job")
    assert killed.run.created_at.isoformat() == "2026-05-02T09:00:00+00:00"


@pytest.mark.parametrize(
    "reference", ["../secret.json", "https://example.invalid/a", "link.json", "t.json"]
)
def test_a_reference_is_followed_only_within_its_folder(reference):
    save("secret.json", trajectory())
    save("in/t.json", trajectory(continued_trajectory_ref=reference, schema_version="ATIF-v9"))
    Path("in/link.json").symlink_to("../secret.json")
    [run] = imported("in/t.json")
    assert len(calls()) == 1
    assert ["unknown version" in run.warnings[0], "left out" in run.warnings[1]] == [True, True]


def test_a_continuation_adds_only_what_is_new():
    steps = trajectory()["steps"]
    save(
        "more.json", trajectory(steps=[*(s | {"is_copied_context": True} for s in steps), steps[1]])
    )
    imported(save("t.json", trajectory(continued_trajectory_ref="more.json")))
    assert calls() == [("bash", "a.py", None)] * 2


def test_tau_bench_counts_a_crash_as_a_failure_and_reads_calls_written_as_text():
    acts = [
        {"role": "system", "content": "# Retail agent policy"},
        USER,
        {"role": "assistant", "content": 'Action:\n{"name": "find", "arguments": {}}'},
        {"role": "user", "content": "API output: Error: no such user"},
    ]
    won = {
        "task_id": 3,
        "trial": 0,
        "reward": 1.0,
        "traj": acts,
        "info": {"reward_info": {"info": {}}},
    }
    crash = {"task_id": 3, "trial": 1, "reward": 0.0, "traj": [], "info": {"error": "boom"}}
    [run] = imported(save("act-gpt-4o-0.0_range_0--1_user-x-llm_01.json", [won, crash]))
    assert (run.run.label, run.metrics["pass_at_2"], run.metrics["pass_hat_2"]) == ("gpt-4o", 1, 0)
    assert rows("SELECT task, error FROM episodes") == [("retail/3", None), ("retail/3", "boom")]
    assert calls() == [("find", "Error: no such user", 1)]


@pytest.mark.parametrize("is_folder", [False, True])
def test_tau2_counts_only_the_agent(is_folder):
    def call(who):
        usage = {"usage": {"prompt_tokens": 10, "completion_tokens": 2}}
        asked = {"role": who, "tool_calls": [{"id": who, "name": f"{who}_tool", "arguments": {}}]}
        return [asked | usage, {"role": "tool", "id": who, "content": "ok", "requestor": who}]

    messages = [{"role": "assistant", "content": "Hi!"}, *call("user"), *call("assistant")]
    simulations = [
        {
            "task_id": "t",
            "trial": n,
            "duration": 1,
            "termination_reason": ending,
            "messages": messages,
        }
        | {"reward_info": {"reward": reward, "reward_breakdown": {"DB": reward, "COMMUNICATE": 1}}}
        for n, (ending, reward) in enumerate(
            [("user_stop", 1), ("max_steps", 0), ("infrastructure_error", 0)]
        )
    ]
    info = {"agent_info": {"llm": "m", "llm_args": {"api_key": "hunter2hunter2"}}}
    results = {"info": info, "tasks": [{"id": "t"}], "simulation_index": []}
    save("sim/results.json", results | ({} if is_folder else {"simulations": simulations}))
    for n, one in enumerate(simulations * is_folder):
        save(f"sim/simulations/{n}.json", one)
    [run] = imported("sim")
    names = ("mean_total_reward", "error_episode_count", "mean_input_tokens", "mean_COMMUNICATE")
    assert [run.metrics[name] for name in names] == [1 / 3, 1, 10, 1]
    assert calls() == [("assistant_tool", "ok", 0)] * 3
    assert "hunter2" not in str(run.run.params)


def test_lm_eval_merges_filters_and_gives_a_run_for_each_task():
    def line(doc, **fields):
        return {
            "doc_id": doc,
            "doc": {"level": 1},
            "arguments": {"gen_args_0": {"arg_0": f"Q{doc}"}},
        } | fields

    filters = [("strict", doc, 0) for doc in (0, 1)] + [("loose", doc, doc) for doc in (0, 1)]
    save(
        f"samples_my_math_{STAMP}.jsonl",
        *(line(d, resps=[["4"]], filter=f, metrics=["em"], em=v) for f, d, v in filters),
    )
    options = {f"gen_args_{n}": {"arg_1": text, "arg_0": "Q"} for n, text in ((1, "B"), (0, "A"))}
    choice = line(0, arguments=options, resps=[[["-3.5", "False"]], [["-0.5", "True"]]], acc=1.0)
    save(f"samples_quiz_{STAMP}.jsonl", choice)
    scores = {
        "my_math": {"em,strict": 0.5, "em,loose": 0.5},
        "quiz": {"acc,none": 0.2},
        "bare": {"f1,none": 0.7},
    }
    sizes = {
        "n-samples": {"quiz": {"effective": 5}},
        "config": {"model_args": "model=m,api_key=hunter2hunter2"},
    }
    results = save(
        f"results_{STAMP}.json",
        {"results": scores, "configs": {}, "n-shot": {}, "model_name": "m"} | sizes,
    )
    math, quiz, bare = imported(results)
    assert [
        math.metrics[name] for name in ("episode_count", "mean_total_reward", "mean_em/loose")
    ] == [2, None, 0.5]
    said = " ".join(math.warnings)
    assert all(
        part in said
        for part in ("none is the reward", "1 of the 5", "disagrees", "no samples of bare")
    )
    assert rollbook.episodes(quiz.run_id)[0].turns[0].completion == "B"
    assert rows(f"SELECT value FROM metrics WHERE run_id = '{bare.run_id}' AND step = 0") == [
        (0.7,)
    ]
    assert "hunter2" not in str(math.run.params)
    assert [one.run_id for one in imported(".")] == [math.run_id, quiz.run_id, bare.run_id]
    chosen = imported(results, columns={"reward": "em,loose acc"})
    assert [one.metrics["success_rate"] for one in chosen] == [0.5, 1, None]
    grouped = {"results": {"all": {}}, "group_subtasks": {"all": ["my_math", "quiz"]}}
    with pytest.raises(rollbook.InputError, match="only some tasks of all have exactly one metric"):
        imported(save(results, grouped | {"configs": {}, "n-shot": {}}))


@pytest.mark.parametrize("prompt", ["Q", [json.dumps([USER])]], ids=["text", "chat"])
def test_lm_eval_keeps_every_repeat_and_gives_a_groups_own_mean(prompt):
    line = {"arguments": {"gen_args_0": {"arg_0": prompt, "arg_1": {}}}, "resps": [["8", "7", "7"]]}
    save(f"samples_easy_{STAMP}.jsonl", *(line | {"doc_id": n, "acc": 1.0} for n in range(3)))
    save(f"samples_hard_{STAMP}.jsonl", line | {"doc_id": 0, "acc": 0.0})
    results = {"results": {"both": {"acc,none": 0.5}}, "group_subtasks": {"both": ["easy", "hard"]}}
    [run] = imported(save(f"results_{STAMP}.json", results | {"configs": {}, "n-shot": {}}))
    assert "mean_total_reward is 0.5 in the file and 0.75 from the episodes" in run.warnings[0]
    assert [turn.completion for turn in rollbook.episodes(run.run_id)[0].turns] == ["8", "7", "7"]


def mini(name, model="co/m", folder="out"):
    messages = [
        USER,
        {"role": "assistant", "content": "Look.\n```bash\nls\n```"},
        {"role": "user", "content": "<returncode>2</returncode>"},
    ]
    info = {
        "exit_status": "Submitted",
        "model_stats": {"instance_cost": 0.0},
        "config": {"model": {"model_name": model}},
    }
    save(
        f"{folder}/{name}/{name}.traj.json",
        {"info": info, "messages": messages, "trajectory_format": "mini-swe-agent-1"},
    )


def test_swe_bench_divides_by_the_submitted_and_joins_each_report_to_its_own_model():
    mini("a"), mini("b"), mini("a", "co/other", "out2")
    ids = {"resolved_ids": ["a"], "empty_patch_ids": ["c"], "submitted_ids": ["a", "b", "c"]}
    save("reports/co__m.run1.json", ids | {"total_instances": 500})
    tests = {"FAIL_TO_PASS": {"success": ["x"], "failure": ["y"]}}
    report = {"resolved": False, "patch_successfully_applied": True, "tests_status": tests}
    save("reports/logs/run_evaluation/run1/co__m/b/report.json", {"b": report})
    ours, other = imported(".")
    assert [
        ours.metrics[name] for name in ("episode_count", "success_rate", "mean_fail_to_pass")
    ] == [3, 1 / 3, 0.5]
    assert "total_cost" not in ours.metrics
    assert other.metrics["mean_total_reward"] is None
    assert "no SWE-bench report" in other.warnings[0]
    assert calls() == [("bash", "<returncode>2</returncode>", 1)] * 3


def test_swe_bench_refuses_a_folder_of_several_models():
    mini("a"), mini("b", "co/other")
    with pytest.raises(rollbook.InputError, match=r"several models \(co/m.*co/other\)"):
        imported("out")
    assert imported("out", columns={"model": "none"})[0].metrics["episode_count"] == 2
    patches = {n: {"instance_id": n, "model_patch": "x", "model_name_or_path": n} for n in "ab"}
    with pytest.raises(rollbook.InputError, match="several models"):
        imported(save("other/preds.json", patches))


def test_harbor_does_not_guess_among_rewards():
    harbor_trial("a__1", 1)
    file = Path("job/a__1/result.json")
    rewards = {"verifier_result": {"rewards": {"style": 1, "tests": 0}}}
    save(file, json.loads(file.read_text()) | rewards)
    with pytest.raises(rollbook.InputError, match=r"style, tests.*--column reward=NAME"):
        imported("job")
    assert imported("job", columns={"reward": "tests"})[0].metrics["success_rate"] == 0


def test_swe_bench_grades_only_what_it_ran():
    report = {"submitted_ids": list("abcde"), "resolved_ids": ["a"], "unresolved_ids": ["b", "c"]}
    report |= {"infra_failure_ids": ["c"], "failure_reasons": {"c": "disk full"}}
    [run] = imported(save("m.slice.json", report))
    assert rows("SELECT task, total_reward, error FROM episodes ORDER BY task") == [
        *[("a", 1, None), ("b", 0, None), ("c", None, "disk full")],
        *[("d", None, None), ("e", None, None)],
    ]
    assert (run.metrics["success_rate"], "grades 2 instances" in run.warnings[0]) == (1 / 3, True)


def test_swe_agents_function_calls_keep_their_names_and_arguments():
    call = {"id": "c", "function": {"name": "editor", "arguments": '{"path": "a.py"}'}}
    history = [
        USER,
        {"role": "assistant", "content": "Look", "tool_calls": [call]},
        {"role": "tool", "content": "1: pass", "tool_call_ids": ["c"]},
    ]
    steps = [{"action": "view a.py", "observation": "1: pass"}]
    imported(save("a.traj", {"trajectory": steps, "history": history, "info": {}}))
    expected = [("editor", '{"path": "a.py"}', "1: pass")]
    assert rows("SELECT name, arguments, result FROM tool_calls") == expected


def test_swe_agent():
    step = {"thought": "Look", "action": "open a.py", "observation": "1: pass"}
    history = [USER | {"is_demo": True}, USER, {"role": "assistant", "content": "Look"}]
    info = {"exit_status": "submitted (exit_cost)", "model_stats": {"tokens_sent": 9}}
    [run] = imported(save("a.traj", {"trajectory": [step], "history": history, "info": info}))
    assert (run.metrics["truncated_episode_count"], run.metrics["mean_input_tokens"]) == (1, 9)
    assert calls() == [("open", "1: pass", None)]


RESPONSES = [
    {"type": "reasoning", "summary": [{"text": "Hm"}]},
    {"type": "function_call", "call_id": "c", "id": "other", "name": "add", "arguments": "{}"},
    {"type": "function_call_output", "call_id": "c", "output": "2"},
    {"type": "message", "role": "assistant", "content": [{"type": "output_text", "text": "Two"}]},
]
SHAREGPT = [
    ("system", 'Like <tool_call>{"name": "example"}</tool_call>'),
    ("human", "Hi"),
    ("gpt", '<think>Hm</think><tool_call>{"name": "add", "arguments": {}}</tool_call>'),
    ("tool", "<tool_response>\n2\n</tool_response>"),
    ("gpt", "Two"),
]


@pytest.mark.parametrize(
    "line",
    [
        {"input": "Hi", "output": RESPONSES},
        {"responses_create_params": {"input": [USER]}, "response": {"output": RESPONSES}},
        {"conversations": [{"from": who, "value": text} for who, text in SHAREGPT]},
    ],
    ids=["responses", "nemo gym", "sharegpt"],
)
def test_each_shape_of_chat_gives_the_same_conversation(line):
    [run] = imported(
        save("chat.jsonl", line | {"points": 3, "id": "q"}),
        columns={"reward": "points", "task": "id"},
    )
    assert not run.warnings
    assert rows("SELECT task, total_reward FROM episodes") == [("q", 3)]
    assert calls() == [("add", "2", None)]
    said = rows("SELECT role, content FROM messages WHERE role <> 'system' ORDER BY position")
    assert said == [("user", "Hi"), ("assistant", ""), ("tool", "2"), ("assistant", "Two")]


def test_a_filtered_export_is_training_data_without_the_held_out_episodes(call):
    verl_step(1), verl_validation(0, 2)
    imported("exp")
    lines = call("export", "exp", "--format", "chat", "--succeeded").stdout.splitlines()
    assert [json.loads(line)["messages"][-1]["content"] for line in lines] == ["So 0"] * 3
    assert not any("run" in json.loads(line) for line in lines)
