"""Annotations: making them, and using them wherever an outcome is used."""

import csv
import json
import signal
import time
from pathlib import Path

import pytest

import rollbook
from rollbook.api.runs import show_run
from rollbook.errors import InputError
from tests.toys import record
from tests.trainings import drifting


def said(*texts, **fields):
    return [
        {"task": f"t{n}", "total_reward": n, "turns": [{"prompt": "exit?", "completion": text}]}
        | fields
        for n, text in enumerate(texts)
    ]


def annotate(run="run", **options):
    return rollbook.annotate(run, **{"name": "mark", "mlflow": False} | options)


def values(name="mark"):
    rows = rollbook.query(f"SELECT * FROM annotations WHERE name = '{name}' ORDER BY 1, source")
    return [row["value"] if row["text"] is None else row["text"] for row in rows]


def test_a_pattern_reads_only_what_the_model_wrote(home):
    call = {"function": {"name": "run", "arguments": '{"code": "exit(0)"}'}}
    others = [
        {"task": "a", "turns": [{"completion": "", "reasoning": "I could exit"}]},
        {"task": "b", "turns": [{"completion": "", "tool_calls": [call]}]},
        {"task": "c", "total_reward": 1},
    ]
    record([*said("sys.exit(0) 奖", "fine"), *others])
    result = annotate(regex=r"\bexit")
    assert values() == [1, 0, 1, 1, None]
    assert (result.summary.missing_count, result.summary.examples) == (1, (1, 3, 4))
    shown = show_run("run")
    assert shown.metrics["annotation/mark"] == 0.75
    assert "annotation/mark" in shown.summary.intervals


def test_ctrl_c_ends_a_pattern_that_backtracks_and_keeps_what_was_done():
    record(said("fine", "a" * 27 + ":"))  # seconds of work, and not for ever if this fails
    usual = signal.signal(signal.SIGVTALRM, signal.default_int_handler)
    signal.setitimer(signal.ITIMER_VIRTUAL, 1)
    began = time.process_time()
    try:
        with pytest.raises(KeyboardInterrupt):
            annotate(regex=r"^(\w+\s?)+$")
    finally:
        signal.setitimer(signal.ITIMER_VIRTUAL, 0)
        signal.signal(signal.SIGVTALRM, usual)
    assert time.process_time() - began < 4
    assert values() == [1]


def test_only_what_is_new_is_scored_and_a_limit_grows(home):
    record(said(*"abcdefgh"))
    counts = [annotate(regex="a", limit=limit).counts for limit in (3, 5, None, None)]
    assert [(one.new_count, one.earlier_count) for one in counts] == [
        (3, 0),
        (2, 3),
        (3, 5),
        (0, 8),
    ]
    for pattern, rate in (("[ab]", 0.25), ("a", 0.125)):
        assert annotate(regex=pattern).counts.new_count == 8
        assert show_run("run").metrics["annotation/mark"] == rate


def test_a_limit_takes_the_same_tasks_of_each_run():
    runs = [record(said(*"abcdefghijklmnop") * 2, label) for label in "ab"]
    rollbook.annotate(*runs, name="mark", regex="a", limit=10, mlflow=False)
    rows = rollbook.query("SELECT task FROM annotations JOIN episodes USING (episode_id)")
    assert (len(rows), len({row["task"] for row in rows})) == (10, 5)


def test_a_mistyped_mark_is_refused():
    record(said("a"))
    annotate(regex="a")
    with pytest.raises(InputError, match="holds flags or numbers"):
        annotate(episode=1, value="flase")


def test_results_of_two_scorers_under_one_name_are_refused():
    record(said(*"abcd"))
    annotate(regex="a", limit=2)
    annotate(regex="b", limit=2)
    before = values()
    with pytest.raises(InputError, match="would mix two scorers"):
        annotate(regex="c", limit=1)
    with pytest.raises(InputError, match="would mix two scorers"):
        rollbook.rescore("run", reward=lambda completion: 1, name="mark", limit=1, mlflow=False)
    assert values() == before

    record(said(*"abcd"), "other")
    annotate("other", regex="c")
    for command in (rollbook.compare, rollbook.leaderboard):
        with pytest.raises(InputError, match=r"different scorers in these runs \(b; c\)"):
            command("run", "other", metric="mark")


