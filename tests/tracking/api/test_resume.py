import functools
import json
import os
import re
import subprocess
import sys
from pathlib import Path

import pytest
from sqlalchemy import select

from rollbook import InputError, compare, evaluate, query
from rollbook.api.evaluate import replay_plan, resume
from rollbook.rollout.fingerprint import fingerprint
from rollbook.rollout.user_code import source_hash
from rollbook.settings import Home
from rollbook.store import tables
from rollbook.store.database import Store
from rollbook.store.runs import find_run, update_run
from tests.conftest import ROLLBOOK
from tests.toys import Counter, add_one, mentions_answer, record

trouble = {}
asked = []


class Moody(Counter):
    def reset(self, seed, scenario=None, difficulty=None):
        asked.append(seed)
        if seed in trouble:
            raise trouble[seed]
        return super().reset(seed)


@pytest.fixture(autouse=True)
def _calm():
    trouble.clear()


def stopped(policy=add_one, env=Moody, **options):
    """A run of seeds 0 to 5 that is interrupted at seed 3."""
    trouble[3] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        evaluate(env, policy, **{"seeds": "0-5", "workers": 1, "mlflow": False, **options})
    trouble.clear()
    asked.clear()


def go_on(*policy, **options):
    return resume("latest", *policy, mlflow=False, **options)


def records(result):
    return [e.model_dump(exclude={"turns": {"__all__": {"latency_s"}}}) for e in result.episodes()]


def test_only_what_is_missing_is_played(home):
    options = {"seeds": "0,0,1-5", "samples": 2, "max_steps": 3, "workers": 1}
    unbroken = evaluate(Moody, add_one, **options, mlflow=False)
    stopped(**options, output_dir="out")
    result = go_on(workers=3)
    assert sorted(asked) == [3, 3, 4, 4, 5, 5]
    assert (records(result), result.metrics) == (records(unbroken), unbroken.metrics)
    assert (result.run.status, result.run.params) == ("finished", unbroken.run.params)
    assert list(Path("out").resolve().iterdir()) == [result.file]


def test_errors_are_retried_only_when_asked(home):
    trouble[1] = OSError("flaky")
    first = evaluate(Moody, add_one, mlflow=False, output_dir="out")
    trouble.clear()
    asked.clear()
    assert (go_on().run, asked) == (first.run, [])
    again = go_on(retry_errors=True)
    assert (asked, again.metrics["error_episode_count"]) == ([1], 0)
    assert query("SELECT count(*) AS n FROM rb_episodes") == [{"n": 4}]
    assert query("SELECT value FROM metrics WHERE name = 'error_episode_count'") == [{"value": 0}]
    [file] = Path("out").iterdir()
    assert json.loads(file.read_text())["summary"]["error_episode_count"] == 0


def test_a_run_that_stops_before_its_first_episode_can_go_on():
    stopped(seeds="3-4")
    trouble[3] = InputError("the key has expired")
    with pytest.raises(InputError, match="expired"):
        go_on()
    trouble.clear()
    assert go_on().metrics["episode_count"] == 2


def test_a_changed_environment_is_refused(monkeypatch):
    stopped()
    with pytest.raises(InputError, match=r"Moody, not tests\.toys:Counter"):
        go_on(env=Counter)
    monkeypatch.setattr(Moody, "version", "2")
    with pytest.raises(InputError, match=r"used version 1 .* this is version 2"):
        go_on()
    assert query("SELECT status FROM runs") == [{"status": "interrupted"}]


def adding(amount, api_key="first-key"):
    calls = 0

    def policy(messages):
        nonlocal calls
        calls += bool(api_key)
        return json.dumps({"add": amount})

    return policy


def test_objects_are_given_again_and_checked(caplog):
    policy = adding(1)
    stopped(policy, Moody())
    assert re.search(r"rollbook\.resume\('\w+', env=\.\.\., policy=\.\.\., mlflow=F", caplog.text)
    with pytest.raises(InputError, match=r"Python object.*env=\.\.\."):
        go_on(policy)
    with pytest.raises(InputError, match=r"Python object.*policy=\.\.\."):
        go_on(env=Moody())
    for other, words in ((adding(2), "code or settings differ"), (add_one, "name is")):
        with pytest.raises(InputError, match=words):
            go_on(other, env=Moody())
    assert go_on(policy, env=Moody()).metrics["success_rate"] == 1


