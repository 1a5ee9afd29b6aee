"""The evidence of training runs with missing or odd data."""

import json
import math
import random
from pathlib import Path

import pytest
from click.testing import CliRunner
from markdown_it import MarkdownIt
from rollbook.cli import main

from rollbook.analysis.checkpoints import choose_samples
from rollbook.api.export import evidence
from rollbook.errors import InputError, RollbookError
from rollbook.reports.evidence import pictures, words
from rollbook.reports.evidence.folder import claim_folder
from rollbook.reports.evidence.metrics import before_after_metrics
from rollbook.results.training import Training
from rollbook.settings import Home
from rollbook.store import runs
from rollbook.store.database import Store
from tests.toys import record
from tests.tracking.reports.test_evidence import HEADERS, read_rows, write_part
from tests.trainings import add_checkpoint, add_training, logged, plain_rollout, trainer_log

HOSTILE = "</pre><script>alert(1)</script> | ``` \\| ![a](b)\n```\n# $x^$ \x1b[2J"
OUT = Path("out")


@pytest.fixture
def store():
    with Store(Home.locate(), write=True) as opened:
        yield opened


def tasks(*rewards, **fields):
    return [{"task": f"t{n}", "total_reward": reward, **fields} for n, reward in enumerate(rewards)]


def test_plain_rewards_are_split_by_term_and_missing_is_not_zero(store):
    rollouts = [
        {"task": "a", "train_step": 1, "terms": {"x": 1, "y": None}, "outcomes": {"parsed": False}},
        {"task": "b", "train_step": 1, "terms": {"x": 3, "y": 4}, "outcomes": {"gap": 2.5}},
        {"task": "c", "train_step": 1, "terms": {"x": None, "y": None}},
        {"task": "d", "train_step": 1, "terms": {"x": 50}, "error": "lost"},
        {"task": "e", "train_step": 3, "terms": {"x": 50}},
    ]
    run = add_training(store, rollouts, [*logged(1, loss=math.nan), *logged(2, loss=0.5)])
    log, table = write_part(store, run, OUT, parts="tables")
    assert math.isnan(read_rows(log)[0]["loss"])
    first, second = read_rows(table)
    expected = {"n": 4, "errors": 1, "mean_cumulative": 4, "unscored_rate": 0.5}
    expected |= {"term/x": 2, "term/y": 4, "term/y_unknown": 1, "mean_gap": 2.5}
    expected |= {"mean_terminal": None, "parsed_rate": None, "outcome/parsed_rate": 0}
    assert {name: first[name] for name in expected} == expected
    assert (second["n"], second["mean_cumulative"]) == (0, None)
    assert "1 rollout that no logged update covers" in words.warnings(Training(store, run))[-1]


def test_imported_rows_are_used_where_there_are_no_episodes(store):
    def imported(table, step, *values):
        names = HEADERS[f"{table}.csv"].strip(",").split(",")[1:]
        cells = zip(names, values, strict=True)
        return logged(step, **{f"{table}/{name}": v for name, v in cells if v is not None})

    metrics = [
        *imported("reward_components", 5, 8, 1, 2, -1, None, 0.25, 0.5, 0.75, 1, 9),
        *imported("reward_components", 10, 8, 3, 2, 1, 0.5, 0.25, 0.5, 0.75, 1, 9),
        *imported("checkpoint_evals", 5, 0.125, 4, 2.5, 0.5, 0.25, 0.75),
        *imported("checkpoint_evals", 10, 0.25, 4, 99, 0.5, 0.25, 0.75),
    ]
    run = add_training(store, metrics=metrics)
    add_checkpoint(store, run, 10, tasks(1, 5))
    components, evaluations = write_part(store, run, OUT, parts="tables")
    for path in (components, evaluations):
        assert path.read_text().startswith(HEADERS[path.name])
    assert components.read_text().splitlines()[1].rstrip(",") == "5,8,1,2,-1,,0.25,0.5,0.75,1,9"
    assert evaluations.read_text().splitlines()[1].rstrip(",") == "5,0.125,4,2.5,0.5,0.25,0.75"
    assert read_rows(evaluations)[1]["mean_reward"] == 3
    rewards = pictures.checkpoint_progression(Training(store, run)).axes[0]
    assert rewards.lines[0].get_xydata().tolist() == [[5, 2.5], [10, 3]]


def test_what_is_left_out_is_named_and_no_stale_file_stays(store):
    run = add_training(store, metrics=logged(1, kl=0.1), status="interrupted")
    add_checkpoint(store, run, 0, tasks(None, None))
    unfinished = add_checkpoint(store, run, 1, tasks(1, 2))
    runs.update_run(store, unfinished, status="interrupted")
    claim_folder(OUT, run)
    for name in ("post_eval.jsonl", "reward_distribution.png", "notes.txt"):
        (OUT / name).write_text("older")

    result = evidence("latest", output_dir=OUT)
    written = {"training_log.csv", "checkpoint_evals.csv", "pre_eval.jsonl", "report.html"}
    assert {path.name for path in OUT.glob("[!.]*")} == written | {"notes.txt"}
    assert len(result.left_out) == 13 - len(written)
    assert "sample_trajectories.md: needs a task with a reward at two checkpoints." in repr(result)
    assert "grpo@1 is left out: its status is interrupted." in result.warnings
    assert [row["mean_reward"] for row in read_rows(OUT / "checkpoint_evals.csv")] == [None]
    assert "No verdict" in (OUT / "report.html").read_text()


