"""An import adds whole runs, once; an export comes back with nothing lost."""

import gzip
import json
import os
import signal
import subprocess
import sys
from datetime import UTC, datetime
from itertools import count
from pathlib import Path

import pytest
from hypothesis import Phase, given, settings
from hypothesis import strategies as st

import rollbook
from rollbook.api.export import evidence, export_run
from rollbook.records.run import EnvTraits, Metric, Run
from rollbook.runs.writer import RunWriter
from rollbook.settings import Home
from rollbook.store import deletion, runs
from rollbook.store.database import Store
from rollbook.store.deletion import delete_run
from rollbook.store.episodes import add_episodes
from tests.stores import add_run
from tests.tracking import strategies
from tests.tracking.formats.common import (
    LOG,
    LOGGED,
    Read,
    bring,
    collected,
    episodes_of,
    lines,
    log_of,
    stored_runs,
    write,
)

GOOD = lines(collected(1), collected(2, 3.0))


def write_evidence(folder="evidence"):
    """As the old logger leaves it, with the upper middle value for a median."""
    write(f"{folder}/training_log.csv", LOG)
    write(f"{folder}/reward_components.csv", "step,n,mean_cumulative\n1,8,0.5\n3,8,1.5\n")
    write(f"{folder}/checkpoint_evals.csv", "step,episodes,mean_reward\n2,4,0.75\n")
    write(f"{folder}/pre_eval.jsonl", GOOD)
    write(
        f"{folder}/post_eval.jsonl.gz",
        gzip.compress(lines(collected(1, 2), collected(2, 5)).encode()),
    )
    pre = {"n": 2, "mean_reward": 3.0, "median_reward": 4.0, "success_rate": 0.5, "mass_acc": 1.0}
    write(f"{folder}/before_after_metrics.json", json.dumps({"pre": pre, "post": {"n": 3}}))
    write(f"{folder}/training_curve.png", b"\x89PNG\0")
    return folder


def test_importing_again_adds_nothing_unless_under_another_label(home):
    os.utime(write("first.jsonl", GOOD), (0, 1_700_000_000))
    [first] = bring("first.jsonl")
    assert first.run.created_at == datetime.fromtimestamp(1_700_000_000, UTC)
    write("copy.gz", gzip.compress(GOOD.encode("utf-16")))
    for options in ({}, {"label": "first"}):
        [again] = bring("copy.gz", **options)
        assert (again.run, again.is_new, again.metrics) == (first.run, False, first.metrics)
    assert [one.is_new for _ in range(2) for one in bring("copy.gz", label="b")] == [True, False]
    counted = rollbook.query("SELECT label, COUNT(*) FROM episodes GROUP BY label ORDER BY label")
    assert [list(row.values()) for row in counted] == [["b", 2], ["first", 2]]


def test_a_dry_run_gives_the_same_metrics_and_stores_nothing():
    tried = bring(write_evidence(), dry_run=True)
    assert not Path(".rollbook").exists()
    assert [one.as_dict() for one in bring("evidence")] == [one.as_dict() for one in tried]
    assert not any(one.is_new for one in bring("evidence", dry_run=True))


def test_an_evidence_folder_is_one_training_with_its_evaluations():
    training, before, after = bring(write_evidence())
    assert [one.run.name for one in (training, before, after)] == [
        *("evidence", "evidence@0", "evidence@3")
    ]
    assert before.run.parent_run_id == after.run.parent_run_id == training.run_id
    assert (training.run.kind, training.run.env) == ("train", "collider")
    log = log_of(training)
    assert {name: log[name] for name in LOGGED} == LOGGED
    assert log["reward_components/mean_cumulative"] == {1: 0.5, 3: 1.5}
    assert log["checkpoint_evals/mean_reward"] == {2: 0.75}
    assert log["checkpoint/mean_total_reward"] == {0: 2, 3: 3.5}
    median, count = training.warnings
    assert median.endswith("is 4, but the episodes give 3")
    assert count.endswith("episode_count is 3 in the file and 2 from the episodes")


@pytest.mark.slow
def test_evidence_works_on_an_imported_folder_and_its_own_folder_imports():
    first = bring(write_evidence())
    evidence("evidence", output_dir="again")
    written = json.loads(Path("again/before_after_metrics.json").read_text())
    assert (written["pre"]["mean_reward"], written["post"]["mean_reward"]) == (3, 4.5)
    second = bring("again")
    assert [one.metrics for one in second] == [one.metrics for one in first]
    assert (log_of(second[0])["loss"], second[0].warnings) == (LOGGED["loss"], [])


def test_damage_in_one_file_of_an_evidence_folder_keeps_all_of_it_out():
    write(f"{write_evidence()}/pre_eval.jsonl", "{oops\n" + GOOD)
    with pytest.raises(rollbook.InputError, match=r"pre_eval\.jsonl, line 1"):
        bring("evidence")
    assert stored_runs() == []


def test_an_interrupted_import_removes_what_it_wrote(home, monkeypatch):
    calls, add = count(), RunWriter.add

    def interrupted(*arguments):
        ids = add(*arguments)
        if next(calls):
            raise KeyboardInterrupt
        return ids

    monkeypatch.setattr(RunWriter, "add", interrupted)
    monkeypatch.setattr(deletion, "_AT_ONCE", 2)
    with pytest.raises(KeyboardInterrupt):
        bring(write_evidence())
    assert stored_runs() == []


