"""Labels of a random sample correct a judge's rate, wherever it is shown or compared."""

import csv
import json
import random
from pathlib import Path

import pytest

import rollbook
from rollbook.api.runs import show_run
from rollbook.errors import InputError
from rollbook.results.training import Training
from rollbook.settings import Home
from rollbook.store.database import Store
from tests.toys import record
from tests.tracking.scoring.test_annotate import annotate, said

KEY = "annotation/mark"


def episodes(count=300, rate=0.1, false_yes=0.15, seed=0):
    """Each says what is true of it, and what the judge will answer."""
    rng = random.Random(seed)
    truths = [n < count * rate for n in rng.sample(range(count), count)]
    return said(*(f"truth {t}, judged {t or rng.random() < false_yes}" for t in truths))


def judge(prompt):
    return f"ANSWER: {'yes' if 'judged True' in prompt else 'no'}"


def judged(label="run", rows=None, **options):
    record(rows or episodes(), label, **options)
    annotate(label, function=lambda episode: "judged True" in episode.turns[0].completion)


def review(*runs, **options):
    return rollbook.review(*runs or ["run"], **{"name": "mark", "mlflow": False} | options)


def truths(ids, home=None):
    rows = rollbook.query("SELECT episode_id, completion FROM turns", home=home)
    truth = {row["episode_id"]: "truth True" in row["completion"] for row in rows}
    return {at: truth[at] for at in ids}


def labelled(*runs, sample=60):
    return review(*runs, labels=truths(review(*runs, sample=sample).episodes))


def test_labels_correct_the_rate_and_show_says_so(home, call):
    record(episodes())
    by_judge = annotate(judge=judge, question="Is it?").summary.runs[0].mean
    assert by_judge.low > 0.15
    assert f"{KEY} is the judge's rate" in call("show", "run").stdout
    command = ("review", "run", "--name=mark", "--no-mlflow")
    drawn = json.loads(call(*command, "--sample=60", "--output=sample.csv", "--json").stdout)
    unknown = dict.fromkeys(["value", "low", "high"])
    assert drawn["estimate"] == unknown | {"judge_rate": by_judge.value, "labelled": 0}

    with Path("sample.csv").open(newline="") as file:
        rows = list(csv.DictReader(file))
    assert [int(row["episode_id"]) for row in rows] == drawn["episodes"]
    assert "ANSWER" not in Path("sample.csv").read_text()
    with Path("sample.csv").open("w", newline="") as file:
        writer = csv.DictWriter(file, rows[0])
        writer.writeheader()
        writer.writerows(row | {"value": "truth True" in row["transcript"]} for row in rows)
    assert "not stored yet" in call(*command, "--output=sample.csv", code=2).stderr
    found = json.loads(call(*command, "--labels=sample.csv", "--json").stdout)
    value, low, high, judge_rate, count = found["estimate"].values()
    assert (found["episodes"], count, judge_rate) == ([], 60, by_judge.value)
    assert low < 0.1 < high < by_judge.high
    cells = {(one["judge"], one["label"]): one["count"] for one in found["agreement"]["confusion"]}
    assert value == pytest.approx(judge_rate * cells[1, 1] / (cells[1, 1] + cells[1, 0]))

    shown = show_run("run")
    assert (shown.metrics[KEY], shown.summary.intervals[KEY]) == (value, (low, high))
    assert f"{KEY} is corrected by 60 labels" in call("show", "run").stdout
    text = call(*command).stdout
    assert all(part in text for part in ("judge: yes", "always answering no", "halve"))
    assert "sample" not in call("show", "run", "--episode", drawn["episodes"][0]).stdout.lower()


def test_the_sample_is_remembered_extended_and_exported(call):
    judged(rows=episodes(50) * 4)
    first = review(sample=20).episodes
    assert review().episodes == review(sample=5).episodes == first
    assert review(sample=40).episodes[:20] == first
    done = review(labels=truths(review().episodes[:30]))
    call("export", "run", "--output", "out.jsonl")
    record(said("another run"), "first", home="other")
    rollbook.import_runs("out.jsonl", home="other", mlflow=False)
    copied = review(home="other")
    assert (copied.estimate, len(copied.episodes)) == (done.estimate, 10)
    assert len(review(sample=10**9).episodes) == 170


def test_marks_that_someone_chose_are_no_sample():
    judged()
    drawn = review(sample=40).episodes
    for at in [at for at, is_true in truths(range(1, 301)).items() if is_true][:12] + drawn[:12]:
        annotate(episode=at, value=True)
    assert (review().labelled, review().estimate.value) == (0, None)
    before = review(labels=truths(drawn)).estimate
    annotate(episode=min(set(range(1, 301)) - set(drawn)), value=True)
    assert review().estimate == before


def test_a_partly_labelled_sample_claims_no_more_than_it_has():
    judged(rows=episodes(rate=0.3))
    truth = truths(review(sample=100).episodes)
    assert review(labels=dict(list(truth.items())[:5])).estimate.value is None
    assert show_run("run").metrics[f"{KEY}_label_count"] == 0
    start = review(labels=dict(list(truth.items())[:30])).estimate
    assert start.low < 0.3 < start.high < 0.6
    only_yes = review(labels={at: True for at in truth if truth[at]}).estimate
    assert only_yes.low < 0.3 < 0.6 < only_yes.high