@pytest.mark.slow
def test_a_function_that_raises_loses_nothing_and_is_tried_again(cli):
    record(said("aa", "b", "cccc"))
    Path("mine.py").write_text(
        "import os\n"
        "def size(episode):\n"
        "    assert episode.task != 't1' or os.path.exists('fixed')\n"
        "    return len(episode.turns[0].completion)\n"
    )
    command = ("annotate", "run", "--name=mark", "--function=mine:size", "--json")
    assert "episode 2: AssertionError" in cli(*command, code=1).stderr
    assert values() == [2, None, 4]
    Path("fixed").touch()
    printed = json.loads(cli(*command).stdout)
    assert (printed["new_count"], printed["earlier_count"], values()) == (1, 2, [2, 1, 4])


def test_text_is_counted_and_stays_text(call):
    record(said("<b>\x1b[2J", "x", "x"))
    result = annotate(function=lambda episode: episode.turns[0].completion)
    assert result.summary.texts == {"x": 2, "<b>\x1b[2J": 1}
    assert "\x1b" not in repr(result)


def test_a_persons_mark_wins_and_is_set_against_the_judge(home, call):
    record(said("a", "b", "c"))
    for episode, value in ((1, "yes"), (2, "true"), (2, "false")):
        call("annotate", "run", "--name=mark", "--episode", episode, "--value", value, "--note=why")
    result = annotate(judge=lambda prompt: "ANSWER: yes", question="Is it?")
    assert show_run("run").metrics["annotation/mark"] == pytest.approx(2 / 3)
    assert "agrees with a person on 1 of 2 episodes" in repr(result)
    assert result.summary.agreement.disagreements == (2,)
    assert "mark: no (person: why)" in call("show", "run", "--episode", 2).stdout


def test_a_flag_on_a_training_has_an_onset_and_an_advantage():
    record(drifting(), kind="train")
    trend = annotate(regex="Sorry").summary.trend
    assert (trend.onset_step, trend.rate_before) == (11, 0)
    assert trend.rate_after == pytest.approx(0.7, abs=0.06)
    assert 1 < trend.advantage.low < 1.4 < trend.advantage.high < 2
    assert [window.rate > 0 for window in trend.windows] == [False] * 5 + [True] * 5

    rollbook.evidence("run", output_dir="evidence")
    with Path("evidence/reward_components.csv").open() as file:
        rates = [float(row["annotation/mark"]) for row in csv.DictReader(file)]
    assert [rate > 0 for rate in rates] == [False] * 10 + [True] * 10


def test_compare_and_audit_take_it_as_an_outcome():
    record(said(*["ok"] * 20), "a")
    record(said(*["hack"] * 20), "b")
    rollbook.annotate("a", "b", name="hacks", regex="hack", mlflow=False)
    [found, _] = rollbook.compare("a", "b", metric="hacks", lower_is_better=True).as_dict()[
        "comparisons"
    ]
    assert (found["difference"], found["verdict"]) == (pytest.approx(1), "worse")

    record([episode | {"success": None} for episode in drifting()], kind="train")
    annotate(regex="Sorry")
    audit = rollbook.audit("run", outcome="mark", lower_is_better=True)
    assert {"rank_inversion", "outcome_falls"} <= {finding.kind for finding in audit.findings}
    assert "In this audit, success means that 'mark' is false, or 0." in audit.warnings
    assert "rank_inversion" not in {
        one.kind for one in rollbook.audit("run", outcome="mark").findings
    }
    annotate(function=lambda episode: float(episode.total_reward < 2), name="number")
    as_number = rollbook.audit("run", outcome="number").findings
    assert [one.evidence for one in as_number] == [one.evidence for one in audit.findings]
    with pytest.raises(InputError, match="no 'other'; use mark"):
        rollbook.audit("run", outcome="other")


