"""The rollout commands, on the real stellarator."""

import json
import os
import pty
import re
import signal
import subprocess
import termios
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from rollbook import InputError, query
from tests.conftest import ROLLBOOK, ROOT
from tests.fusion_lab.reference import DATA, read_episodes

TOY = ("--env", "tests.toys:Counter", "--no-mlflow")


def reference(name):
    return json.loads((DATA / "formats" / f"{name}.json").read_text())


def key_paths(value, path=""):
    if isinstance(value, dict):
        return {p for k, v in value.items() for p in {f"{path}/{k}", *key_paths(v, f"{path}/{k}")}}
    if isinstance(value, list):
        return {p for item in value for p in key_paths(item, path + "[]")}
    return set()


def written(done):
    return json.loads(Path(done.stdout.splitlines()[0]).read_text())


@pytest.mark.slow
def test_prompt_prints_or_writes_its_file(cli):
    printed = json.loads(cli("prompt", "--seed", 1).stdout)
    assert key_paths(printed) == key_paths(reference("prompt"))
    assert (printed["seed"], printed["budget_remaining"]) == (1, 6)
    assert "aspect_ratio 3.4" in printed["diagnostics_text"]
    assert (
        written(cli("prompt", "--seed", 1, "--output-file", "new/p.json"))["prompt"]
        == (printed["prompt"])
    )
    assert not Path(".rollbook").exists()


@pytest.mark.slow
def test_replay_prefers_the_plan_to_the_completion(cli, plan):
    files = ("--action-plan-file", "plan.json", "--completion-file", "missing.txt")
    done = cli("replay", *files, "--output-dir", "out", "--no-mlflow")
    assert re.fullmatch(r"out/llm_rollout_\d{8}T\d{6}Z\.json", done.stdout.splitlines()[0])
    file, expected = written(done), reference("llm_rollout")
    assert key_paths(file) >= key_paths(expected)
    for key in ("seed", "source", "actions", "parsed_action_count"):
        assert file[key] == expected[key]
    for step, old in zip(file["trace"]["steps"], expected["trace"]["steps"], strict=True):
        assert (step["step"], step["action_monitor"]) == (old["step"], old["action_monitor"])
        assert step["episode_total_reward"] == pytest.approx(old["episode_total_reward"], abs=0.01)
        assert step["reward_breakdown"] == pytest.approx(old["reward_breakdown"], abs=0.01)


@pytest.mark.slow
def test_monitor_prints_each_step(cli, plan):
    done = cli("monitor", "--completion-file", plan, "--seeds", "0, 1,,0", "--no-mlflow")
    file = written(done)
    assert key_paths(file) >= key_paths(reference("llm_monitor"))
    assert [(t["seed"], t["sample"]) for t in file["episodes"]] == [(0, 0), (1, 0), (0, 1)]
    assert (
        "  step 0: run rotational_transform increase medium: reward -0.0662, total -0.0662\n"
        "      fidelity=low score=0.0000 feasibility=0.0507 feasible=no clamped=no no_op=no\n"
        "      step_cost -0.1000, iota_repair_reward +0.0338\n"
    ) in done.stdout


@pytest.mark.slow
def test_many_episodes_print_their_steps_only_when_asked(call, plan):
    command = ("monitor", "--action-plan-file", plan, "--seeds", "0-10", "--no-mlflow")
    assert "step 0:" not in call(*command).stdout
    assert call(*command, "--verbose").stdout.count("step 0:") == 11


