"""Write earlier-imports.jsonl.gz: run this file where release 3bc011c is installed."""

import gzip
import json
import os
import shutil
import signal
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
COMMAND = (sys.executable, "-c", "from rollbook.cli import main; main()")
FOLDERS = ("inspect", "inspect-agents", "trl", "verifiers", "verifiers-0.3")


def city_lookup(city, reward=1.0):
    """A row of verifiers' results, whose first tool call is neither first nor last in it."""
    call = {"id": "c", "name": "find", "arguments": json.dumps({"from": city, "to": "Rome"})}
    completion = [
        {"role": "assistant", "content": "", "tool_calls": [json.dumps(call)]},
        {"role": "tool", "tool_call_id": "c", "content": "found"},
        {"role": "assistant", "content": "Done."},
    ]
    return {"example_id": 0, "prompt": "Oslo or Bern?", "completion": completion, "reward": reward}


def write_sources(folder):
    for name in FOLDERS:
        shutil.copytree(HERE / name, folder / name)
    shutil.copy(HERE.parent / "formats/llm_evaluate.json", folder)
    texts = {
        "calls.jsonl": json.dumps(city_lookup("Oslo")),
        "plain.jsonl": '{"task": "a", "reward": 1}\n{"task": "b", "reward": 0}',
        "steps.jsonl": "\n".join(
            f'{{"task": "a", "reward": 1, "train_step": {n}}}' for n in (1, 2)
        ),
        "log.csv": "step,loss\n1,0.5\n2,nan",
        "evidence/training_log.csv": "step,loss\n1,2\n2,1",
        "evidence/pre_eval.jsonl": '{"seed": 1, "total_reward": 1, "cumulative_reward": 1}',
    }
    (folder / "evidence").mkdir()
    for name, text in texts.items():
        (folder / name).write_text(text + "\n")


def write_dump(folder, step, score=1):
    """One of verl's dumps, of two rollouts."""
    line = {"input": "user\nQ\nassistant\n", "output": "A", "step": step}
    folder.mkdir(parents=True, exist_ok=True)
    text = "".join(json.dumps(line | {"score": own}) + "\n" for own in (0, score))
    (folder / f"{step}.jsonl").write_text(text)


def write_jobs():
    for folder, step in (("watched/rollouts", 1), ("watched/val", 0), ("grown/rollouts", 2)):
        write_dump(Path(folder), step)


def rollbook(*arguments):
    return subprocess.check_output([*COMMAND, *arguments], text=True)


def watch(folder):
    command = [*COMMAND, "import", "--watch", folder, "--no-mlflow"]
    with subprocess.Popen(command, stderr=subprocess.PIPE, text=True) as process:
        next(line for line in process.stderr if "train/1" in line)
        process.send_signal(signal.SIGINT)
        process.communicate()


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_sources(Path("sources"))
        write_jobs()
        rollbook("import", "sources", "grown", "--no-mlflow")
        watch("watched")
        exported = ""
        for run in json.loads(rollbook("runs", "--json")):
            if not run["parent_run_id"]:
                exported += rollbook("export", run["run_id"]).replace(scratch, "FOLDER")
    (HERE / "earlier-imports.jsonl.gz").write_bytes(gzip.compress(exported.encode(), mtime=0))
