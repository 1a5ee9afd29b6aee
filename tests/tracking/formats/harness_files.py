"""Small files in the shapes that verl, Harbor and the benchmarks' harnesses write."""

import json
from pathlib import Path


def save(path, *values, end="\n"):
    """One value a line."""
    Path(path).parent.mkdir(parents=True, exist_ok=True)
    Path(path).write_text("\n".join(json.dumps(one, ensure_ascii=False) for one in values) + end)
    return path


def verl_lines(step, wins=1, prompts=range(3), text="So", **extras):
    """Four rollouts a prompt, of which `wins` are right. A group's lines are not adjacent."""
    return [
        {
            "input": f"system\nBe brief.\nuser\nQ{n}\u2028é\nassistant\n",
            "output": f"{text} {sample}",
        }
        | {"gts": str(n), "score": float(sample < wins), "step": step, "acc": sample < wins}
        | extras
        for sample in range(4)
        for n in prompts
    ]


def verl_step(step, folder="exp/rollouts", **options):
    return save(f"{folder}/{step}.jsonl", *verl_lines(step, **options))


def verl_validation(step, wins, folder="exp/val"):
    lines = verl_lines(step, wins, range(100, 112))
    return save(f"{folder}/{step}.jsonl", *(line | {"reward": line["score"]} for line in lines))


def trajectory(**changes):
    call = {"tool_call_id": "c", "function_name": "bash", "arguments": {"command": "ls"}}
    steps = [
        {"source": "user", "message": "Fix it."},
        {"source": "agent", "message": "Looking.", "tool_calls": [call]}
        | {"observation": {"results": [{"content": "a.py"}]}, "metrics": {"prompt_tokens": 5}},
    ]
    totals = {"total_prompt_tokens": 7, "total_cost_usd": 0.5}
    return {
        "schema_version": "ATIF-v1.6",
        "agent": {},
        "steps": steps,
        "final_metrics": totals,
    } | changes


def harbor_trial(name, reward, fault=None, job="job", model="big", is_finished=True):
    folder, task = Path(job, name), name.partition("__")[0]
    agent = {"name": "term", "model_name": f"co/{model}", "kwargs": {"api_key": "hunter2hunter2"}}
    config = {"trial_name": name, "task": {"path": f"tasks/{task}"}, "agent": agent}
    save(folder / "config.json", config)
    save(folder / "agent/trajectory.json", trajectory())
    save(folder / "agent/episode-0/debug.json", {"messages": [{"role": "user", "content": "x"}]})
    result = {
        "trial_name": name,
        "task_name": task,
        "task_checksum": task,
        "config": config,
        "agent_info": {"name": "term", "model_info": {"name": model}},
        "verifier_result": None if reward is None else {"rewards": {"reward": reward}},
        "exception_info": fault and {"exception_type": fault, "exception_message": "no"},
        "started_at": "2026-05-01T10:00:00Z",
    }
    if is_finished:
        save(folder / "result.json", result)


def harbor_job(mean=None, trials=1, job="job", finished_at="2026-05-01T11:00:00"):
    evals = {"term__big__adhoc": {"metrics": [{"mean": mean}]}}
    result = {"n_total_trials": trials, "stats": {"evals": evals}, "finished_at": finished_at}
    save(f"{job}/result.json", result)
