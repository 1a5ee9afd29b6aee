"""`import --watch`, with a trainer that acts between its looks."""

import signal
import subprocess
import time
from pathlib import Path

import pytest

import rollbook
from tests.conftest import ROLLBOOK
from tests.tracking.formats.harness_files import (
    harbor_job,
    harbor_trial,
    save,
    verl_lines,
    verl_step,
    verl_validation,
)


def stored():
    found = rollbook.query(
        "SELECT COALESCE(train_step, -1 - r.checkpoint_step) AS at, COUNT(*) AS n, SUM(success) "
        "AS wins FROM episodes JOIN runs r USING (run_id) GROUP BY 1"
    )
    return {row["at"]: (row["n"], row["wins"]) for row in found}


def test_half_written_files_a_restart_and_redone_steps_leave_each_rollout_once(watch, home):
    def half_write():
        save("exp/rollouts/2.jsonl", *verl_lines(2)[:5], end='\n{"input": "cut')

    def check_and_complete():
        assert stored() == {-1: (48, 12), 1: (12, 3)}
        assert rollbook.query("SELECT status FROM runs WHERE kind = 'train'") == [
            {"status": "running"}
        ]
        verl_step(2)

    def log(*steps):
        return lambda: save(
            "exp/log.jsonl", *({"step": n, "data": {"actor/pg_loss": n}} for n in steps)
        )

    first = watch(
        "exp",
        lambda: verl_validation(0, 1),
        lambda: verl_step(1),
        half_write,
        check_and_complete,
        log(1, 2),
    )
    assert stored() == {-1: (48, 12), 1: (12, 3), 2: (12, 3)}
    verl_step(2, wins=2), verl_validation(0, 2)
    second = watch("exp", lambda: verl_step(3), log(3))
    assert second[0].run_id == first[0].run_id
    assert second[0].run.status == "finished"
    assert stored() == {-1: (48, 24), 1: (12, 3), 2: (12, 6), 3: (12, 3)}
    assert len(rollbook.query("SELECT step FROM metrics WHERE name = 'loss'")) == 3
    again = rollbook.import_runs("exp", mlflow=False).runs
    assert [(one.is_new, one.warnings) for one in again] == [(False, [])] * 2
    assert len(rollbook.query("SELECT * FROM runs WHERE kind = 'train'")) == 1


def test_a_folder_that_has_grown_since_its_import_extends_its_run(watch):
    verl_step(1)
    [first] = rollbook.import_runs("exp", mlflow=False).runs
    verl_step(2)
    for dry_run, is_new in ((True, True), (False, True), (False, False)):
        [again] = rollbook.import_runs("exp", mlflow=False, dry_run=dry_run).runs
        assert (again.run_id, again.is_new, again.logged_steps) == (first.run_id, is_new, 2)
        assert again.metrics["episode_count"] == 24
    verl_step(1, wins=2)  # another training in the same folder must not replace this one
    assert rollbook.import_runs("exp", mlflow=False).runs[0].run_id != first.run_id


def test_a_harbor_job_is_followed_until_it_ends(watch):
    (
        harbor_trial("a__1", 1),
        harbor_trial("a__2", 0, is_finished=False),
        harbor_job(finished_at=None),
    )
    acts = (
        lambda: Path("job/a__2/result.json").write_text('{"trial'),
        lambda: harbor_trial("a__2", 0),
    )
    [run] = watch("job", *acts, harbor_job, lambda: pytest.fail("it went on watching"))
    assert (run.metrics["episode_count"], run.metrics["pass_at_2"]) == (2, 1)
    assert rollbook.query("SELECT sample FROM episodes") == [{"sample": 0}, {"sample": 1}]


@pytest.mark.slow
def test_the_command_survives_being_killed():
    def watch_until(steps, stop):
        process = subprocess.Popen(
            [ROLLBOOK, "import", "--watch", "exp"], stderr=subprocess.PIPE, text=True
        )
        for line in process.stderr:
            if f"train/{steps}" in line:
                break
        process.send_signal(stop)
        process.communicate(timeout=200)
        return process.returncode

    for step in range(1, 31):
        verl_step(step)
    watch_until(3, signal.SIGKILL)
    time.sleep(0.2)
    verl_step(31)
    assert watch_until(31, signal.SIGINT) == 0
    assert stored() == dict.fromkeys(range(1, 32), (12, 3))
    [run] = rollbook.query("SELECT status, mlflow_run_id FROM runs")
    assert (run["status"], bool(run["mlflow_run_id"])) == ("finished", True)


def test_success_is_withdrawn_from_the_whole_training_when_acc_turns_out_to_be_no_flag(watch):
    def check_and_go_on():
        assert stored() == {-1: (48, 12), 1: (12, 3)}
        verl_step(2, acc=0.1)

    verl_validation(0, 1), verl_step(1)
    watch("exp", check_and_go_on, lambda: verl_step(3))
    verl_step(4)
    again = rollbook.import_runs("exp", mlflow=False).runs
    at_once = rollbook.import_runs("exp", mlflow=False, label="at once").runs
    assert [one.metrics.get("success_rate") for one in (*again, *at_once)] == [None] * 4
    assert {wins for _, wins in stored().values()} == {None}
    assert not rollbook.query(
        "SELECT * FROM metrics WHERE name LIKE '%success_rate' AND value >= 0"
    )


def test_a_users_success_rule_holds_for_the_parts_that_come_later():
    verl_step(1, length=5)
    rollbook.import_runs("exp", mlflow=False)
    rollbook.rescore("exp", success="length>=7", mlflow=False)
    verl_step(2, length=9)
    rollbook.import_runs("exp", mlflow=False)
    assert stored() == {1: (12, 0), 2: (12, 12)}


def test_a_killed_trial_is_stored_when_its_job_ends(watch):
    harbor_trial("a__1", 1), harbor_trial("b__1", 1, is_finished=False), harbor_job(trials=2)
    [run] = watch("job")
    assert (run.metrics["episode_count"], run.metrics["error_episode_count"]) == (2, 1)