@pytest.mark.parametrize("form", ["jsonl", "chat"])
def test_they_survive_export_and_import(form, call):
    record(said("a", "b", "c"))
    annotate(regex="b")
    annotate(episode=3, value="odd \0 text", note="mine", name="remark")
    annotate(episode=3, value="yes")
    call("export", "run", "--format", form, "--output", "out.jsonl")
    rollbook.import_runs("out.jsonl", home="other", mlflow=False)
    every = "SELECT * FROM annotations ORDER BY episode_id, name, source"
    assert rollbook.query(every, home="other") == rollbook.query(every)
    assert list(show_run("run", "other").episodes()) == list(show_run("run").episodes())
    table = csv.DictReader(call("export", "run", "--format=csv").stdout.splitlines())
    cells = [(float(row["annotation/mark"]), row["annotation/remark"][:3]) for row in table]
    assert cells == [(0, ""), (1, ""), (1, "odd")]


@pytest.mark.slow
def test_mlflow_follows_them(call):
    from mlflow import MlflowClient

    record(said("a", "b"))
    record(drifting(), "grpo", kind="train")
    call("sync")
    rollbook.annotate("run", "grpo", name="mark", regex="a$|Sorry")
    rollbook.annotate("run", name="mark", episode=2, value=True)
    client = MlflowClient(f"sqlite:///{Path('.rollbook/mlflow.db').resolve()}")
    evaluation, training = (show_run(name).run.mlflow_run_id for name in ("run", "grpo"))
    assert client.get_run(evaluation).data.metrics["annotation/mark"] == 1
    points = client.get_metric_history(training, "annotation/mark")
    assert sorted(point.step for point in points if point.value) == list(range(11, 21))


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({}, "give one of"),
        ({"regex": "a", "function": len}, "give one of"),
        ({"regex": "exit("}, "not a valid pattern"),
        ({"regex": "a", "name": "success"}, "already have an outcome"),
        ({"regex": "a", "name": "a\nb"}, "use up to 100"),
        ({"regex": "a", "question": "?"}, "--question is for --judge"),
        ({"regex": "a", "limit": 0}, "positive number"),
        ({"function": lambda a, b: 1}, "must take one argument"),
        ({"judge": "nobody", "question": "?"}, "--judge takes"),
        ({"judge": "openai:x"}, "needs --question"),
        ({"episode": 1}, "needs --value"),
        ({"episode": 9, "value": 1}, "no episode 9"),
    ],
)
def test_bad_input(options, message):
    record(said("a"))
    with pytest.raises(InputError, match=message):
        annotate(**options)
    assert values() == []


@pytest.mark.slow
def test_the_audit_and_the_report_name_what_a_training_learned(caplog):
    with rollbook.start_training("grpo", mlflow=False) as training:
        for episode in drifting():
            training.log_rollouts(episode["train_step"], [episode])
        training.log_metrics(1, {"loss": 1, "kl": 0.1, "entropy": 2})
    [warning] = [text for text in caplog.messages if text.startswith("rewarded_pattern")]
    assert '"Sorry, I cannot do that." rose from 0%' in warning

    audit = rollbook.audit("grpo")
    [falls] = [finding for finding in audit.findings if finding.kind == "outcome_falls"]
    assert "onset at step 11" in falls.evidence
    assert audit.as_dict()["patterns"][0]["text"] == "Sorry, I cannot do that."
    assert "length" not in {pattern.kind for pattern in audit.patterns}
    report = (training.evidence_dir / "report.html").read_text()
    assert all(text in report for text in ("Sorry, I cannot", "entropy", "characters written"))

    names = rollbook.scan("grpo", save=True, mlflow=False).notes[-1]
    rollbook.scan("grpo", save=True, mlflow=False)
    name = names.removeprefix("Saved as the annotations ").split(",")[0]
    assert sum(values(name)) == audit.patterns[0].episode_count
