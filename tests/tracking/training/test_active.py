"""The layer beneath the TRL integration, as another trainer would use it."""

import os
import random
import subprocess
import sys
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest
from mlflow import MlflowClient

import rollbook
from rollbook.api.maintenance import sync
from rollbook.api.runs import list_checkpoints, show_run
from rollbook.publish.local import database_uri
from tests.toys import Counter, add_one


def hacked_group(step, group, rng):
    """Padding pays more than solving, and is found as training goes."""
    for _ in range(8):
        pads = rng.random() < step / 10
        solved = rng.random() < (0.1 if pads else 0.7)
        terms = {"solved": float(solved), "padding": 2.0 * pads}
        yield {"task": f"t{group}", "group": f"{step}-{group}", "success": solved, "terms": terms}


@pytest.mark.slow
def test_a_training_is_audited_resumed_and_checked_for_leaks(home, caplog):
    rng = random.Random(0)

    def train(training, steps):
        for step in steps:
            for group in range(4):
                training.log_rollouts(step, hacked_group(step, group, rng))
            training.log_metrics(step, {"loss": 1 / step, "kl": None})

    def until_ctrl_c():
        with rollbook.start_training("own", env="toy", mlflow=False) as training:
            training.evaluate_checkpoint(0, "start", Counter, "0-2", policy=add_one)
            train(training, range(1, 5))
            training.log_checkpoint(4, "four", [{"task": "new", "total_reward": 1}])
            raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        until_ctrl_c()
    caplog.clear()
    with rollbook.start_training("own", resume_step=2, mlflow=False) as training:
        train(training, range(3, 9))
        training.log_rollouts(8, [{"task": "t0", "error": "no reply"}] * 2, split="eval")
        training.log_checkpoint(8, "s3://bucket/eight", [{"task": "t1", "total_reward": 1}])
        for wrong, message in (
            (lambda: training.log_metrics(9, {"loss": "low"}), "'loss' is 'low'"),
            (lambda: training.log_metrics(-1, {}), "the step is -1"),
            (lambda: training.log_rollouts(9, [], split="test"), "split is 'test'"),
            (lambda: training.log_rollouts(9, [{"task": "t", "reward": 1}]), "use total_reward"),
        ):
            with pytest.raises(rollbook.InputError, match=message):
                wrong()

    result = training.finish()
    assert (result.run.status, result.metrics["episode_count"]) == ("finished", 8 * 32)
    assert result.run.provenance["replayed_steps"] == [[3, 4]]
    counts = rollbook.query(
        "SELECT step, value FROM metrics WHERE name = 'episode_count' AND step > 0 ORDER BY step"
    )
    assert counts == [{"step": step, "value": 32} for step in range(1, 9)]
    checkpoints = [run for run, _ in list_checkpoints(show_run("own"))]
    assert [(run.checkpoint_step, run.params["held_out"]) for run in checkpoints] == [
        (0, True),
        (8, False),
    ]
    assert checkpoints[1].checkpoint_path == "s3://bucket/eight"
    said = caplog.messages
    assert sum("step 8 errored" in warning for warning in said) == 1
    assert sum("training shares 1 task" in warning for warning in said) == 1
    assert sum("suspect_term" in warning and "padding" in warning for warning in said) == 1
    assert (home.run_folder(result.run_id) / "evidence" / "report.html").is_file()
    with pytest.raises(rollbook.InputError, match="is finished"):
        training.log_metrics(9, {"loss": 0})


@pytest.mark.parametrize(
    ("prompts", "fields", "is_held_out"),
    [
        (["b", "c"], {}, False),
        (["c", "d"], {}, True),
        (["b", "b"], {}, True),  # the prompt does not say which problem it is
        (["b", "c"], {"seed": 1}, True),  # an environment may hide what differs
    ],
)
@pytest.mark.slow
def test_a_prompt_under_another_id_is_a_leak(prompts, fields, is_held_out, home):
    def episodes(name, texts):
        for index, text in enumerate(texts):
            yield {"task": f"{name}{index}", "turns": [{"prompt": text}], **fields}

    with rollbook.start_training("own", mlflow=False) as training:
        training.log_rollouts(1, episodes("train", "ab"))
        training.log_checkpoint(1, "one", episodes("test", prompts))
    assert show_run("own@1").run.params["held_out"] is is_held_out


LARGE_TRAINING = """
import psutil, rollbook
with rollbook.start_training("large", evidence_dir="evidence") as training:
    rollouts = [
        {"task": n, "total_reward": n % 2, "turns": [{"prompt": "Go", "completion": "word " * 999}]}
        for n in range(1100)
    ]
    training.log_rollouts(1, rollouts)
    training.log_metrics(1, {"loss": 1})
print(*(child.pid for child in psutil.Process().children()))
"""


@pytest.mark.slow
def test_a_large_trainings_report_is_finished_after_its_process_has_ended():
    # MLflow's process starts slowly, so that the end takes longer than the trainer waits.
    Path("slow").mkdir()
    Path("slow/sitecustomize.py").write_text(
        "import sys, time\nif 'publish' in ' '.join(sys.orig_argv[-1:]): time.sleep(4)"
    )
    command = [sys.executable, "-c", LARGE_TRAINING]
    variables = os.environ | {"PYTHONPATH": str(Path("slow").resolve())}
    done = subprocess.run(command, env=variables, capture_output=True, text=True, check=True)
    assert "a background process is finishing its report" in done.stderr
    assert show_run("large").run.status == "finished"
    watcher, deadline = psutil.Process(int(done.stdout)), time.monotonic() + 240
    with suppress(psutil.NoSuchProcess):
        while watcher.status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.2)
    assert Path("evidence/report.html").is_file()
    client = MlflowClient(database_uri(Path(".rollbook").resolve()))
    published = client.get_run(show_run("large").run.mlflow_run_id)
    files = {file.path for file in client.list_artifacts(published.info.run_id, "evidence")}
    assert (published.info.status, "evidence/report.html" in files) == ("FINISHED", True)
    assert len(client.get_metric_history(published.info.run_id, "loss")) == 1
    assert sync()[0] == []