@pytest.mark.slow
def test_the_reference_evaluation_gives_the_reference_summary(cli, plan):
    """No plan, a good plan and one that breaks the solver."""
    Path("0").write_text("I cannot tell.")
    Path("1").write_text(plan.read_text())
    Path("2").write_text(json.dumps(read_episodes()[16]["plan"]))
    file = written(cli("evaluate", "--completion-command", "cat $FUSION_LAB_SEED", "--no-mlflow"))
    expected = reference("llm_evaluate")
    for episode, old in zip(file["episodes"], expected["episodes"], strict=True):
        assert key_paths(episode) >= key_paths(old)
        assert episode["actions"] == old["actions"]
    empty, old_empty = (f["episodes"][0]["trace"] for f in (file, expected))
    assert empty["final_reward_breakdown"] == old_empty["final_reward_breakdown"]
    # The newer solver pays 0.3 less for the second episode.
    summary = {name: file["summary"][name] for name in expected["summary"]}
    assert summary == pytest.approx(expected["summary"], abs=0.11)
    assert query("SELECT value FROM metrics WHERE name = 'mean_final_feasibility'") == [
        {"value": pytest.approx((0.0507 + 0.0032) / 2, abs=1e-3)}
    ]


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-be", "utf-32", "cp1252"])
def test_a_plan_file_reads_however_it_was_saved(call, plan, encoding):
    text = f"Here is my “plan”:\n```json\n{plan.read_text()}```\n"
    Path("saved").write_bytes(text.replace("\n", "\r\n").encode(encoding))
    file = written(call("replay", "--action-plan-file", "saved", "--no-mlflow"))
    assert file["actions"] == json.loads(plan.read_text())


def test_a_dropped_item_is_a_warning(call):
    Path("plan").write_text('[{"intent": "jump"}, {"intent": "submit"}]')
    done = call("replay", "--action-plan-file", "plan", "--no-mlflow")
    assert 'item 1 has the intent "jump"' in done.stderr


@pytest.mark.parametrize(
    ("arguments", "words"),
    [
        (["evaluate"], "--completion-command or --policy"),
        (["evaluate", "--policy", "random", "--completion-command", "x"], "either"),
        (["evaluate", "--policy", "random", "--seeds", "1,x"], "--seeds: 'x'"),
        (["evaluate", "--policy", "clever"], "random, heuristic"),
        (["evaluate", "--policy", "no_such:function"], "No module named 'no_such'"),
        (["evaluate", "--policy", "random", "--env", "moon"], "stellarator"),
        (["evaluate", "--policy", "random", "--scenario", "hot"], "frozen or random"),
        (["evaluate", "--policy", "random", "--workers", "0"], "--workers is 0"),
        (["evaluate", "--policy", "random", "--timeout", "nan"], "--timeout"),
        (["evaluate", "--policy", "random", "--samples", "many"], "--samples"),
        (["evaluate", "--policy", "random", "--temperature", "1"], "leave --temperature out"),
        (["evaluate", "--policy", "random", "--label", " "], "--label"),
        (["evaluate", "--policy", "random", "--output-dir", "bad.json/x"], "--output-dir"),
        (["evaluate", "--policy", "random", "--home", "bad.json"], "--home"),
        (["replay"], "--action-plan-file or --completion-file"),
        (["replay", "--completion-file", "gone.txt"], "gone.txt (No such file"),
        (["monitor", "--action-plan-file", "."], "Is a directory"),
        (
            ["monitor", "--action-plan-file", "bad.json"],
            "item 1 is 5, not an object; item 2 has no",
        ),
        (["monitor", "--action-plan-file", "torn.json"], "line 2"),
        (["prompt", "--seed", "-1"], "--seed"),
        (["--no-such-option"], "No such option"),
    ],
)
def test_bad_input_is_one_line_and_leaves_nothing(call, arguments, words):
    Path("bad.json").write_text('[5, {"intent": "run"}]')
    Path("torn.json").write_text('[\n{"intent": "submit"},]')
    done = call(*arguments, code=2)
    assert words in done.stderr
    assert (done.stdout, done.stderr.count("\n")) == ("", 1)
    assert not Path(".rollbook").exists()


@pytest.mark.slow
def test_an_errored_episode_exits_1_and_keeps_the_others(cli, plan):
    command = 'test "$FUSION_LAB_SEED" != 1 && cat plan.json'
    done = cli("evaluate", "--completion-command", command, "--no-mlflow", code=1)
    file = written(done)
    assert "1 of 3 episodes errored" in done.stderr
    assert [episode["trace"]["total_reward"] is None for episode in file["episodes"]] == [0, 1, 0]
    assert file["summary"]["feasible_rate"] == 1


def test_runs_of_one_second_do_not_overwrite_each_other(cli):
    soon = [time.strftime("%Y%m%dT%H%M%SZ", time.gmtime(time.time() + n)) for n in range(300)]
    for stamp in soon:
        Path(f"llm_evaluate_{stamp}.json").write_text("earlier")
    done = cli("evaluate", *TOY, "--policy", "tests.toys:add_one", "--output-dir", ".", "--json")
    assert json.loads(done.stdout)["file"].endswith("Z_2.json")
    assert {Path(f"llm_evaluate_{stamp}.json").read_text() for stamp in soon} == {"earlier"}


