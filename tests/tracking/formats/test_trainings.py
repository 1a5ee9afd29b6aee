"""Trainings as people have them: console output, logs of metrics, and lines with steps."""

import json
import random
import re
from pathlib import Path

import pytest
from tqdm import tqdm

import rollbook
from tests.tracking.formats.common import Read, bring, collected, lines, log_of, write

RAY = "\x1b[36m(TaskRunner pid=7, ip=10.0.0.1)\x1b[0m "


class Terminal:
    """Two streams into one file. Redirected, stdout is held back until its buffer is full."""

    def __init__(self, buffer_size):
        self.text, self._held, self._buffer_size = "", "", buffer_size

    def write(self, text):
        self.text += text

    def flush(self):
        pass

    def print(self, values):
        self._held += f"{values}\n"
        if len(self._held) >= self._buffer_size:
            self.end()

    def end(self):
        self.text, self._held = self.text + self._held, ""


def train(terminal, total, every=1, first=False, start=0, stop=None, evaluate_every=None):
    """Print as Transformers' progress callback does, and return the reward of each logged step."""

    def log(step, values):
        values = values | {"epoch": round(step / total * 3, 2)}
        with tqdm.external_write_mode(terminal):
            terminal.print({name: f"{value:.4g}" for name, value in values.items()})

    rewards = {}
    with tqdm(total=total, file=terminal, mininterval=0, miniters=1, ncols=80) as bar:
        bar.update(start)
        for step in range(start + 1, (stop or total) + 1):
            bar.update()
            if step % every == 0 or (first and step == 1):
                rewards[step] = step / 8 % 1
                log(step, {"loss": -1e-5, "grad_norm": float("nan"), "reward": rewards[step]})
            if evaluate_every and step % evaluate_every == 0:
                for _ in tqdm(range(3), file=terminal, leave=False, mininterval=0, ncols=80):
                    pass
                log(step, {"eval_loss": 0.5, "eval_reward": step})
        if not stop:
            log(total, {"train_runtime": 9.0})
    terminal.end()
    return rewards


@pytest.mark.parametrize("seed", range(60))
def test_trls_steps_come_from_its_progress_bar_however_stdout_was_buffered(seed):
    rng = random.Random(seed)
    terminal, total, every = (
        Terminal(rng.choice([0, 500, 8192])),
        rng.randint(40, 99),
        rng.randint(1, 7),
    )
    start, stop = rng.choice([0, 0, 10]), rng.choice([None, 35])
    terminal.write("[INFO] Loading, step by step\nLoading: 100%|##| 4/4 [00:01]\n")
    rewards = train(
        terminal, total, every, rng.random() < 0.3, start, stop, rng.choice([None, 3 * every, 5])
    )
    read = Read(write("out", terminal.text))
    assert (read.format, read.log["reward"], read.warnings) == ("console", rewards, [])
    assert all(step == value for step, value in read.log.get("eval_reward", {}).items())
    assert (read.run.params["max_steps"], read.run.status == "interrupted") == (total, bool(stop))


def test_a_resumed_training_is_one_run_and_the_next_training_another():
    terminal = Terminal(0)
    rewards = train(terminal, 40, 2, stop=25) | train(terminal, 40, 2, start=20)
    other = train(terminal, 40, 5)
    first, second = bring(write("logs/sweep.log", terminal.text).parent)
    assert (log_of(first)["reward"], log_of(second)["reward"]) == (rewards, other)
    assert [(one.run.label, one.run.status) for one in (first, second)] == [
        ("sweep-1", "finished"),
        ("sweep-2", "finished"),
    ]


def test_without_redraws_the_last_bar_gives_the_steps_or_else_entries_are_numbered():
    numbers, bar = range(1, 21), "100%|###| 200/200 [00:09]"
    text = "".join(f"{ {'loss': 0.1, 'reward': n, 'epoch': n / 4} }\n" for n in numbers)
    assert list(Read(write("out", text + bar)).log["loss"]) == [10 * n for n in numbers]
    tail = text.replace("'epoch': ", "'epoch': 9")  # these are not the whole training's entries
    for read in (Read(write("out", text)), Read(write("out", tail + bar))):
        assert (list(read.log["loss"]), "numbered from 1" in read.warnings[0]) == ([*numbers], True)


def verl_console(steps, planned=3):
    text = f"{RAY}Total training steps: {planned}\n{RAY}step:0 - val-core/gsm8k/acc/mean@1:0.25\n"
    for step in steps:
        text += f"\rTraining Progress:  33%|#  | {step}/{planned} [00:09<00:18]"
        text += f"{RAY}step:{step} - critic/score/mean:np.float64(0.{step}) - actor/lr:1e-06"
        text += " - actor/grad_norm:tensor(inf, device='cuda:0') - a/b:__import__('os').abort()\n"
        text += f"{RAY}[response] First step:1 - 3/4 of the numbers\n"
    return text


@pytest.mark.parametrize("last", [2, 3])
def test_verls_console_is_a_training_that_is_finished_only_at_its_last_step(last):
    [run] = bring(write("slurm-1.out", verl_console(range(1, last + 1))))
    log = log_of(run)
    assert log["reward"] == log["critic/score/mean"] == {n: n / 10 for n in range(1, last + 1)}
    assert (log["learning_rate"][1], log["grad_norm"][1]) == (1e-6, float("inf"))
    assert (log["val-core/gsm8k/acc/mean@1"], "a/b" in log) == ({0: 0.25}, False)
    assert run.run.status == ("finished" if last == 3 else "interrupted")


