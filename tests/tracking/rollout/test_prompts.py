"""The model gets the whole problem of a dataset's row, or the command is refused."""

import base64
import io
import json
import re
import shlex
from pathlib import Path

import pandas as pd
import pytest
from hypothesis import given
from hypothesis import strategies as st
from PIL import Image

import rollbook
from rollbook.errors import InputError
from tests.tracking.rollout.test_datasets import evaluate, never, read, write_lines

PLANETS = {"question": "Which is farthest?", "choices": ["Mars", "Neptune"], "answer": "B"}
LISTED = "Which is farthest? A. Mars\nB. Neptune"


def sent(rows, **options):
    dataset = read(rows, **options)
    return dataset.reward_input(dataset.problems[0]).prompt


@pytest.mark.parametrize(
    ("row", "prompt"),
    [
        (PLANETS, LISTED),
        ({"question": "Which is farthest?", "Options": ["(A) Mars", "(B) Neptune"]}, LISTED),
        ({"question": "Which is farthest?", "options": {"A": "Mars", "B": "Neptune"}}, LISTED),
        (
            {"question": "Which is farthest?", "A": "Mars", "B": "Neptune"},
            LISTED.replace("\n", " "),
        ),
        ({"problem": "Pick", "choices": {"text": ["x", "y"], "label": [1, 2]}}, "Pick 1. x\n2. y"),
        ({"question": "Even?", "choices": [3, 4]}, "Even? A. 3\nB. 4"),
        ({"Body": "Al has 3.", "Question": "How many?"}, "Al has 3. How many?"),
        ({"instruction": "Add {these}.", "input": "1, 2"}, "Add {these}. 1, 2"),
        ({"instruction": "Say it's 3.", "input": ""}, "Say it's 3. "),
        ({"PASSAGE": "P.", "question": "Q?", "options": "A) x B) y"}, "P. Q? A) x B) y"),
    ],
)
def test_a_prompt_that_lacks_part_of_its_problem_is_refused_with_a_template_that_works(row, prompt):
    with pytest.raises(InputError, match="would not see") as refusal:
        evaluate([row], never)
    assert not Path("called").exists()
    template, column = re.search(
        "template (.*), or --prompt-column (.*) to", str(refusal.value)
    ).groups()
    assert sent([row], prompt_template=shlex.split(template)[0])[0]["content"] == prompt
    if row.get("input") != "":
        assert sent([row], prompt_column=column)[0]["content"] != prompt


@pytest.mark.parametrize(
    "row",
    [
        {"question": "Mars or\nNeptune?", "choices": ["Mars", "or Neptune"]},
        {"question": "Why?", "context": None, "input": " "},
        {"question": "Their sum?", "a": 3, "b": 4},
        {"prompt": "Why?", "context": "Kept for the reward."},
        {"prompt": "Fix it.", "image": "python:3.11"},
    ],
)
def test_other_columns_that_add_nothing_are_no_reason_to_refuse(row):
    assert sent([row])[0]["content"] == next(iter(row.values()))


def test_a_later_row_that_lacks_its_context_is_found():
    rows = [{"question": f"Q{n}", "context": "Given." if n == 400 else ""} for n in range(500)]
    with pytest.raises(InputError, match="context"):
        read(rows)


@given(st.text(), st.text("{}\\ ^_2\n"))
def test_a_template_replaces_columns_and_nothing_else(value, rest):
    template = r"{q} \boxed{} \boxed{answer} {2}" + rest
    [message] = sent([{"q": f"?{value}", "answer": "7"}], prompt_template=template)
    assert message["content"] == "?" + value + template.removeprefix("{q}")


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"prompt_template": "{question} {choice}"}, r"did you mean \{choices\}"),
        ({"prompt_template": "Answer."}, "names no column"),
        ({"prompt_template": "{question}", "prompt_column": "question"}, "give either"),
    ],
)
def test_a_wrong_template_is_refused(options, message):
    with pytest.raises(InputError, match=message):
        read([PLANETS], **options)