@pytest.mark.parametrize("name", ["tracking", "cli", "migrations"])
@pytest.mark.slow
def test_a_users_module_may_have_the_name_of_one_of_our_folders(cli, name):
    Path(f"{name}.py").write_text("def policy(messages): return 'mine'")
    command = ("evaluate", "--env=collider", f"--policy={name}:policy", "--no-mlflow")
    cli(*command, PYTHONPATH="")  # as for a user, without our checkout on the path
    assert query("SELECT DISTINCT completion FROM turns") == [{"completion": "mine"}]


def test_a_users_own_rollbook_module_is_explained(cli):
    Path("rollbook.py").write_text("def policy(messages): return ''")
    assert "rename yours" in cli("evaluate", "--policy", "rollbook:policy", code=2).stderr


def test_a_file_in_the_working_directory_cannot_replace_a_library(cli):
    Path("tqdm.py").write_text("raise SystemExit('the wrong tqdm')")
    Path("mine.py").write_text("def policy(prompt): print('thinking'); return '{\"add\": 9}'")
    done = cli("evaluate", *TOY, "--policy", "mine:policy", "--json")
    assert json.loads(done.stdout)["summary"]["mean_n_steps"] == 1
    assert "thinking" in done.stderr


@pytest.mark.parametrize("stop", [signal.SIGINT, signal.SIGTERM])
@pytest.mark.slow
def test_an_interrupt_keeps_what_finished_and_ends_the_commands(stop):
    command = """[ $ROLLBOOK_SEED = 2 ] && echo $$ > pid && exec sleep 600; echo '{"add": 9}'"""
    process = subprocess.Popen(
        [ROLLBOOK, "evaluate", *TOY, "--completion-command", command],
        env=os.environ | {"PYTHONPATH": str(ROOT)},
        stderr=subprocess.PIPE,
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    )
    for _ in range(1200):
        with suppress(InputError):
            if len(query("SELECT * FROM episodes")) == 2 and Path("pid").exists():
                break
        time.sleep(0.1)
    sleeper = psutil.Process(int(Path("pid").read_text()))
    process.send_signal(stop)
    assert b"Traceback" not in process.communicate(timeout=60)[1]
    assert process.returncode == 130
    assert query("SELECT status FROM runs") == [{"status": "interrupted"}]
    assert len(query("SELECT * FROM episodes")) == 2
    assert not sleeper.is_running() or sleeper.status() == psutil.STATUS_ZOMBIE


@pytest.mark.slow
def test_a_progress_bar_shows_on_a_terminal_only(cli):
    arguments = ["evaluate", *TOY, "--policy", "tests.toys:add_one"]
    assert cli(*arguments).stderr == ""
    ours, theirs = pty.openpty()
    termios.tcsetwinsize(theirs, (24, 80))
    variables = os.environ | {"PYTHONPATH": str(ROOT)}
    subprocess.run([ROLLBOOK, *arguments], stdout=subprocess.DEVNULL, stderr=theirs, env=variables)
    os.close(theirs)
    with open(ours, "rb", buffering=0) as terminal:  # noqa: PTH123
        assert b"0/3" in terminal.read(4096)


def test_a_file_and_its_module_name_one_environment(cli):
    Path("mine.py").write_text("from tests.toys import Counter, add_one")
    cli("evaluate", "--env", "./mine.py:Counter", "--policy", "mine.py:add_one", "--no-mlflow")
    assert query("SELECT env, policy FROM runs") == [
        {"env": "mine:Counter", "policy": "mine:add_one"}
    ]


def test_evaluate_lists_the_lowest_rewards_unless_verbose(call):
    command = ("evaluate", *TOY, "--policy", "tests.toys:add_one", "--seeds", "0-29", "--no-mlflow")
    brief, verbose = call(*command).stdout, call(*command, "--verbose").stdout
    assert (brief.count("seed-"), "The lowest rewards" in brief) == (3, True)
    assert all(f"seed-{seed}" in verbose for seed in range(30))
