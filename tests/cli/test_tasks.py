"""Choosing tasks and episodes to train on."""

import bz2
import csv
import gzip
import io
import json
import lzma
import random
from pathlib import Path

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest

import rollbook
from rollbook.analysis.tasks import _status, final_answer
from rollbook.errors import InputError
from tests.toys import record
from tests.trainings import add_checkpoint, add_training


def tries(task, passes, prompt=None, reply=None, **fields):
    """An episode for each digit of `passes`, where x is an error."""
    for at, digit in enumerate(passes):
        asked = [{"role": "user", "content": prompt or f"Solve {task}."}]
        said = {"role": "assistant", "content": reply or f"Try {at}"}
        result = (
            {"error": "down"}
            if digit == "x"
            else {"total_reward": int(digit), "success": int(digit)}
        )
        yield {"task": task, "messages": [*asked, said]} | result | fields


def run(label="run", fields=None, **tasks):
    episodes = [one for task, passes in tasks.items() for one in tries(task, passes)]
    return record(episodes, label, **fields or {})


def labels(*runs, **options):
    return {one.task: " ".join(one.labels) for one in rollbook.tasks(*runs, **options).tasks}


def test_one_run_has_statuses_and_an_error_is_no_failure(home, call):
    run(a="1111", b="0110", c="0000", d="11x1", e="xx")
    found = json.loads(call("tasks", "run", "--json").stdout)
    assert {one["task"]: (one["status"], one["pass_rate"]) for one in found["tasks"]} == {
        "a": ("always", 1),
        "b": ("mixed", 0.5),
        "c": ("never", 0),
        "d": ("always", 1),
        "e": ("unscored", None),
    }
    assert "Tasks: 2 always, 1 mixed, 1 never, 1 unscored." in call("tasks", "run").stdout
    assert labels("run", only=["never", "mixed"], without="never") == {"b": "mixed"}


def test_two_runs_show_what_was_learned():
    run("old", a="0000", b="1111", c="0100", d="1111", e="0" * 16)
    run("new", a="1111", b="0000", c="1101", d="1111", e="1110" * 4, f="1")
    expected = {"a": "learned", "b": "forgotten", "c": "mixed", "d": "always", "e": "learned"}
    assert labels("old", "new") == expected | {"f": "always"}
    assert labels("new", "old")["a"] == "forgotten"
    assert labels("old", "new", "new")["a"] == "mixed"


def test_a_training_shows_the_latest_change_and_seldom_one_by_luck():
    rng = random.Random(0)
    visits = {"early": "01111111", "late": "00000001", "relapse": "01111100", "wavers": "0101"}
    tasks = {task: [digit * 8 for digit in own] for task, own in visits.items()}
    tasks["wavers"] = ["01000100", "10110110"] * 3
    rollouts = [
        one
        for task, own in tasks.items()
        for step, passes in enumerate(own)
        for one in tries(task, passes, train_step=step)
    ]
    rng.shuffle(rollouts)
    record(rollouts, kind="train")
    found = {one.task: one.status for one in rollbook.tasks("run").tasks}
    assert [found[task] for task in visits] == ["learned", "learned", "forgotten", "mixed"]
    rates = {one.task: (one.first_rate, one.last_rate) for one in rollbook.tasks("run").tasks}
    assert [rates[task] for task in visits] == [(0, 1), (0, 1), (5 / 6, 0), (0.25, 0.625)]
    coins, steps = np.random.default_rng(0).integers(2, size=(3000, 32)), np.arange(32) // 8
    assert np.mean([_status(own, steps)["status"] != "mixed" for own in coins]) < 0.05


@pytest.mark.parametrize(
    ("reply", "answer"),
    [
        (r"First \boxed{1}, no: the answer is $\boxed{\frac{1}{2}}$. Step 4 done.", r"\frac{1}{2}"),
        ("<think>The answer is 3.</think> <answer>\n (B) </answer> 7", "(b)"),
        ("#### Step 1\n3 + 4 = 7\n#### 1,200", "1,200"),
        ("The answer is **New York**. It has 8 million people.", "new york"),
        ("3 - 7.5 = -4.5.", "-4.5"),
        ("The capital is **Rome**, a fine city. It is old.", "the capital is rome"),
        ("```python\nreturn n % 2\n```\nIt takes 1 line.", "return n % 2"),
        ("<think>It may be 4", ""),
    ],
)
def test_a_final_answer(reply, answer):
    assert final_answer(reply) == answer


