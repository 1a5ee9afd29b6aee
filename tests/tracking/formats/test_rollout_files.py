"""The files of the rollout commands and of the collector, from the old scripts and Rollbook."""

import json
from datetime import UTC, datetime

import pytest

import rollbook
from rollbook.api.evaluate import replay_plan
from tests.tracking.formats.common import (
    FORMATS,
    Read,
    bring,
    collected,
    episodes_of,
    lines,
    stored_runs,
    write,
)


def reference(name):
    return json.loads((FORMATS / f"{name}.json").read_text())


@pytest.mark.parametrize("kind", ["monitor", "evaluate"])
def test_an_old_file_has_the_metrics_of_its_summary(kind):
    [run] = bring(FORMATS / f"llm_{kind}.json")
    claimed = reference(f"llm_{kind}")["summary"]
    if kind == "evaluate":  # the file counts 1e6 for the design that failed
        assert claimed["mean_final_feasibility"] == 333333.3507
        claimed["mean_final_feasibility"] = (3 * 333333.3507 - 1e6) / 2
    assert {name: run.metrics[name] for name in claimed} == pytest.approx(claimed, abs=1e-4)
    assert len(run.warnings) == (kind == "evaluate")
    assert (run.run.kind, run.run.env, run.run.status) == (kind, "stellarator", "finished")
    assert run.run.created_at == datetime(2026, 3, 8, 14, 15, tzinfo=UTC)
    assert run.run.env_traits.lower_is_better == ["evaluation_failed", "final_feasibility"]


def test_an_old_replay_keeps_its_steps_and_their_terms():
    file = reference("llm_rollout")
    [episode] = Read(FORMATS / "llm_rollout.json").episodes
    assert (episode.total_reward, episode.terminal_reward, episode.success) == (6.1653, 1.812, True)
    assert [step.action for step in episode.steps] == file["actions"]
    assert [step.done for step in episode.steps] == [False, False, False, True]
    for step, traced in zip(episode.steps, file["trace"]["steps"], strict=True):
        assert sum(step.terms.values()) == pytest.approx(traced["reward"], abs=1e-4)
        assert step.info["action_monitor"] == traced["action_monitor"]


def test_a_prompt_file_holds_no_episodes():
    with pytest.raises(rollbook.InputError, match="is a prompt, and contains no episodes"):
        Read(FORMATS / "prompt.json")


def test_a_summary_that_disagrees_is_a_warning_and_a_secret_is_masked():
    file = reference("llm_monitor") | {"note": "mine", "source": "get --api-key hunter2hunter2"}
    file["summary"]["feasible_rate"] = 0.5
    [run] = bring(write("edited.json", json.dumps(file)))
    assert "feasible_rate is 0.5 in the file and 1 from the episodes" in run.warnings[0]
    assert (run.metrics["feasible_rate"], run.run.params["note"]) == (1, "mine")
    assert "hunter2" not in repr(stored_runs())


@pytest.mark.slow
def test_old_and_native_runs_of_the_stellarator_pair_and_our_own_file_reads_back(plan):
    options = dict.fromkeys(["completion_file", "label", "output_dir", "home"])
    native = replay_plan(
        "monitor", action_plan_file=plan, env="stellarator", seeds="0,3", mlflow=False, **options
    )
    [known] = bring(native.file)
    assert (known.run_id, known.is_new) == (native.run_id, False)
    [copy] = bring(native.file, label="copy")
    assert (copy.is_new, copy.warnings) == (True, [])
    assert copy.metrics == pytest.approx(native.metrics)
    assert copy.run.env_traits == native.run.env_traits

    file = reference("llm_rollout")
    file["seed"] = file["trace"]["seed"] = 3
    [old] = bring(write("old.json", json.dumps(file)), label="old")
    [theirs], ours = episodes_of(old), episodes_of(native)[1]
    assert (theirs.task, theirs.scenario) == (ours.task, ours.scenario)
    for their_step, our_step in zip(theirs.steps, ours.steps, strict=True):
        # The file comes from an older solver, so which terms are noise around zero differs.
        for name in their_step.terms | our_step.terms:
            paid = their_step.terms.get(name, 0)
            assert paid == pytest.approx(our_step.terms.get(name, 0), abs=0.02)
    of_two_samples = {"pass_at_1", "pass_at_2", "pass_hat_1", "pass_hat_2"}
    assert old.metrics.keys() | of_two_samples == native.metrics.keys()


def test_our_files_of_the_collider_read_back_and_compare():
    native = rollbook.evaluate(
        "collider", "heuristic", seeds=range(4), output_dir="out", mlflow=False
    )
    rollbook.save_episodes_jsonl(native.episodes(), "episodes.jsonl")
    [saved], [written] = bring("episodes.jsonl"), bring(native.file, label="written")
    assert saved.metrics == pytest.approx(native.metrics)
    for name in ("mean_total_reward", "success_rate", "mass_correct_rate", "parsed_rate"):
        assert written.metrics[name] == pytest.approx(native.metrics[name])
    assert saved.run.env == written.run.env == "collider"
    tasks = [[episode.task for episode in episodes_of(run)] for run in (native, saved, written)]
    assert tasks[0] == tasks[1] == tasks[2]
    assert "0 won, 0 lost, 4 tied." in repr(rollbook.compare(native, "episodes"))
    assert rollbook.audit("episodes").passed == rollbook.audit(native).passed


def test_a_plans_one_turn_stays_one_in_the_collectors_format():
    planned = {"turns": [{"completion": "go", "parsed_ok": True}], "steps": [{"turn": 0}] * 3}
    unparsed = {"turns": [{"completion": "eh", "parsed_ok": False}], "total_reward": 0}
    originals = [rollbook.Episode(seed=0, **fields) for fields in (planned, unparsed)]
    rollbook.save_episodes_jsonl(originals, "file")
    assert [episode.turns for episode in Read("file").episodes] == [e.turns for e in originals]


def test_a_collectors_episode():
    first, again = Read(write("file", lines(collected(7, 2.0, by="me"), collected(7)))).episodes
    assert (first.task, first.sample, again.sample) == ("light/medium/seed-7", 0, 1)
    assert (first.total_reward, first.env_reward, first.terminal_reward) == (2, 3, 0.25)
    assert (first.success, first.truth, first.metadata) == (True, {"mass": 125.5}, {"by": "me"})
    assert first.outcomes == {
        "discovered": True,
        "mass_correct": True,
        "channel_correct": False,
        "spin_correct": None,
    }
    assert [(turn.prompt, turn.parsed_ok) for turn in first.turns] == [
        ("Café?", True),
        ("Café?", False),
    ]
    step = first.steps[1]
    assert (step.turn, step.action_label, step.observation, step.done) == (
        1,
        "scan",
        {"n": 1},
        True,
    )


def test_collectors_episodes_as_they_are_in_the_wild():
    records = [
        {"seed": 1, "cumulative_reward": 4.0},
        {"seed": 2, "trajectory": [{"action": "scan", "reward": 1, "cost": 3}, {"reward": 2}]},
        {"seed": 3, "total_reward": 5, "discovered": "true", "correct_mass": 0, "steps": None},
    ]
    own_total, renamed, flagged = Read(write("file", lines(*records))).episodes
    assert (own_total.total_reward, own_total.env_reward, own_total.success) == (4, 4, None)
    assert (renamed.total_reward, renamed.env_reward, renamed.turns) == (3, None, [])
    assert (renamed.steps[0].action_label, renamed.steps[0].info) == ("scan", {"cost": 3})
    assert repr(flagged.outcomes) == "{'discovered': True, 'mass_correct': False}"