def test_the_prompt_command_shows_what_evaluate_sends(call):
    pd.DataFrame([PLANETS | {"question": "?"}, PLANETS]).to_csv("d.csv", index=False)
    options = ["--dataset=d.csv", "--prompt-template={question} {choices}", "--system=Be brief."]
    shown = json.loads(call("prompt", *options, "--seed=1").stdout)
    call("evaluate", *options, "--reward=exact", f"--policy={__name__}:never", "--no-mlflow")
    [episode] = [one for one in rollbook.episodes("model") if one.task == shown["task"]]
    assert shown["messages"] == episode.turns[0].messages
    assert shown["messages"][1]["content"] == LISTED
    assert "no row 2" in call("prompt", *options, "--seed=2", code=2).stderr
    assert "is for --dataset" in call("prompt", options[1], code=2).stderr


@pytest.mark.parametrize("option", ["--dataset", "--policy", "--completion-command"])
def test_a_repeated_option_is_refused(call, option):
    assert "given 2 times" in call("evaluate", option, "a", option, "b", code=2).stderr


def picture(colour, kind="PNG"):
    buffer = io.BytesIO()
    Image.new("RGB", (4, 4), colour).save(buffer, kind)
    return buffer.getvalue()


def url_of(colour):
    return f"data:image/png;base64,{base64.b64encode(picture(colour)).decode()}"


def names_colours(messages):
    """Each part of the last message in order, with an image as its colour."""

    def name(part):
        if part["type"] == "text":
            return part["text"]
        data = base64.b64decode(part["image_url"]["url"].partition(",")[2])
        return "red" if Image.open(io.BytesIO(data)).getpixel((0, 0))[0] else "blue"

    return "|".join(map(name, messages[-1]["content"]))


def asking(*content):
    return [{"role": "user", "content": list(content)}]


TEXT = {"type": "text", "text": "Which?"}
LAYOUTS = {
    "openai": lambda colour: {
        "prompt": asking({"type": "image_url", "image_url": {"url": url_of(colour)}}, TEXT)
    },
    "trl": lambda colour: {
        "prompt": asking({"type": "image", "text": None}, TEXT),
        "images": [Image.new("RGB", (4, 4), colour)],
    },
    "trl-text": lambda colour: {"prompt": "Which?", "image": Image.new("P", (4, 4), colour)},
    "verl": lambda colour: {
        "prompt": [{"role": "user", "content": "<image>Which?"}],
        "images": [{"bytes": picture(colour), "path": None}],
    },
    "bmp": lambda colour: {"question": "Which?", "image": picture(colour, "BMP")},
    "base64": lambda colour: {"question": "Which?", "image": url_of(colour).partition(",")[2]},
}


@pytest.mark.parametrize("layout", LAYOUTS)
def test_images_reach_the_model_and_tell_tasks_apart(layout):
    rows = [LAYOUTS[layout](colour) for colour in ("red", "blue")]
    episodes = list(evaluate(rows, names_colours, reward=lambda completion: 1).episodes())
    assert [one.turns[0].completion for one in episodes] == ["red|Which?", "blue|Which?"]
    assert episodes[0].task != episodes[1].task


def test_image_files_lie_beside_the_dataset_and_count_by_their_content():
    Path("data").mkdir()
    row = {
        "prompt": "<image> or <image>?",
        "images": ["a.png", "b.png"],
        "answer": "red| or |blue|?",
    }
    write_lines("data/d.jsonl", [row])
    Path("data/a.png").write_bytes(picture("red"))
    with pytest.raises(InputError, match=r"line 1 has an image.*no file b\.png"):
        evaluate("data/d.jsonl", never)
    episodes = []
    for colour in ("blue", "red"):
        Path("data/b.png").write_bytes(picture(colour))
        episodes += evaluate("data/d.jsonl", names_colours).episodes()
    assert [one.success for one in episodes] == [True, False]
    assert episodes[0].task != episodes[1].task


def test_a_template_places_the_images_of_other_columns():
    row = {"question": "Which?", "figure": {"bytes": picture("red"), "path": "f.png"}}
    with pytest.raises(InputError, match=r"--prompt-template '\{figure\} \{question\}'"):
        read([row])
    assert names_colours(sent([row], prompt_template="{question}{figure}")) == "Which?|red"