def test_only_agreement_on_a_rejected_answer_is_suspect():
    wordings = ["So 12.", r"\boxed{12}", "The answer is 12", "It is 13"]
    episodes = [one for reply in wordings for one in tries("key", "0", reply=reply)]
    episodes += tries("hard", "0000")
    episodes += tries("few", "00", reply="5")
    episodes += tries("flaky", "0001", reply="6")
    for n in range(5):
        episodes += tries(f"gives-up-{n}", "0000", reply="No solution.")
        episodes += tries(f"choice-{n}", "0000", reply="B")
        episodes += [*tries(f"right-{n}", "1111", reply="B"), *tries(f"too-{n}", "111", reply="B")]
    record(episodes)
    suspects = {one.task: one for one in rollbook.tasks("run", only="suspect").tasks}
    assert suspects.keys() == {"key", *(f"choice-{n}" for n in range(5))}
    assert (suspects["key"].answer, suspects["key"].episode_id) == ("12", 3)
    record(episodes, "greedy", params={"temperature": 0})
    assert not labels("greedy", only="suspect")


def test_a_leak_is_found_by_prompt_and_held_out_rows_are_not_written(store):
    trained = {"0": "p", "1": "q", "2": "r"}
    held_out = {"0": "s", "7": "q", "2": "r", "9": "t"}
    rollouts = [
        one for t, prompt in trained.items() for one in tries(t, "01", prompt, train_step=int(t))
    ]
    training = add_training(store, rollouts)
    for step in (1, 2):
        episodes = [one for task, prompt in held_out.items() for one in tries(task, "01", prompt)]
        add_checkpoint(store, training, step, episodes)
    leaked = {(one.task, one.trained) for one in rollbook.tasks("grpo", only="leaked").tasks}
    assert leaked == {("1", True), ("2", True), ("7", False), ("2", False)}
    assert labels("grpo@1", only="leaked").keys() == {"7"}
    rows = [{"prompt": prompt} for prompt in "spqrtu"]
    assert rollbook.tasks("grpo", only="mixed", dataset=rows).rows == [1, 2, 3]
    assert rollbook.tasks("grpo", without="leaked", dataset=rows).rows == [1]
    rows = [{"id": task, "prompt": prompt} for task, prompt in held_out.items()]
    assert rollbook.tasks("grpo", without="leaked", dataset=rows).rows == [0, 3]


def test_a_trainers_own_evaluation_can_leak_but_a_shared_prompt_is_no_leak():
    rollouts = [*tries("row-a", "1", "p"), *tries("b", "1", "p", split="eval")]
    for n in range(8):
        rollouts += tries(n, "1", "Describe the image.", split="eval" if n % 2 else "train")
    record(rollouts, kind="train")
    assert labels("run", only="leaked").keys() == {"row-a", "b"}


def echo(prompt):
    return "yes"


def evaluate(dataset):
    rollbook.evaluate(dataset=dataset, reward="exact", policy=echo, label="run", mlflow=False)


LINES = [
    '{"answer":"yes",  "prompt":"caf\\u00e9", "n": 1.50}\r\n',
    '{"prompt":"b","answer":"no"}\n',
]
LINES += [LINES[0], '{"prompt": "é \u2028", "answer": "yes", "n": 1e400}']
TABLE = ["Sums\r\nPrompt;answer\r\n", '"a\r\n""b""";yes\r\n', "c;no\r\n;\r\n", "007; yes"]


@pytest.mark.parametrize(
    ("name", "parts", "dropped"), [("a.jsonl", LINES, 1), ("a.csv", TABLE, 2)], ids=["jsonl", "csv"]
)
@pytest.mark.parametrize("packer", [None, gzip, lzma, bz2])
def test_rows_of_text_are_written_back_byte_for_byte(call, name, parts, dropped, packer):
    name += {None: "", gzip: ".gz", lzma: ".xz", bz2: ".bz2"}[packer]
    data = "".join(parts).encode()
    Path(name).write_bytes(packer.compress(data) if packer else data)
    evaluate(name)
    call("tasks", "run", "--only", "always", "--dataset", name, "--output", f"easy-{name}")
    written = Path(f"easy-{name}").read_bytes()
    kept = "".join(parts[:dropped] + parts[dropped + 1 :])
    assert (packer.decompress(written) if packer else written) == kept.encode()


def test_any_cells_survive():
    rng = random.Random(0)
    cells = ["".join(rng.choices('ab,"\n\r\t é\x0b\x85', k=8)) for _ in range(40)]
    rows = [[f"{n}{cell}", rng.choice(["yes", "no"])] for n, cell in enumerate(cells)]
    with Path("a.tsv").open("w", newline="", encoding="utf-16") as file:
        csv.writer(file, delimiter="\t").writerows([["prompt", "answer"], *rows])
    evaluate("a.tsv")
    rollbook.tasks("run", only="never", dataset="a.tsv", output="b.tsv")
    text = io.StringIO(Path("b.tsv").read_bytes().decode(), newline="")
    assert list(csv.reader(text, delimiter="\t"))[1:] == [row for row in rows if row[1] == "no"]


