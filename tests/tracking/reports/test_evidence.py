"""The evidence folder of a collider training, against values computed independently here."""

import csv
import html
import json
import random
import re
import statistics
from collections import defaultdict
from types import SimpleNamespace

import numpy as np
import pytest
from PIL import Image
from scipy import stats

import rollbook
from rollbook.analysis.estimates import mean_estimate
from rollbook.api.export import evidence
from rollbook.reports.evidence import pictures
from rollbook.reports.evidence.folder import write_folder
from rollbook.results.training import Training
from rollbook.settings import Home
from rollbook.store.database import Store
from tests.pages import read_list, read_pages
from tests.trainings import add_checkpoint, add_training, logged, trainer_log

pytestmark = pytest.mark.slow

HEADERS = {
    "training_log.csv": "step,epoch,loss,reward,reward_std,kl,grad_norm,learning_rate,wall_time_s",
    "reward_components.csv": "step,n,mean_cumulative,mean_terminal,mean_step_shaping,"
    "discovered_rate,mass_correct_rate,channel_correct_rate,spin_correct_rate,parsed_rate,"
    "mean_n_steps,",
    "checkpoint_evals.csv": "step,fraction_done,episodes,mean_reward,success_rate,mass_acc,"
    "channel_acc,",
}
PICTURES = (
    *("training_curve", "reward_components", "checkpoint_progression"),
    *("before_after_summary", "reward_distribution"),
)
OTHERS = (
    *("pre_eval.jsonl", "post_eval.jsonl", "before_after_metrics.json"),
    *("sample_trajectories.md", "report.html"),
)
TRAINED, HELD_OUT = range(6), range(6, 14)


@pytest.fixture(scope="module")
def made(tmp_path_factory):
    """A policy that acts less and less at random, logged at steps 2, 3 and 6 of a planned 8."""
    root, rng = tmp_path_factory.mktemp("evidence"), random.Random(0)
    options = {"seeds": range(14), "difficulty": "easy", "home": root / "source", "mlflow": False}
    sources = [rollbook.evaluate("collider", name, **options) for name in ("random", "heuristic")]
    poor, good = (list(source.episodes()) for source in sources)

    def roll_out(seed, skill, **fields):
        return (good if rng.random() < skill else poor)[seed].model_copy(update=fields)

    rollouts = [
        roll_out(seed, step / 7, train_step=step, group=str(seed), split="train")
        for step in range(1, 7)
        for seed in rng.sample(TRAINED, 3)
        for _ in range(2)
    ]
    metrics = [
        *trainer_log(rollouts, [2, 3, 6]),
        *logged(4, eval_reward=9.0, epoch=0.5, wall_time_s=3.0),
        *logged(5, mean_total_reward=1.0),
        *logged(7, train_loss=0.1, train_runtime=9.0, epoch=1.0),
    ]
    evaluated = {
        step: [roll_out(seed, step / 8) for seed in HELD_OUT for _ in range(2)]
        for step in (0, 3, 7)
    }
    with Store(Home.locate(root / "home"), write=True) as store:
        about = sources[0].run.model_dump(include={"env", "env_traits"})
        its_own = roll_out(0, 1, train_step=2, split="eval")
        run = add_training(store, [*rollouts, its_own], metrics, params={"max_steps": 8}, **about)
        for step, episodes in evaluated.items():
            add_checkpoint(store, run, step, episodes)
        result = evidence("grpo", output_dir=root / "out", home=root / "home")
        yield SimpleNamespace(
            store=store, run=run, result=result, rollouts=rollouts, evaluated=evaluated
        )


def write_part(store, run, folder, parts):
    """As is done in the background during training."""
    written = write_folder(Training(store, run), folder, parts)
    assert not written.failed
    return written.files


def read_rows(path):
    with path.open(newline="") as file:
        rows = list(csv.DictReader(file))
    return [{name: float(cell) if cell else None for name, cell in row.items()} for row in rows]


def mean(values):
    known = [value for value in values if value is not None]
    return statistics.fmean(known) if known else None


def task_rewards(episodes):
    by_task = defaultdict(list)
    for episode in episodes:
        by_task[episode.task].append(episode.env_reward)
    return {task: mean(rewards) for task, rewards in by_task.items()}


def test_every_file_and_column_is_there(made):
    folder = made.result.folder
    expected = {*HEADERS, *(f"{name}.png" for name in PICTURES), *OTHERS}
    assert {path.name for path in folder.glob("[!.]*")} == expected
    assert set(made.result.as_dict()["files"]) == expected
    assert (made.result.left_out, made.result.warnings) == ({}, ())
    for name, header in HEADERS.items():
        assert (folder / name).read_text().startswith(header)
    for name in PICTURES:
        with Image.open(folder / f"{name}.png") as picture:
            colours = picture.convert("RGB").getcolors(2**20)
        assert sum(count for count, (red, _, blue) in colours if blue > red + 100) > 500