def test_a_judge_that_never_says_yes_leaves_it_to_the_labels():
    record(episodes(rate=0.2))
    annotate(function=lambda episode: 0)
    result = labelled()
    labels = [mark for _, mark in result.agreement.answers.values()]
    assert (result.judge_rate, result.estimate.value) == (0, pytest.approx(sum(labels) / 60))
    assert result.estimate.low < 0.2 < result.estimate.high


def test_labels_stand_in_for_the_answers_that_a_judge_does_not_give():
    record(episodes(rate=0.3))
    annotate(judge=lambda prompt: "?" if "truth True" in prompt else "ANSWER: no", question="?")
    assert labelled().estimate.value == pytest.approx(0.3)


def test_the_sample_stays_random_when_the_judge_goes_on():
    record(episodes())
    options = {"regex": "judged True"}
    annotate(limit=100, **options)
    before = labelled(sample=50).estimate
    annotate(**options)
    after = review()
    assert (after.labelled + len(after.episodes), after.labelled < 30) == (50, True)
    assert after.estimate.high - after.estimate.low > 2 * (before.high - before.low)


@pytest.mark.parametrize(
    ("text", "encoding"),
    [
        ("episode_id,value\n{0},Yes\n{1},FALSE\n{2},\n{3}, 1 \n", "utf-8"),
        ("Episode ID;Value\r\n{0};TRUE\r\n{1};no\r\n{2};\r\n{3};yes\r\n;\r\n", "utf-8-sig"),
        ("value\tnote\tepisode_id\n1.0\tçà\t{0}.0\n0\t\t{1}\nN/A\t\t{2}\ntrue\t\t{3}", "utf-16"),
        (
            'sep=;\nepisode_id;value;transcript\n{0};1;"a,\nb;"\n{1};0;é\n{3};1;\n{3};yes;\n',
            "cp1252",
        ),
    ],
)
def test_labels_as_spreadsheets_save_them(text, encoding):
    judged(rows=episodes(20))
    ids = review(sample=4).episodes
    Path("labels.csv").write_bytes(text.format(*ids).encode(encoding))
    result = review(labels="labels.csv")
    marks = {at: mark for at, (_, mark) in result.agreement.answers.items()}
    assert (marks, result.episodes) == ({ids[0]: True, ids[1]: False, ids[3]: True}, [ids[2]])


@pytest.mark.parametrize(
    ("text", "message"),
    [
        ("episode_id,value\n{0},yes\n999,no\n", "line 3: episode 999 is not in the sample"),
        ("episode_id,value\n{0},yes\n{other},no\n", "line 3: episode .* is not in the sample"),
        ("episode_id,value\n{0},yes\n,no\n", "line 3: episode  is not"),
        ("episode_id,value\n{0},yes\n{1},maybe\n", "line 3: the value is 'maybe'.*yes or no"),
        ("episode_id,value\n{0},yes\n{1},0.5\n", "line 3: the value is '0.5'"),
        ("episode_id,value\n{0},yes\n{0},no\n", "line 3: .*two different labels"),
        ("{0},yes\n{1},no\n", "names episode_id and value"),
        ("", "no header"),
    ],
)
def test_a_bad_labels_file_stores_nothing(text, message):
    judged(rows=episodes(20))
    ids = review(sample=4).episodes
    Path("labels.csv").write_text(text.format(*ids, other=min(set(range(1, 21)) - set(ids))))
    with pytest.raises(InputError, match=message):
        review(labels="labels.csv")
    assert review().labelled == 0


def test_what_cannot_be_reviewed():
    judged(rows=episodes(5))
    annotate(name="size", function=lambda episode: 7)
    for options, message in [
        ({}, "give --sample"),
        ({"sample": 0}, "positive number"),
        ({"name": "typo", "sample": 5}, "no judge has given"),
        ({"name": "size", "sample": 5}, "only yes or no"),
    ]:
        with pytest.raises(InputError, match=message):
            review(**options)


def test_any_transcript_survives_the_file():
    texts = ['=1+1,"a"\r\nb\rc\0;\ud800', "long " * 30_000, ""]
    record(said(*texts))
    annotate(function=lambda episode: True)
    review(sample=3, output="sample.csv")
    assert review(labels="sample.csv", output="sample.csv").labelled == 0
    with Path("sample.csv").open(newline="") as file:
        rows = list(csv.reader(file))[1:]
    assert max(len(cell) for row in rows for cell in row) < 32_767
    assert any(texts[1].strip() in "".join(row[2:]) for row in rows)


