"""Write first-release.jsonl.gz: run this file where Rollbook's first release is installed."""

import gzip
import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

HERE = Path(__file__).resolve().parent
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
        "log.csv": "step,loss\n1,0.5\n2,nan",
        "evidence/training_log.csv": "step,loss\n1,2\n2,1",
        "evidence/pre_eval.jsonl": '{"seed": 1, "total_reward": 1, "cumulative_reward": 1}',
    }
    (folder / "evidence").mkdir()
    for name, text in texts.items():
        (folder / name).write_text(text + "\n")


def rollbook(*arguments):
    command = [Path(sys.executable).with_name("rollbook"), *arguments]
    return subprocess.run(command, check=True, stdout=subprocess.PIPE, text=True).stdout


if __name__ == "__main__":
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        write_sources(Path("sources"))
        exported = ""
        for run in json.loads(rollbook("import", "sources", "--no-mlflow", "--json"))["runs"]:
            if not run["parent_run_id"]:
                rollbook("export", run["run_id"], "--output", f"{run['run_id']}.jsonl")
                exported += Path(f"{run['run_id']}.jsonl").read_text().replace(scratch, "")
    (HERE / "first-release.jsonl.gz").write_bytes(gzip.compress(exported.encode(), mtime=0))
