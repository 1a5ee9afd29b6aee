import json
import subprocess
import sys

import pytest

from collider_lab import ColliderEnvironment, physics
from collider_lab.actions import FIELDS
from collider_lab.lab import TURNS
from rollbook import InputError
from tests.collider_lab.experiments import (
    FIT,
    NO_PARTICLE,
    SCAN,
    SPIN,
    beam,
    collect,
    roll_out,
    script,
    select,
)
from tests.conftest import ROOT

SUMMARY = {
    *("step_index", "selected_channel", "selected_beam_energy", "n_candidates"),
    *("best_significance", "budget_remaining_musd", "luminosity_remaining_fb"),
}
READY = [beam(), select("dijet")]
GARBAGE = [
    *(None, True, "", "x" * 100_000, [], [13], {"a": 1}),
    *(float("nan"), float("inf"), 1e308, 10**400, -1, -1e308),
]


def record_of(episode):
    return episode.model_dump(exclude={"turns": {"__all__": {"latency_s"}}})


def test_steps_keep_what_the_collector_files_need():
    episode = roll_out("heuristic", 0, "light", "easy")
    for index, step in enumerate(episode.steps):
        assert step.observation.keys() >= SUMMARY
        assert step.observation["step_index"] == index
        assert step.action["action_type"] in FIELDS
        assert step.info["rule_violations"] == []
        assert 0 < len(step.info["note"]) < 80
    assert episode.steps[0].observation["selected_beam_energy"] is None
    assert [step.done for step in episode.steps].index(True) == len(episode.steps) - 1
    json.dumps(record_of(episode), allow_nan=False)


@pytest.mark.parametrize("seed", range(6))
def test_leaving_the_scenario_out_is_naming_the_one_that_the_seed_picks(seed):
    unnamed = roll_out("heuristic", seed)
    assert record_of(unnamed) == record_of(roll_out("heuristic", seed, unnamed.scenario, "medium"))


def test_an_instance_can_be_reused():
    env = ColliderEnvironment()

    def run():
        return [env.reset(3), *map(env.step, [*READY, collect(60), SCAN, NO_PARTICLE])]

    assert run() == run()
    with pytest.raises(RuntimeError, match="over"):
        env.step(SCAN)


@pytest.mark.parametrize("options", [{"scenario": "medium"}, {"difficulty": "light"}])
def test_unknown_settings_are_refused(options):
    with pytest.raises(InputError, match="there is no"):
        ColliderEnvironment().reset(0, **options)


def test_the_opening_is_the_same_for_every_task():
    openings = {
        roll_out(script(NO_PARTICLE), seed, scenario, difficulty).turns[0].prompt
        for seed in range(3)
        for scenario in ColliderEnvironment.scenarios
        for difficulty in ColliderEnvironment.difficulties
    }
    assert len(openings) == 1


def test_truth_reaches_the_policy_only_through_the_counts(monkeypatch):
    """None of these can leave a trace in dijets at 7 TeV, so all must look alike to the end."""
    hidden = [None, physics.Particle(200, "dimuon", 1, 50), physics.Particle(900, "dijet", 2, 70)]
    guess = {"action_type": "submit_claim", "mass_gev": 900, "channel": "dijet", "spin": 2}
    moves = [beam(7), select("dijet"), *[collect(10), SCAN, FIT, SPIN] * 4, guess]
    seen, truths = [], []
    for particle in hidden:
        monkeypatch.setattr(physics, "draw_particle", lambda *_, particle=particle: particle)
        env = ColliderEnvironment()
        start = env.reset(0, "heavy")
        observations = [start.observation, *(env.step(move).observation for move in moves)]
        seen.append([(each, env.describe(each)) for each in observations])
        truths.append(start.truth["mass_gev"])
    assert truths == [None, 200, 900]
    assert seen[0] == seen[1] == seen[2]
    assert any("spin_probabilities" in each["report"] for each, _ in seen[0])
    assert not any(word in str(seen) for word in ("heavy", "medium"))