@pytest.mark.parametrize("trainer", ["trl", "verl"])
def test_damaged_console_output_still_gives_metrics(trainer):
    rng, terminal = random.Random(trainer), Terminal(500)
    train(terminal, 12, 2, evaluate_every=5)
    text = terminal.text if trainer == "trl" else verl_console([1, 2, 3])
    numbers = list(re.finditer(r"\d[\d.]*", text))
    for _ in range(150):
        start, end = rng.choice(numbers).span()
        filling = rng.choice(["", "0", "nan", "-inf", "1e999", "9" * 30, "\n", "\r"])
        read = Read(write("out", text[:start] + filling + text[end + rng.choice([0, 0, 40]) :]))
        assert read.log
        assert all(0 <= step < 10**18 for curve in read.log.values() for step in curve)


def test_other_logs_in_a_folder_are_left_alone():
    write("run/install.log", "Collecting numpy\n{'loss': 'none'}\n")
    write("run/train.log", verl_console([1]))
    result = rollbook.import_runs("run", mlflow=False)
    assert ([one.run.label for one in result.runs], result.passed_over) == (["train"], [])


@pytest.mark.parametrize(("count", "status"), [(4, "finished"), (3, "interrupted")])
def test_tinkers_metrics_and_a_trainer_state_say_whether_they_are_complete(count, status):
    tinker = (
        {"step": n, "progress/done_frac": (n + 1) / 4, "env/all/reward/total": n}
        for n in range(count)
    )
    state = {"global_step": count, "max_steps": 4, "log_history": [{"step": 2, "reward": 1}]}
    runs = bring(write("metrics.jsonl", lines(*tinker)), write("state.json", json.dumps(state)))
    assert [one.run.status for one in runs] == [status] * 2
    assert runs[0].mean_logged_reward == (count - 1) / 2


def rollouts(key, steps, **fields):
    return [
        {"task": f"{fields.get('split')}-{n}", key: step, "reward": float(n < step)} | fields
        for step in steps
        for n in range(4)
    ]


@pytest.mark.parametrize("key", ["train_step", "step", "global_step"])
@pytest.mark.parametrize("is_chat", [False, True])
def test_lines_with_steps_are_a_training_and_its_held_out_lines_are_checkpoints(key, is_chat):
    records = rollouts(key, (1, 2, 3)) + rollouts(key, (0, 3), split="validation")
    for record in records if is_chat else ():
        record["messages"] = [{"role": "user", "content": record.pop("task")}]
    records[0][key], records[1][key] = "1", 1.0
    training, before, after = bring(write("run.jsonl", lines(*records)))
    assert (training.run.kind, before.run.name, after.run.name) == ("train", "run@0", "run@3")
    log = log_of(training)
    assert log["mean_total_reward"] == {1: 0.25, 2: 0.5, 3: 0.75}
    assert log["checkpoint/mean_total_reward"] == {0: 0, 3: 0.75}
    assert not any(one.is_new or "earlier" in str(one.warnings) for one in bring("run.jsonl"))


def test_lines_of_one_step_are_an_evaluation_and_stay_in_their_order():
    records = [*rollouts("train_step", [5], split="test"), *rollouts("train_step", [5])][::-1]
    read = Read(write("file", lines(*records)))
    assert [run.kind for run in read.runs] == ["import"]
    assert [one.task for one in read.episodes] == [record["task"] for record in records]


def test_checkpoints_that_share_a_file_are_told_apart_and_overlap_is_noticed():
    records = [collected(1, train_step=1), *(collected(n, checkpoint_step=n) for n in (1, 30))]
    _, seen, unseen = bring(write("two.jsonl", lines(*records)))
    assert (seen.run.name, seen.run.params, unseen.run.params) == ("two@1", {"held_out": False}, {})


@pytest.mark.slow
def test_show_and_evidence_work_on_imported_trainings(call):
    write("console.log", verl_console([1, 2]))
    write("run.jsonl", lines(*rollouts("step", (1, 2, 3)), *rollouts("step", (0, 3), split="val")))
    bring("console.log", "run.jsonl")
    assert "2 of 3" in call("show", "console").stdout
    assert "0.75" in call("show", "run@3").stdout
    for name in ("console", "run"):
        rollbook.evidence(name, output_dir=name)
        assert Path(name, "training_curve.png").exists()


@pytest.mark.parametrize("step", ["Step", "train/global_step"])
def test_a_chart_of_one_run_from_weights_and_biases_has_its_metrics_own_names(step):
    names = ["train/global_step", "train/reward", "train/rewards/format/mean"]
    header = [f"lr 1 - B - {name}{end}" for name in names for end in ("", "__MIN", "__MAX")]
    rows = [[step, *header], [5, 5, 5, 5, 0.5, 0, 1, 0.25, 0, 1]]
    read = Read(write("chart.csv", "".join(",".join(map(str, row)) + "\n" for row in rows)))
    read.log.pop("global_step", None)
    assert (read.log, read.warnings) == ({"reward": {5: 0.5}, "rewards/format/mean": {5: 0.25}}, [])


@pytest.mark.parametrize(
    ("header", "likely"),
    [
        ("Step,Wall time,Value", "value"),
        ("step,loss,Mean Reward", "mean_reward"),
        ("Step,a - reward,b - reward", "a_-_reward or b_-_reward"),
    ],
)
def test_a_reward_under_an_unknown_name_is_pointed_out(header, likely):
    [warning] = Read(write("log.csv", f"{header}\n1,2,3\n2,3,4\n")).warnings
    assert f"if it is {likely}, rename that column" in warning