def test_parquet_json_and_objects_keep_their_rows():
    rows = [
        {
            "prompt": [{"role": "user", "content": f"q{n}"}],
            "answer": "yes" if n % 2 else "no",
            "n": n,
        }
        for n in range(40)
    ]
    table = pa.Table.from_pylist(rows).replace_schema_metadata({"origin": "verl"})
    table = table.cast(table.schema.set(2, pa.field("n", pa.int8())))
    pq.write_table(table, "a.parquet", row_group_size=7)
    Path("a.json").write_text(json.dumps(rows, indent=1))
    evaluate("a.parquet")
    for given, name in (("a.parquet", "b.parquet"), ("a.json", "b.json"), (iter(rows), "b.jsonl")):
        assert rollbook.tasks("run", only="always", dataset=given, output=name).rows[:2] == [1, 3]
    written = pq.read_table("b.parquet")
    assert (written.schema.types, written.schema.metadata) == (
        table.schema.types,
        {b"origin": b"verl"},
    )
    lines = list(map(json.loads, Path("b.jsonl").read_text().splitlines()))
    assert written.to_pylist() == json.loads(Path("b.json").read_text()) == lines == rows[1::2]


def test_an_id_counts_only_with_its_prompt():
    record([*tries("0", "1", "Think. What is a?"), *tries("1", "0", "Think. What is b?")])
    rows = [{"id": 0, "question": "What is a?"}, {"id": 1, "question": "What is c?"}]
    assert rollbook.tasks("run", dataset=rows).rows == [0]
    with pytest.raises(InputError, match="no row of dataset is a task of run"):
        rollbook.tasks("run", dataset=rows[1:])


@pytest.mark.parametrize(
    ("words", "message"),
    [
        ("run --only hard", "there is no status 'hard'"),
        ("run --output b.jsonl", "give --dataset too"),
        ("run --dataset a.jsonl --output b.csv", "end its name in '.jsonl'"),
        ("run --dataset a.jsonl --output ./a.jsonl", "would overwrite"),
        ("run --dataset a.jsonl --output b.jsonl --only never", "no row of a.jsonl is chosen"),
        ("graded", "--success 'NAME>=X'"),
        ("run other", "their task ids name different problems"),
    ],
)
def test_bad_input_writes_nothing(call, words, message):
    run(a="1")
    record([{"task": "a", "total_reward": 0.3}], "graded")
    record(tries("a", "1", "Another problem"), "other")
    Path("a.jsonl").write_text(text := '{"prompt": "Solve a."}\n')
    assert message in call("tasks", *words.split(), code=2).stderr
    assert [path.read_text() for path in Path().glob("[ab].*")] == [text]


def test_filters_by_reward_and_annotation(home, call):
    record(one for n in range(4) for one in tries(n, "1", total_reward=n / 2))
    rollbook.annotate(
        "run", name="odd", function=lambda episode: episode.task in "13", mlflow=False
    )
    assert rollbook.episodes("run", min_reward=0.5, max_reward=1).ids == [2, 3]
    assert rollbook.episodes("run", max_reward=0).ids == [1]
    assert rollbook.episodes("run", annotation="odd").ids == [2, 4]
    exported = call("export", "run", "--annotation", "odd=false", "--min-reward", "0.1").stdout
    assert json.loads(exported)["task"] == "2"
    assert "no episode has 'od'" in call("export", "run", "--annotation", "od", code=2).stderr
    assert "give a number" in call("episodes", "run", "--min-reward", "nan", code=2).stderr


def exported(call, *words):
    return list(map(json.loads, call("export", *words).stdout.splitlines()))


def test_pairs_and_best_episodes_come_only_from_what_was_trained_on(store, call):
    rollouts = [
        *tries("a", "0x1", train_step=1),
        *tries("a", "0", reply="hack", total_reward=9, train_step=1),
        *tries("a", "1", reply="later", total_reward=2, train_step=2),
        *tries("tied", "11", train_step=2),
        *tries("same", "01", reply="Same", train_step=2),
        *tries("broken", "xx", train_step=2),
        *tries("own-eval", "01", train_step=2, split="eval"),
    ]
    add_checkpoint(store, add_training(store, rollouts), 2, list(tries("held-out", "01")))
    assert exported(call, "grpo", "--format", "pairs") == [
        {
            "prompt": [{"role": "user", "content": "Solve a."}],
            "chosen": [{"role": "assistant", "content": "Try 2"}],
            "rejected": [{"role": "assistant", "content": "Try 0"}],
        }
    ]
    best = exported(call, "grpo", "--format", "chat", "--best-of")
    assert [(one["task"], one["total_reward"]) for one in best] == [
        ("a", 2),
        ("tied", 1),
        ("same", 1),
    ]
    assert exported(call, "grpo", "--best-of", "--failed", "--task", "a")[0]["total_reward"] == 9
    refusal = call("export", "grpo", "--format", "pairs", "--succeeded", "--output", "p", code=2)
    assert "no two replies" in refusal.stderr
    assert not Path("p").exists()


def test_only_a_question_about_leaks_is_told_that_none_could_be_found():
    run(a="110", b="000")
    assert "leak" not in repr(rollbook.tasks("run"))
    for asked in ({"only": "leaked"}, {"without": "leaked"}):
        assert "To find leaks" in repr(rollbook.tasks("run", **asked))