@pytest.mark.parametrize(
    ("moves", "rule"),
    [
        ([collect(10)], "no_beam"),
        ([beam(), collect(10)], "no_channel"),
        ([*READY, collect(1e-300)], "run_too_short"),
        ([beam(7), select("dijet"), collect(101)], "not_enough_luminosity"),
        ([*READY, collect(95)], "not_enough_money"),
        ([SCAN], "no_data"),
        ([*READY, collect(10), select("dimuon"), FIT], "no_data"),
        ([*READY, collect(10), FIT], "no_candidate"),
        ([*READY, collect(10), SCAN, SPIN], "no_fit"),
        (["nonsense"], "malformed_action"),
    ],
)
def test_an_action_out_of_order_changes_nothing_and_is_penalised(moves, rule):
    env = ColliderEnvironment()
    before = [env.reset(0), *map(env.step, moves[:-1])][-1].observation
    refused = env.step(moves[-1])
    assert refused.info["rule_violations"] == [rule]
    assert refused.reward < 0
    changed = {key for key in before if before[key] != refused.observation[key]}
    assert changed == {"step_index", "turns_remaining", "report"}
    assert env.describe(refused.observation).startswith("Refused")


@pytest.mark.parametrize(
    ("moves", "steps"),
    [
        ([beam(7), select("dijet"), collect(33.3), collect(33.3), collect(33.4)], 5),
        ([*READY, collect(80), beam(10), collect(15)], 5),
        ([beam()], TURNS),
    ],
    ids=["luminosity", "money", "turns"],
)
def test_running_out_ends_the_episode(moves, steps):
    episode = roll_out(script(*moves))
    assert (len(episode.steps), episode.status) == (steps, "ok")
    assert episode.metadata["verdict"] == "no_claim"


def test_a_fit_takes_the_nearest_candidate_and_new_data_outdates_it():
    env = ColliderEnvironment()
    for seed in range(50):
        env.reset(seed, "null")
        scan = [env.step(move) for move in [*READY, collect(30), SCAN]][-1]
        if len(candidates := scan.observation["report"]["candidates"]) > 1:
            break
    weaker = candidates[1]["mass_gev"]
    fit = env.step(FIT | {"mass_gev": weaker + 1}).observation["report"]["fit"]
    assert fit["mass_gev"] == pytest.approx(weaker, rel=0.03)
    env.step(collect(1))
    assert env.step(SPIN).info["rule_violations"] == ["no_fit"]


@pytest.mark.parametrize("garbage", GARBAGE, ids=lambda value: repr(value)[:10])
def test_garbage_in_any_field_is_unparsed_or_a_violation(garbage):
    good = {"energy_tev": 13, "channel": "dijet", "luminosity_fb": 5, "mass_gev": 300, "spin": 0}
    env = ColliderEnvironment()
    for kind, names in FIELDS.items():
        for name in ["action_type", *names]:
            if (kind, name, garbage) == ("fit_resonance", "mass_gev", None):
                continue  # the one optional field
            action = {"action_type": kind, **good, name: garbage}
            assert env.parse(json.dumps(action)) is None
            env.reset(0)
            assert env.step(action).info["rule_violations"] == ["malformed_action"]
            assert env.label(action) == "(malformed)"


def test_parsing_finds_the_action_in_prose_and_keeps_only_its_fields():
    text = 'Sure: {"action_type": "configure_beam", "energy_tev": 13.0, "fallback": true} Done.'
    assert ColliderEnvironment().parse(text) == beam(13)


def test_an_unparseable_completion_becomes_a_scan_with_no_bonus():
    episode = roll_out(script(*READY, collect(10), "hmm", SCAN, NO_PARTICLE))
    assert [turn.parsed_ok for turn in episode.turns] == [True] * 3 + [False] + [True] * 2
    assert episode.steps[3].action_label == "scan_mass (fallback)"
    assert episode.steps[3].terms == {"unparsed_penalty": -0.04}
    assert "valid JSON" in episode.turns[4].messages[-1]["content"]


def test_importing_does_not_load_scipy():
    code = "import sys, collider_lab; sys.exit('scipy' in sys.modules)"
    subprocess.run([sys.executable, "-c", code], cwd=ROOT, check=True)
