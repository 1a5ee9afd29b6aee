"""Files that could be mistaken for another format, or for one another."""

import json
import random
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbook
from tests.toys import record
from tests.tracking.formats.common import LOG, Read, bring, by_name, collected, lines, write


@pytest.mark.parametrize("form", ["csv", "parquet"])
def test_exported_tables_are_not_mistaken_for_trl_tables(form, call):
    turns = [{"prompt": "p", "completion": "c"}]
    record([{"seed": 1, "train_step": 3, "total_reward": 1, "turns": turns}])
    call("export", "latest", "--output", f"run.{form}")
    with pytest.raises(rollbook.InputError, match=r"table of episodes.*--format jsonl"):
        bring(f"run.{form}")


def test_files_of_one_name_get_their_folders():
    write("old/base/episodes.jsonl", lines(collected(1)))
    write("old/tuned/episodes.jsonl", lines(collected(2)))
    assert [one.run.label for one in bring("old")] == ["base-episodes", "tuned-episodes"]


def test_resumed_attempts_get_a_warning():
    [spliced] = bring(write("again.csv", f"{LOG}1,0.1,0.1\n"))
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


@pytest.mark.parametrize(
    "text",
    [
        "episode,total_reward,steps\n0,-2.5,30\n1,-1,30\n2,0.5,30\n",
        "episode,reward,steps\n" + "".join(f"{n},1,{n + (n == 5)}\n" for n in range(20)),
        "reward,steps\n1,12\n0,30\n1,7\n0,25\n1,9\n",
        "step,reward\n" + "".join(f"{n // 8},{int(n == 3)}\n" for n in range(32)),
        "step,name,value\n" + "".join(f"{n // 4},{'ab'[n % 2]},{n}\n" for n in range(16)),
        lines(*({"step": 1, "output": "text", "score": n % 2} for n in range(4))),
    ],
    ids=["capped", "numbered", "lengths", "per-step", "long", "json"],
)
def test_a_table_of_episodes_is_not_mistaken_for_a_resumed_log(text):
    with pytest.raises(rollbook.InputError, match=r"table of episodes.*name a column .* 'step'"):
        Read(write("file", text))


def test_the_fix_for_a_table_of_episodes_keeps_every_row():
    read = Read(write("file", "step,total_reward,steps\n0,-2.5,30\n1,-1,30\n"))
    assert read.log == {"total_reward": {0: -2.5, 1: -1}, "steps": {0: 30, 1: 30}}


@pytest.mark.parametrize("seed", range(10))
def test_a_log_that_was_resumed_or_sorted_by_metric_keeps_every_metric(seed):
    rng = random.Random(seed)
    steps = [*range(1, 20), *range(rng.randint(1, 19), 30)] if seed % 2 else range(1, 30)
    rows = [(step, name, rng.randrange(99)) for step in steps for name in "abc"]
    expected = by_name((name, value, step) for step, name, value in rows)
    if not seed % 2:
        rows.sort(key=lambda row: row[1])
    read = Read(write("log", "step,key,value\n" + "".join(f"{s},{n},{v}\n" for s, n, v in rows)))
    assert read.log == expected
    assert seed % 2 or not read.warnings


TABLE = "step,prompt,completion,Right,gold,advantage\n1,Add.,42,1,42,0.7\n1,Add.,41,0,42,-0.7\n"


def test_without_a_log_the_reward_is_stated_or_the_table_is_refused():
    def rewards(text=TABLE, **columns):
        return [one.total_reward for one in Read(write("table.csv", text), **columns).episodes]

    with pytest.raises(rollbook.InputError, match=r"out of gold, right: .*--column reward="):
        rewards()
    assert rewards(reward="Right") == [1, 0]
    assert rewards(reward="2 * right + -0.5*gold") == [-19, -21]
    for wrong in ("wrong", "x*right", "right+", "nan*right"):
        with pytest.raises(rollbook.InputError, match=r"--column reward: .* has gold, right, not"):
            rewards(reward=wrong)
    stated = Read(write("table.csv", TABLE.replace("Right", "reward"))).episodes[0]
    assert (stated.total_reward, stated.terms, stated.outcomes) == (1, {}, {"gold": 42})


def test_a_batch_that_trl_wrote_again_is_stored_once_and_an_evaluations_is_not_trained_on():
    history = []
    # At step 3 the model says exactly the same again, and the log shows that it generated anew.
    for step, (answer, logged) in enumerate(["a ", "a-", "a ", "be", "b-"], start=1):
        write(f"out/completions_{step}.csv", f"step,prompt,completion,r\n{step},Q,{answer},NaN\n")
        names = {" ": ["reward", "rewards/r/mean"], "-": ["loss"], "e": ["eval_reward"]}[logged]
        history.append({"step": step} | dict.fromkeys(names, 1.0))
    assert [one.train_step for one in Read("out").episodes] == [1, 4]
    write("out/trainer_state.json", json.dumps({"log_history": history}))
    found = [(one.train_step, one.split) for one in Read("out").episodes]
    assert found == [(1, "train"), (3, "train"), (4, "eval")]


def test_with_a_log_only_its_reward_functions_count_and_with_their_weights():
    write("out/completions_1.csv", TABLE)
    history = [{"step": n, "rewards/Right/mean": 1 / n, "reward": 2 / n} for n in (1, 2)]
    write("out/trainer_state.json", json.dumps({"log_history": history}))
    read = Read("out")
    assert ([one.total_reward for one in read.episodes], read.warnings) == ([2, 0], [])
    kept = {"gold": 42, "advantage": 0.7, "unweighted_rewards": {"right": 1}}
    assert read.episodes[0].metadata == kept


def test_the_rest_of_a_table_decides_what_a_comma_means():
    text = "step;prompt;completion;points\n1;Add.;1,5;1,250\n"
    with pytest.raises(rollbook.InputError, match=r"line 2 .*'1,250', which is ambiguous"):
        Read(write("table", text))
    for other, expected in (("0.5", 1250), ("0,5", 1.25)):
        assert (
            Read(write("table", f"{text}1;Add.;4;{other}\n")).episodes[0].total_reward == expected
        )


def test_a_table_that_has_lost_its_images_says_so():
    prompt = [{"role": "user", "content": [{"type": "image"}]}]
    row = {"step": 1, "prompt": prompt, "completion": "a cat", "right": 1.0}
    pq.write_table(pa.Table.from_pylist([row]), "table")
    assert "differ only in an image" in Read("table").warnings[0]