@pytest.mark.parametrize(
    ("change", "options", "message"),
    [
        ({"prompt": "<image><image>?"}, {}, "has 1 images.*places for 2"),
        ({"images": [b"not a picture"]}, {}, "cannot be read"),
        ({"videos": ["a.mp4"]}, {}, "only text and images"),
        ({}, {"policy": never}, "cannot be sent"),
        ({}, {"policy": None, "completion_command": "touch called"}, "cannot be sent"),
    ],
)
def test_images_that_would_not_arrive_are_refused(change, options, message):
    row = LAYOUTS["verl"]("red") | {"answer": "red"} | change
    with pytest.raises(InputError, match=message):
        evaluate([row], **{"policy": names_colours} | options)
    assert not Path("called").exists()


OPENED = [{"role": "user", "content": "After A?"}, {"role": "assistant", "content": "It is"}]


def test_a_prefill_is_continued_by_a_function_and_a_command():
    rows = [{"prompt": OPENED, "answer": "B"}]
    [episode] = evaluate(rows, lambda messages: " B" if messages == OPENED else "").episodes()
    assert episode.success
    [echo] = evaluate(rows, None, completion_command="cat").episodes()
    assert echo.turns[0].completion == "User:\nAfter A?\n\nAssistant:\nIt is"


@pytest.mark.parametrize(("reply", "reward"), [("B", 0), ("Hm.</think>B", 1)])
def test_a_prefill_may_open_the_reasoning(reply, reward):
    rows = [{"prompt": [OPENED[0], {"role": "assistant", "content": "<think>So"}], "answer": "B"}]
    assert evaluate(rows, lambda: reply).metrics["mean_total_reward"] == reward


def test_the_answer_of_a_whole_conversation_is_never_sent():
    answered = [OPENED[0], {"role": "assistant", "content": "It is B."}]
    assert sent([{"messages": answered, "answer": "B"}]) == OPENED[:1]
    with pytest.raises(InputError, match="name the column prompt"):
        read([{"messages": OPENED, "answer": "B"}])


@pytest.mark.slow
def test_a_saved_dataset_is_read_by_its_folder_its_split_or_its_file():
    from datasets import Dataset, DatasetDict

    rows = [{"prompt": f"Q{n}", "answer": "7"} for n in range(6)]
    whole, other = Dataset.from_list(rows), Dataset.from_list(rows[:1])
    whole.save_to_disk("shards", num_shards=3)
    DatasetDict(train=other, test=whole).save_to_disk("splits")
    DatasetDict(easy=other, hard=whole).save_to_disk("levels")
    pd.DataFrame(rows).to_feather("d.feather")
    Path("d.json").write_text(json.dumps({"canary": "x", "examples": rows}))
    names = ["shards", "splits", *Path("levels/hard").glob("*.arrow"), "d.feather", "d.json"]
    assert {read(name).order_hash for name in names} == {read(rows).order_hash}
    with pytest.raises(
        InputError, match="splits easy, hard: give one, as in --dataset levels/easy"
    ):
        read("levels")


def test_the_tasks_of_a_templated_run_are_found_in_their_file(call):
    rows = [{"instruction": f"Say {n}.", "input": "", "answer": str(n)} for n in range(2)]
    Path("d.json").write_text(json.dumps({"examples": rows}))
    evaluate(
        "d.json", lambda sample: str(sample), prompt_template="{instruction} {input}", samples=2
    )
    call("tasks", "model", "--dataset=d.json", "--output=kept.json")
    assert json.loads(Path("kept.json").read_text()) == rows


@pytest.mark.parametrize(
    ("template", "prompt"),
    [
        (r"{question}\n{choices}\n\nAnswer:", LISTED.replace("? ", "?\n") + "\n\nAnswer:"),
        (r"{question}\nnow\ne. none", "Which is farthest?\nnow\ne. none"),
        (r"{question} $\nu \ne \nabla \neq 1$", r"Which is farthest? $\nu \ne \nabla \neq 1$"),
        ("{question}\nprint('a\\nb')", "Which is farthest?\nprint('a\\nb')"),
    ],
)
def test_a_line_break_may_be_typed_as_in_a_shell(template, prompt):
    assert sent([PLANETS], prompt_template=template)[0]["content"] == prompt