def test_a_fingerprint_follows_code_and_settings_but_not_state_or_keys():
    class Agent:
        def __init__(self, heat, calls=0):
            self.heat, self.calls = heat, calls

        def __call__(self, messages):
            self.calls += 1

    assert fingerprint(adding(1)) == fingerprint(adding(1, "another-key"))
    assert fingerprint(Agent(1)) == fingerprint(Agent(1, calls=9))
    different = [Agent(1), Agent(2), lambda m: "a", lambda m: "b", lambda m, k=1: "b", print]
    different += [functools.partial(adding, amount) for amount in (1, 2)]
    assert len(set(map(fingerprint, different))) == len(different)


def test_a_mended_function_is_taken_only_when_that_is_allowed(monkeypatch, caplog):
    stopped()
    monkeypatch.setattr(add_one, "__code__", (lambda messages: '{"add": 2}').__code__)
    with pytest.raises(InputError, match=r"tests\.toys:add_one had.*--allow-changes"):
        go_on()
    assert (asked, query("SELECT status FROM runs")) == ([], [{"status": "interrupted"}])
    run = go_on(allow_changes=True).run
    [change] = run.provenance["allowed_changes"]
    assert (run.status, change in caplog.text) == ("finished", True)


def test_a_masked_command_is_given_again_and_runs_where_it_began(home, caplog):
    Path("answer").write_text('{"add": 9}')
    stopped(None, completion_command="API_KEY=hunter22 cat answer")
    assert "--completion-command AS_BEFORE" in caplog.text
    assert "hunter22" not in caplog.text + str(query("SELECT * FROM rb_plans"))
    Path("elsewhere").mkdir()
    os.chdir("elsewhere")
    for masked in (None, "API_KEY=*** cat answer"):
        with pytest.raises(InputError, match="give --completion-command again"):
            go_on(completion_command=masked, home=home.path)
    with pytest.raises(InputError, match=r"name is API_KEY=\*\*\* cat other"):
        go_on(completion_command="API_KEY=hunter22 cat other", home=home.path)
    result = go_on(completion_command="API_KEY=replaced cat answer", home=home.path)
    assert (result.metrics["episode_count"], result.metrics["parsed_rate"]) == (6, 1)


@pytest.mark.parametrize(("kind", "seeds"), [("monitor", "0-5"), ("replay", 3)])
def test_a_plan_goes_on_without_its_file(kind, seeds):
    Path("plan.txt").write_text('My plan: [{"add": 1}, {"add": 1}]')
    unset = dict.fromkeys(["completion_file", "label", "output_dir", "home"])
    options = {"action_plan_file": Path("plan.txt"), "env": f"{__name__}:Moody", "workers": 1}
    play = functools.partial(replay_plan, kind, seeds=seeds, mlflow=False, **options, **unset)
    unbroken = play()
    trouble[3] = KeyboardInterrupt()
    with pytest.raises(KeyboardInterrupt):
        play()
    trouble.clear()
    Path("plan.txt").unlink()
    assert records(go_on()) == records(unbroken)


@pytest.mark.parametrize(
    ("fields", "words"),
    [
        ({"kind": "train"}, "resume_from_checkpoint"),
        ({"kind": "log"}, "cannot be resumed"),
        ({"kind": "import"}, "cannot be resumed"),
        ({"checkpoint_step": 5}, "name one checkpoint"),
    ],
)
def test_a_run_without_a_plan_is_explained(fields, words):
    record([{"task": "a"}], **fields)
    with pytest.raises(InputError, match=words):
        resume("run")


def test_resuming_makes_no_home():
    with pytest.raises(InputError, match="there are no runs"):
        go_on()
    assert not Path(".rollbook").exists()


@pytest.mark.parametrize("is_old", [False, True])
def test_an_edited_environment_is_refused(is_old, monkeypatch):
    source = "from tests.tracking.api.test_resume import Moody\nclass Edited(Moody): pass\n"
    Path("edited.py").write_text(source)
    monkeypatch.syspath_prepend(Path.cwd())
    monkeypatch.delitem(sys.modules, "edited", raising=False)
    stopped(env="edited:Edited")
    if is_old:
        as_first_release(source_hash(sys.modules["edited"]))
    Path("edited.py").write_text(f"{source}COST = 5\n")
    with pytest.raises(InputError, match="the code of the environment has changed"):
        go_on()
    Path("edited.py").write_text(source)
    assert go_on().run.status == "finished"