STOPS_HALFWAY = """
import sys
from rollbook.runs.writer import RunWriter
from rollbook.api import imports
RunWriter.finish = lambda *_, **__: print(flush=True) or sys.stdin.read()
imports.import_runs("evidence", mlflow=False)
"""


def test_an_import_that_was_killed_is_done_again_and_a_running_one_is_left_alone():
    write_evidence()
    pipes = {"stdin": subprocess.PIPE, "stdout": subprocess.PIPE}
    with subprocess.Popen([sys.executable, "-c", STOPS_HALFWAY], **pipes) as process:
        process.stdout.readline()
        with pytest.raises(rollbook.InputError, match="another process is importing"):
            bring("evidence")
        process.send_signal(signal.SIGKILL)
    assert [run.status for run in stored_runs()] == ["interrupted"] * 2
    assert [one.metrics["episode_count"] for one in bring("evidence")] == [0, 2, 2]
    assert [run.status for run in stored_runs()] == ["finished"] * 3


def test_plain_lines_keep_unknown_fields():
    records = [
        {"task": 7.0, "run": "mine", "steps": [{"reward": 1, "cost": 2}], "turns": [{"x": 1}]},
        {"prompt": "Add.", "completion": "4", "reward": 0.5, "metadata": {"by": "me"}, "hard": 1},
    ]
    first, second = Read(write("file", lines(*records))).episodes
    assert (first.task, first.steps[0].info) == ("7", {"cost": 2})
    assert first.metadata == {"run": "mine", "turns": [{"x": 1}]}
    assert (second.total_reward, second.turns[0].completion) == (0.5, "4")
    assert second.metadata == {"hard": 1, "by": "me"}


def test_env_names_the_environment_of_a_file_that_does_not():
    [run] = bring(write("latest", lines({"seed": 1, "total_reward": 1})), env="stellarator")
    assert (run.run.label, run.run.env) == ("imported-latest", "stellarator")
    assert run.metrics["feasible_rate"] is None
    assert bring(write("other", GOOD), env="stellarator")[0].run.env == "collider"


def as_json(records):
    """Exact, except that JSON cannot tell a character from its two surrogates side by side."""
    return [json.dumps(record.model_dump(), default=str) for record in records]


NUMBERS = count()
metrics = st.lists(
    st.builds(Metric, strategies.texts, strategies.numbers, st.integers(0, 3)), max_size=3
)
contents = st.tuples(st.lists(strategies.episodes, max_size=3), metrics, strategies.objects)


@pytest.mark.slow
@settings(max_examples=25, phases=[Phase.generate])
@given(
    family=st.lists(contents, min_size=1, max_size=3), text=strategies.texts, packed=st.booleans()
)
def test_an_export_comes_back_with_nothing_lost(family, text, packed):
    originals, number = [], next(NUMBERS)
    with Store(Home.locate("from"), write=True) as store:
        for step, (episodes, logged, params) in enumerate(family):
            run = Run(
                **dict.fromkeys(["env", "env_version", "policy", "error", "checkpoint_path"], text),
                label=f"run {number}{text}",
                kind="evaluate" if step else "train",
                status=["finished", "failed", "interrupted"][(number + step) % 3],
                env_traits=EnvTraits(outcomes={text: "flag"}, closed_tasks=[text]),
                parent_run_id=originals[0].run_id if step else None,
                checkpoint_step=step or None,
                finished_at=datetime.now(UTC),
                params=params,
                provenance=params,
            )
            originals.append(add_run(store, run))
            add_episodes(store, run.run_id, list(enumerate(episodes)))
            runs.log_metrics(store, run.run_id, logged)
    path = "export.jsonl.gz" if packed else "export.jsonl"
    export_run(originals[0].run_id, path, home="from")

    imported = bring(path, home="to")
    stored = {run.run_id: run for run in stored_runs("to")}
    assert as_json([stored[one.run_id] for one in imported]) == as_json(originals)
    for run, (episodes, _, _) in zip(originals, family, strict=True):
        back = episodes_of(run, "to")
        assert as_json(back) == as_json(episodes)
        assert json.dumps(log_of(run, "to")) == json.dumps(log_of(run, "from"))
    assert not any(one.is_new for one in bring(path, home="from"))


def test_exported_checkpoints_nest_again():
    training, _, after = bring(write_evidence())
    export_run("evidence", "all.jsonl")
    export_run("evidence@3", "one.jsonl")

    copies = bring("all.jsonl", label="copy")
    assert [one.run.parent_run_id for one in copies] == [None, *[copies[0].run_id] * 2]
    assert ({one.run.label for one in copies}, len(stored_runs())) == ({"copy"}, 6)
    assert not any(one.is_new for one in bring("all.jsonl", label="copy"))

    with Store(Home.locate(), write=True) as store:
        delete_run(store, after.run_id)
    assert [one.is_new for one in bring("all.jsonl")] == [False, False, True]
    assert log_of(training)["checkpoint/mean_total_reward"] == {0: 2, 3: 3.5}

    [lone] = bring("one.jsonl", home="other")
    [row] = [run for run in stored_runs("other") if run.run_id == lone.run.parent_run_id]
    assert (lone.run_id, row.kind, row.label) == (after.run_id, "checkpoints", "evidence")
    assert [one.is_new for one in bring("all.jsonl", home="other")] == [True] * 3