def test_a_row_covers_the_rollouts_since_the_last_logged_update(made):
    log = read_rows(made.result.folder / "training_log.csv")
    rows = read_rows(made.result.folder / "reward_components.csv")
    assert [row["step"] for row in log] == [row["step"] for row in rows] == [2, 3, 6]
    for steps, row, entry in zip([(1, 2), (3,), (4, 5, 6)], rows, log, strict=True):
        episodes = [episode for episode in made.rollouts if episode.train_step in steps]
        expected = {
            "n": len(episodes),
            "mean_cumulative": mean(e.env_reward for e in episodes),
            "mean_terminal": mean(e.terminal_reward for e in episodes),
            "mean_step_shaping": mean(e.env_reward - e.terminal_reward for e in episodes),
            **{f"{o}_rate": mean(e.outcomes[o] for e in episodes) for o in episodes[0].outcomes},
            "mass_correct_rate_unknown": sum(e.outcomes["mass_correct"] is None for e in episodes),
            "parsed_rate": mean(turn.parsed_ok for e in episodes for turn in e.turns),
            "mean_n_steps": mean(len(e.steps) for e in episodes),
            "mean_total_reward": entry["reward"],
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected)
        assert entry["kl"] is None
    assert any(row["mass_correct_rate_unknown"] for row in rows)


def test_checkpoints_have_intervals_over_tasks(made):
    rows = read_rows(made.result.folder / "checkpoint_evals.csv")
    for row, (step, episodes) in zip(rows, made.evaluated.items(), strict=True):
        interval = mean_estimate(np.array(list(task_rewards(episodes).values())), np.arange(8))
        expected = {
            "step": step,
            "fraction_done": step / 8,
            "episodes": 16,
            "tasks": 8,
            "mean_reward": mean(e.env_reward for e in episodes),
            "mean_reward_low": interval.low,
            "mean_reward_high": interval.high,
            "success_rate": mean(e.success for e in episodes),
            "mass_acc": mean(e.outcomes["mass_correct"] for e in episodes),
            "channel_acc": mean(e.outcomes["channel_correct"] for e in episodes),
        }
        assert {name: row[name] for name in expected} == pytest.approx(expected)


def test_the_change_is_paired_by_task(made):
    folder = made.result.folder
    metrics = json.loads((folder / "before_after_metrics.json").read_text())
    names = ["n", "mean_reward", "median_reward", "success_rate", "mass_acc", "channel_acc"]
    for key, step in (("pre", 0), ("post", 7)):
        rewards = [
            e["cumulative_reward"]
            for e in rollbook.load_episodes_jsonl(folder / f"{key}_eval.jsonl")
        ]
        assert rewards == [episode.env_reward for episode in made.evaluated[step]]
        assert list(metrics[key])[:6] == names
        assert metrics[key]["median_reward"] == pytest.approx(statistics.median(rewards))
    assert list(metrics["delta"])[:5] == names[1:]
    for name in names[1:]:
        assert metrics["delta"][name] == pytest.approx(metrics["post"][name] - metrics["pre"][name])

    before, after = (task_rewards(made.evaluated[step]) for step in (0, 7))
    test = stats.ttest_rel(list(after.values()), list(before.values()))
    change = metrics["paired"]["mean_reward"]
    assert (change["low"], change["high"]) == pytest.approx(test.confidence_interval())
    assert (change["verdict"], metrics["held_out"]) == ("better", True)

    gains = sorted((after[task] - before[task] for task in before), reverse=True)
    shown = re.findall(r"\(([-+][\d.]+)\)\.", (folder / "sample_trajectories.md").read_text())
    assert list(map(float, shown)) == pytest.approx([gains[0], gains[4], gains[-1]], abs=1e-4)


def test_the_curves_draw_the_tables_and_keep_rewards_apart_from_rates(made):
    rows = read_rows(made.result.folder / "reward_components.csv")
    figure = pictures.reward_components(Training(made.store, made.run))
    panels = {axes.get_title("left"): axes for axes in figure.axes}
    for title, names in {
        "mean reward": ("mean_cumulative", "mean_terminal", "mean_step_shaping"),
        "discovered rate": ("discovered_rate",),
    }.items():
        for line, name in zip(panels[title].lines, names, strict=True):
            assert list(line.get_xdata()) == [2, 3, 6]
            assert list(line.get_ydata()) == pytest.approx([row[name] for row in rows])


def test_outcomes_keep_their_order_where_no_environment_declared_them(made, store, tmp_path):
    run = add_training(store, made.rollouts[:12])
    [table] = write_part(store, run, tmp_path / "out", parts="tables")
    assert table.read_text().startswith(HEADERS["reward_components.csv"])
    assert [(row["step"], row["n"]) for row in read_rows(table)] == [(1, 6), (2, 6)]


def test_each_mark_of_the_report_opens_into_its_episodes(made):
    pages = read_pages(made.result.folder / "report.html")
    first = next(iter(pages.values()))
    assert "held-out tasks, grpo@7 is better" in first
    assert "The best checkpoint is step" in first
    assert any(address.startswith("/compare/task") for address in pages)
    for mark, count in (("step 1, 6 episodes", 6), ("checkpoint 0", 16)):
        address = re.search(
            rf'<a aria-label="{mark}[^"]*" href="#([^"]+)"|href="#([^"]+)" aria-label="{mark}',
            first,
        )
        held, total, listed = read_list(
            pages[html.unescape(address[1] or address[2])], made.store.home.path
        )
        assert total == len(listed) == count
        assert set() < held <= listed