def as_first_release(file_hashes):
    """Make the stored plan one that knows only of each function's own file."""
    with Store(Home.locate(), write=True) as store, store.writing() as connection:
        plan = connection.scalar(select(tables.plans.c.plan))
        del plan["code_hashes"]
        plan |= {"env_fingerprint": file_hashes, "fingerprint": plan["fingerprint"].split()[0]}
        connection.execute(tables.plans.update().values(plan=plan))


def picky(messages):
    assert not trouble
    return "1"


def failed_on_rows(**options):
    trouble[0] = True
    Path("rows.jsonl").write_text('{"prompt": "a", "answer": "1"}\n')
    evaluate(policy=picky, dataset="rows.jsonl", mlflow=False, **options)
    trouble.clear()


def test_an_upgrade_of_a_built_in_reward_does_not_stop_an_older_run():
    failed_on_rows(reward=["exact", mentions_answer])
    as_first_release(f"0123456789abcdef-{source_hash(mentions_answer)}")
    assert go_on(retry_errors=True).metrics["mean_total_reward"] == 2


@pytest.mark.parametrize("other", ["exact", {"exact": mentions_answer}, {"exact": "math"}])
def test_another_reward_is_refused_under_any_name(other):
    failed_on_rows(reward="exact" if isinstance(other, dict) else mentions_answer)
    with pytest.raises(InputError, match=r"reward.*--allow-changes"):
        go_on(retry_errors=True, reward=other)
    mixed = go_on(retry_errors=True, reward=other, allow_changes=True)
    assert mixed.run.status == "finished"
    assert "was changed partway through" in compare(mixed, mixed).headlines[0]


def test_a_command_is_refused_if_its_program_has_changed_but_not_its_log():
    Path("bin").mkdir()
    Path("bin/model.py").write_text("import words\nprint(words.REPLY)")
    Path("bin/words.py").write_text("REPLY = 1")
    stopped(None, completion_command=f"{sys.executable} -S bin/model.py | tee -a log", max_steps=1)
    Path("bin/words.py").write_text("REPLY = 22")
    with pytest.raises(InputError, match="--allow-changes"):
        go_on()
    Path("bin/words.py").write_text("REPLY = 1")
    assert go_on().run.status == "finished"


@pytest.mark.parametrize(
    ("options", "shown"),
    [
        ({"policy": None, "completion_command": "touch ran"}, "'touch ran'"),
        ({}, "'tests.toys:add_one'"),
    ],
)
def test_what_another_user_stored_is_run_only_after_a_confirmation(
    options, shown, call, monkeypatch
):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "someone")
    stopped(max_steps=1, **options)
    Path("ran").unlink(missing_ok=True)
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
    refusal = call("resume", "latest", "--no-mlflow", code=2).stderr
    assert all(words in refusal for words in ("someone", shown, ":Moody'", "--yes"))
    assert (asked, Path("ran").exists()) == ([], False)
    call("resume", "latest", "--no-mlflow", "--yes")
    assert asked == [3, 4, 5]


@pytest.mark.slow
def test_a_terminal_is_asked(monkeypatch):
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "someone")
    command = "test -e up && echo {} # \x1b[2K"
    evaluate("collider", completion_command=command, seeds=0, max_steps=1, mlflow=False)
    Path("up").touch()
    monkeypatch.setenv("MLFLOW_TRACKING_USERNAME", "me")
    for answer, code in ((b"n\n", 1), (b"y\n", 0)):
        keyboard, terminal = os.openpty()
        os.write(keyboard, answer)
        words = [ROLLBOOK, "resume", "latest", "--retry-errors", "--no-mlflow"]
        done = subprocess.run(words, stdin=terminal, capture_output=True, text=True)
        os.close(keyboard), os.close(terminal)
        assert (done.returncode, "Go on?" in done.stderr, "\x1b" in done.stderr) == (
            code,
            True,
            False,
        )
        assert query("SELECT status FROM runs") == [{"status": "failed" if code else "finished"}]


def test_a_run_is_not_sent_to_another_server_for_want_of_a_variable():
    stopped()
    with Store(Home.locate(), write=True) as store:
        asked_a_server = {"policy": "openai:m", "params": {"base_url": "http://ours/v1"}}
        update_run(store, find_run(store, "latest"), **asked_a_server)
    with pytest.raises(InputError, match="used the server at http://ours/v1"):
        go_on()