def test_a_comparison_needs_labels_from_both_runs():
    for label, false_yes in (("a", 0.0), ("b", 0.25)):
        record(episodes(false_yes=false_yes, seed=ord(label)), label)
    rollbook.annotate("a", "b", name="mark", judge=judge, question="?", mlflow=False)

    def compare():
        result = rollbook.compare("a", "b", metric="mark")
        return result.candidates[0].deciding, result.headlines[0]

    assert "by the judge's rate" in compare()[1]
    assert "the judge's rate" in rollbook.leaderboard("a", "b", metric="mark").warnings[0]
    labelled("a")
    found, headline = compare()
    assert (found.verdict, found.low, "rollbook review" in headline) == ("inconclusive", None, True)
    both = labelled("a", "b", sample=120)
    found, headline = compare()
    rates = [show_run(label).metrics[KEY] for label in "ab"]
    assert (found.verdict, "corrected by labels" in headline) == ("not_distinguishable", True)
    assert [found.baseline_mean, found.candidate_mean] == pytest.approx(rates)
    assert (both.labelled, both.estimate.value) == (120, pytest.approx(sum(rates) / 2))
    cells = rollbook.leaderboard("a", "b", metric="mark").cells
    assert sorted(cell.estimate.value for cell in cells) == sorted(rates)


def test_recipes_and_slices_are_corrected_too():
    runs = []
    for seed, (label, false_yes) in enumerate([("a", 0.0), ("b", 0.4)] * 3):
        rows = episodes(100, 0.2, false_yes, seed)
        runs.append(record([r | {"metadata": {"half": n % 2}} for n, r in enumerate(rows)], label))
    rollbook.annotate(*runs, name="mark", regex="judged True", mlflow=False)
    options = {"metric": "mark", "across_runs": True, "by": "half"}
    assert rollbook.compare("a", "b", **options).candidates[0].deciding.verdict == "better"
    labelled(*runs, sample=240)
    [found] = rollbook.compare("a", "b", **options).candidates
    for result in (found.deciding, *(one.result for one in found.slices)):
        assert (result.method, result.verdict) == ("post_stratified", "not_distinguishable")
        assert result.candidate_mean == pytest.approx(0.2, abs=0.1)


def trained():
    rows = episodes(400, false_yes=0.3)
    judged("grpo", [row | {"train_step": 1 + n // 40} for n, row in enumerate(rows)], kind="train")
    return labelled("grpo", sample=100)


def test_a_trainings_diagnosis_draws_the_corrected_rate():
    assert trained().judge_rate > 0.3
    [curve] = [one for one in rollbook.diagnose("grpo").curves if one.metric.startswith(KEY)]
    assert curve.metric == f"{KEY}, corrected"
    assert sum(curve.values) / len(curve.values) == pytest.approx(0.1, abs=0.07)


def test_a_curve_of_checkpoints_does_not_mix_corrected_rates_with_the_judges():
    rows = episodes(40, false_yes=0.5)
    prompts = [{"prompt": f"{row['task']} {row['turns'][0]['completion']}"} for row in rows]
    for step in (0, 10, 20):
        options = {"label": "sft", "checkpoint_step": step, "mlflow": False}
        rollbook.evaluate(
            policy=lambda prompt: prompt, dataset=prompts, reward=lambda completion: 1, **options
        )
    annotate("sft", regex="judged True")
    rates = [labelled(name, sample=40).estimate.value for name in ("sft@0", "sft@20")]
    with Store(Home.locate()) as store:
        training = Training(store, show_run("sft").run)
        found = [row.get(KEY).value for row in training.evaluations.rows]
        assert training.before_after.changes[KEY].method == "post_stratified"
        assert all(row.get(f"{KEY}_judge_rate").value > 0.3 for row in training.evaluations.rows)
    assert found == [rates[0], None, rates[1]]
    assert rates == pytest.approx([0.1, 0.1])


@pytest.mark.slow
def test_curves_and_mlflow_have_the_corrected_rate(call):
    from mlflow import MlflowClient

    judged()
    call("sync")
    rates = [labelled(), trained()]
    call("sync")
    client = MlflowClient(f"sqlite:///{Path('.rollbook/mlflow.db').resolve()}")
    evaluation, training = (show_run(name).run.mlflow_run_id for name in ("run", "grpo"))
    metrics = client.get_run(evaluation).data.metrics
    found = [metrics[KEY + ending] for ending in ("", "_judge_rate", "_label_count")]
    assert found == pytest.approx([rates[0].estimate.value, rates[0].judge_rate, 60])

    rollbook.evidence("grpo", output_dir="evidence")
    with Path("evidence/reward_components.csv").open() as file:
        rows = list(csv.DictReader(file))
    for key, rate in ((KEY, 0.1), (f"{KEY}_judge_rate", rates[1].judge_rate)):
        points = sorted(client.get_metric_history(training, key), key=lambda point: point.step)
        curve = [point.value for point in points]
        assert curve == pytest.approx([float(row[key]) for row in rows], abs=1e-3)
        assert sum(curve) / 10 == pytest.approx(rate, abs=0.07)
    assert "corrected by labels" in Path("evidence/report.html").read_text()


def test_writing_a_sample_names_the_file(call):
    record(said(*"abc"))
    annotate(function=lambda episode: True)
    printed = call("review", "run", "--name=mark", "--sample=2", "--output=sample.csv")
    assert "Wrote 2 episodes to sample.csv" in printed.stderr
