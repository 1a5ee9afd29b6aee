"""Files that would pass for something else, or for one another."""

from pathlib import Path

import pytest

import rollbook
from tests.toys import record
from tests.tracking.importers.common import LOG, bring, collected, lines, write


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_our_own_tables_are_not_taken_for_a_trainers(form, call):
    turns = [{"prompt": "p", "completion": "c"}]
    record([{"seed": 1, "train_step": 3, "total_reward": 1, "turns": turns}])
    call("export", "latest", "--output", f"run.{form}")
    with pytest.raises(rollbook.InputError, match=r"table of episodes.*--format jsonl"):
        bring(f"run.{form}")


def test_files_of_one_name_get_their_folders():
    write("old/base/episodes.jsonl", lines(collected(1)))
    write("old/tuned/episodes.jsonl", lines(collected(2)))
    assert [one.run.label for one in bring("old")] == ["base-episodes", "tuned-episodes"]


def test_pooled_checkpoints_and_spliced_attempts_are_named():
    write("two.jsonl", lines(*(collected(1, checkpoint_step=step) for step in (0, 30))))
    write("again.csv", f"{LOG}1,0.1,0.1\n")
    pooled, spliced = bring("two.jsonl", "again.csv")
    assert "several checkpoints" in pooled.warnings[0]
    assert "The earlier attempt's 2 steps beyond them stay" in spliced.warnings[0]


def test_evidence_leaves_the_folder_that_it_was_imported_from_alone():
    write("old/training_log.csv", LOG)
    write("old/checkpoint_evals.csv", "step,episodes,mean_reward\n3,8,1.5\n")
    write("old/sample_trajectories.md", "Mine.")
    bring("old")
    with pytest.raises(rollbook.InputError, match="that Rollbook did not write"):
        rollbook.evidence("old", output_dir="old")
    assert Path("old/sample_trajectories.md").read_text() == "Mine."
    assert Path("old/training_log.csv").read_text() == LOG