def test_a_failing_chart_does_not_stop_the_other_files(store, monkeypatch):
    def fail(*_, **__):
        raise RuntimeError("no font")

    monkeypatch.setattr(pictures, "curve_sheet", fail)
    run = add_training(store, metrics=logged(1, loss=0.1))
    add_checkpoint(store, run, 1, tasks(None))
    claim_folder(OUT, run)
    (OUT / "training_curve.png").write_text("older")
    with pytest.raises(RollbookError, match=r"could not make training_curve.png \(no font\)"):
        evidence(run.run_id, output_dir=OUT)
    written = {"training_log.csv", "checkpoint_evals.csv", "post_eval.jsonl", "report.html"}
    assert {path.name for path in OUT.glob("[!.]*")} == written


def test_a_long_curve_is_pooled_and_a_spike_does_not_flatten_it(store):
    rng = random.Random(0)
    rollouts = [plain_rollout(rng, step, 0.5, train_step=step) for step in range(1, 201)]
    metrics = [*trainer_log(rollouts, range(1, 201)), *logged(70, loss=45.0)]
    run = add_training(store, rollouts, metrics)
    reward, loss = pictures.training_curve(Training(store, run)).axes
    each, pooled = (line.get_ydata() for line in reward.lines)
    assert len(each) == 200
    assert pooled[0] == pytest.approx(each[:17].mean())
    assert loss.get_ylim()[1] < 1
    assert loss.get_title("right") == "1 spike off the scale, up to 45"
    files = write_part(store, run, OUT, parts="curves")
    assert sorted(OUT.glob("[!.]*")) == sorted(files) == [OUT / "reward_components.png", files[0]]


@pytest.mark.slow
def test_trained_tasks_are_not_called_held_out_and_text_stays_text(store):
    run = add_training(store, label=f"../{HOSTILE}")
    for step in (0, 5):
        said = {"turns": [{"prompt": HOSTILE, "completion": HOSTILE}], "total_reward": step}
        acted = {"steps": [{"action_label": HOSTILE, "reward": -step}]}
        episodes = [{"task": HOSTILE, **said}, {"task": "b", "outcomes": {HOSTILE: True}, **acted}]
        add_checkpoint(store, run, step, episodes, held_out=False)

    done = CliRunner().invoke(main, ["evidence", run.run_id, "--json"], catch_exceptions=False)
    folder = Path(json.loads(done.stdout)["folder"])
    assert folder.parent == Path("evidence")
    assert "not held out" in done.stderr
    assert json.loads((folder / "before_after_metrics.json").read_text())["held_out"] is False
    page = (folder / "report.html").read_text()
    assert "The checkpoints are not held out" in page
    assert "<script>alert" not in page
    samples = MarkdownIt().enable("table").render((folder / "sample_trajectories.md").read_text())
    assert (samples.count("<h1"), samples.count("<td"), samples.count("<pre")) == (1, 8, 4)
    assert not any(mark in samples for mark in ("<script", "<img", "\x1b"))


def test_a_checkpoint_series_follows_the_environments_totals_and_directions(store):
    traits = {"lower_is_better": ["gap"]}
    for step, gain in ((10, 0), (40, 1)):
        episodes = [
            {"task": n, "total_reward": 0, "env_reward": gain * (n + 5), "outcomes": {"gap": gap}}
            for n, gap in enumerate([9 - 5 * gain, 8 - 6 * gain, 9 - 6 * gain, 7 - 5 * gain])
        ]
        record(episodes, "sft", checkpoint_step=step, env_traits=traits)
    training = Training(store, runs.find_run(store, "sft"))
    [table] = write_part(store, training.run, OUT, parts="tables")
    assert [(r["fraction_done"], r["mean_reward"]) for r in read_rows(table)] == [
        (0.25, 0),
        (1, 6.5),
    ]
    metrics = before_after_metrics(training, training.before_after)
    assert (metrics["delta"]["mean_gap"], metrics["paired"]["mean_gap"]["verdict"]) == (
        -5.5,
        "better",
    )
    assert (metrics["post"]["success_rate"], metrics["held_out"]) == (None, None)
    assert "'Before' is step 10" in metrics["warnings"][0]
    assert "In 4 episodes that differs from total_reward" in metrics["warnings"][1]
    titles = [sample.title for sample in choose_samples(training.before_after.candidate)]
    assert titles == ["Largest gain", "Typical change", "Smallest gain"]


def test_a_task_that_training_saw_is_named(store):
    run = add_training(store, tasks(1, train_step=1))
    add_checkpoint(store, run, 0, tasks(1, 2))
    assert "also trained on 1 evaluation task" in words.warnings(Training(store, run))[0]


def test_bad_requests_get_one_message(store):
    record(tasks(1), "plain")
    with pytest.raises(InputError, match=r"'plain' is not a training.*--checkpoint-step"):
        evidence("plain")
    assert not Path("evidence").exists()
    add_training(store, metrics=logged(1, loss=0.1))
    OUT.write_text("a file")
    with pytest.raises(InputError, match="choose another --output-dir"):
        evidence("grpo", output_dir=OUT)
