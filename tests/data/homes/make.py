"""Saves a home as a released Rollbook wrote it, with what that release read back from it.

Run it with that release installed: python make.py NAME
"""

import json
import os
import subprocess
import sys
import tarfile
import tempfile
from contextlib import chdir
from pathlib import Path

import rollbook

TASK = """
import os, signal
import rollbook

class Echo(rollbook.Environment):
    def reset(self, seed, scenario=None, difficulty=None):
        self.seed = seed
        if os.environ.get("KILL_AT") == str(seed):
            os.kill(os.getpid(), signal.SIGKILL)
        return rollbook.Start(f"Say {seed % 2}")

    def parse(self, completion):
        return completion.strip()

    def step(self, action):
        right = float(action == str(self.seed % 2))
        return rollbook.Transition("", right, {"right": right}, done=True)

def say_one(messages):
    return "1"
"""
SCRIPT = """
import sys
import rollbook, task

def say_zero(messages):
    return "0"

if sys.argv[1:]:
    rollbook.resume("object", say_zero, mlflow=False)
else:
    rollbook.evaluate(task.Echo, say_zero, seeds="0-5", workers=1, label="object", mlflow=False)
"""
CALL = {"id": "c", "type": "function", "function": {"name": "add", "arguments": '{"a": 1}'}}
WITH_TOOL = [
    {"role": "user", "content": "Add"},
    {"role": "assistant", "content": None, "tool_calls": [CALL]},
    {"role": "tool", "tool_call_id": "c", "content": "2"},
]


def command(line, **variables):
    program = [os.environ.get("ROLLBOOK", "rollbook"), *line.split()]
    return subprocess.run(program, env=os.environ | variables, stdout=subprocess.PIPE).stdout


def fill_home():
    Path("task.py").write_text(TASK)
    Path("script.py").write_text(SCRIPT)
    Path("say.sh").write_text("#!/bin/sh\necho 1\n")
    Path("say.sh").chmod(0o755)
    Path("lines.jsonl").write_text('{"task": "é", "total_reward": NaN}\n{"task": "b"}\n')
    evaluate = "evaluate --env task:Echo --seeds 0-5 --workers 1 --no-mlflow"
    for step in (0, 10):
        command(f"{evaluate} --policy task:say_one --label series --checkpoint-step {step}")
    command(f"{evaluate} --policy task:say_one --label function", KILL_AT="4")
    command(f"{evaluate} --completion-command ./say.sh --label command", KILL_AT="4")
    subprocess.run([sys.executable, "script.py"], env=os.environ | {"KILL_AT": "4"})
    command("import lines.jsonl --label imported --no-mlflow")
    with rollbook.start_run("tools", mlflow=False) as run:
        turns = [{"messages": WITH_TOOL[:1]}, {"messages": WITH_TOOL, "completion": "It is 2"}]
        run.log_episode({"task": "t", "turns": turns, "total_reward": 1})
    with rollbook.start_training("training", mlflow=False) as training:
        for step in (1, 2):
            rollouts = [{"task": "t", "group": step, "total_reward": each} for each in (0, step)]
            training.log_rollouts(step, rollouts)
            training.log_metrics(step, {"loss": 1 / step})
        training.log_checkpoint(2, "s3://weights/2", [{"task": "u", "total_reward": 1}])
    if hasattr(rollbook, "annotate"):
        add_conversations()


def add_conversations():
    """What the first release could not store."""
    rules = {"role": "system", "content": "Follow the rules. " * 40}
    image = {"type": "image_url", "image_url": {"url": "data:image/png;base64," + "QUJD" * 500}}
    asked = {"role": "user", "content": [image, {"type": "text", "text": "What is it? \0"}]}
    thought = {"role": "assistant", "content": f"<think>{'Hm. ' * 50}</think>A cat."}
    said = [{"role": ("user", "assistant")[n % 2], "content": f"{n} " * 80} for n in range(8)]
    windows = [[rules, *said[:stop][-3:]] for stop in range(1, 8, 2)]
    turns = [
        {"messages": window, "completion": reply["content"], "latency_s": 0.1}
        | {"prompt": "".join(f"<{one['role']}>{one['content']}" for one in window) + "<think>"}
        for window, reply in zip(windows, said[1::2], strict=True)
    ]
    steps = [{"observation": {"text": one["content"]}, "terms": {"a": 0.1}} for one in said[::2]]
    with rollbook.start_run("chats", tags={"paper": "yes"}, mlflow=False) as run:
        run.log_episode({"task": "image", "messages": [rules, asked, thought], "total_reward": 1})
        run.log_episode({"task": "tool", "messages": [rules, *WITH_TOOL], "total_reward": 0})
        run.log_episode({"task": "window", "turns": turns, "steps": steps, "group": "g"})
    rollbook.annotate("chats", name="cat", regex="cat", mlflow=False)


def read_views():
    names = "episodes episode_details turns steps reward_terms outcomes metrics"
    names += " messages tool_calls episode_stats annotations run_tags"
    return {name: rollbook.query(f"SELECT * FROM {name}") for name in names.split()}


def read_back():
    return {
        run["run_id"]: {
            "summary": json.loads(command(f"show {run['run_id']} --json"))["summary"],
            "export": command(f"export {run['run_id']}").decode(),
        }
        for run in json.loads(command("runs --json"))
    }


if __name__ == "__main__":
    saved = Path(__file__).resolve().with_name(f"{sys.argv[1]}.tar.xz")
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        fill_home()
        Path("expected.json").write_text(json.dumps(read_back()))
        if hasattr(rollbook, "annotate"):
            Path("views.json").write_text(json.dumps(read_views()))
        with tarfile.open(saved, "w:xz") as archive:
            archive.add(".", filter=lambda f: None if f.name.endswith((".png", ".pyc")) else f)
