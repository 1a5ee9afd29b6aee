"""Files as people really save them read like clean ones."""

import gzip
import json
import math

import pytest

from rollbook import InputError
from tests.tracking.files.common import COMPRESSORS
from tests.tracking.formats.common import FORMATS, LOG, LOGGED, Read, collected, lines, write

RECORDS = [collected(1), collected(2, 3.0)]
SAVED = {
    "bom": lambda text: text.encode("utf-8-sig"),
    "utf-16": lambda text: text.encode("utf-16"),
    "utf-16-be": lambda text: text.encode("utf-16-be"),
    "cp1252": lambda text: text.encode("cp1252"),
    "crlf": lambda text: text.replace("\n", "\r\n"),
    "blank-lines": lambda text: "\n" + text.replace("\n", "\n \n"),
    "no-last-newline": str.rstrip,
    **{name: lambda text, by=by: by(text.encode()) for name, by in COMPRESSORS.items()},
    "all": lambda text: gzip.compress(text.replace("\n", "\r\n\r\n").encode("utf-16")),
}


@pytest.mark.parametrize("name", SAVED)
def test_however_it_was_saved_it_reads_the_same(name):
    saved, is_same_text = SAVED[name], name not in ("blank-lines", "no-last-newline", "all")
    for text in (lines(*RECORDS), LOG, (FORMATS / "llm_rollout.json").read_text()):
        clean, other = Read(write("clean", text)), Read(write("other", saved(text)))
        assert (other.episodes, other.log, other.warnings) == (clean.episodes, clean.log, [])
        assert other.hash == clean.hash or not is_same_text


@pytest.mark.parametrize(
    "text",
    [
        json.dumps(RECORDS),
        json.dumps(RECORDS, indent=1, sort_keys=True),
        "\n".join(json.dumps(record, indent=2) for record in RECORDS),
        lines(*RECORDS).replace("true", "True").replace("false", "False").replace("null", "None"),
        lines(*RECORDS).replace("true", "1").replace("false", "0"),
        lines(*RECORDS).replace("true", '"true"').replace("false", '"False"'),
        "\ufeff" + lines(RECORDS[0]) + "\ufeff" + lines(RECORDS[1]),
    ],
    ids=["list", "sorted", "indented", "python", "ones", "quoted", "joined"],
)
def test_json_in_another_layout(text):
    assert Read(write("other", text)).episodes == Read(write("clean", lines(*RECORDS))).episodes


def test_other_content_is_another_run():
    others = [RECORDS, RECORDS[:1], [RECORDS[0], collected(2, 3.5)]]
    assert len({Read(write("file", lines(*records))).hash for records in others}) == 3


def test_nan_and_infinity_are_kept():
    text = '{"seed": 1, "total_reward": NaN}\n{"seed": 2, "total_reward": "-Infinity"}\n'
    assert repr([e.total_reward for e in Read(write("file", text)).episodes]) == "[nan, -inf]"
    log = Read(write("log", "step,loss\n1,NaN\n2,Infinity\n3,-inf\n4,n/a\n")).log
    assert repr(log) == repr({"loss": {1: math.nan, 2: math.inf, 3: -math.inf}})


@pytest.mark.parametrize(
    "text",
    [
        LOG.replace(",", ";"),
        LOG.replace(",", "\t"),
        LOG.replace(",", ", "),
        LOG.replace(",", ";").replace(".", ","),
        'step,loss,reward\n1,"0,5","-1,25"\n2,"0,25",\n3,"1,5e-3",2\n',
        "Training log, second step of the plan\n\n" + LOG,
        "sep=;\n" + LOG.replace(",", ";"),
        LOG.replace("step,loss,reward", " Step , LOSS,Reward "),
        LOG.replace("step,loss,reward", "train/global_step,train/loss,train/reward"),
        LOG.replace("\n", ",,\n") + ",,,,\n",
        ",step,loss,reward\n0,1.0,0.5,−1.25\n1,2.0,25%,\n2,3.0,0.0015,2\n",
        LOG.replace("2,0.25", "step,loss,reward\n2,0.25"),
        "step,name,value\n1,loss,0.5\n1,reward,-1.25\n2,loss,.25\n3,loss,.0015\n3,reward,2\n",
        "step,loss,reward\n3,1.5e-3,2\n2,0.25,\n1,0.5,-1.25\n",
    ],
)
def test_a_log_in_another_layout(text):
    read = Read(write("log", text))
    assert (read.log, read.warnings) == (LOGGED, [])


@pytest.mark.parametrize(
    ("cells", "values"),
    [
        (["1,234", "0,5"], [1.234, 0.5]),
        (["1,234", "0.5"], [1234, 0.5]),
        (["1.234", "2.345,5"], [1234, 2345.5]),
        (["1.234", "7"], [1.234, 7]),
        (["1 234,5", "True"], [1234.5, 1]),
    ],
)
def test_the_rest_of_a_file_decides_the_decimal_mark(cells, values):
    text = "step;n\n" + "".join(f"{step};{cell}\n" for step, cell in enumerate(cells))
    assert list(Read(write("log", text)).log["n"].values()) == values


@pytest.mark.parametrize(
    ("text", "cause"),
    [
        ("step;tokens\n1;7\n2;1,234\n", r"line 3 .*tokens is '1,234', which is ambiguous"),
        ("step,loss\n1,0,5\n2,0,4\n", "line 2 has 3 cells.*decimal comma"),
        ("step,loss,Loss\n1,2,3\n", "line 1 has two columns named 'loss'"),
        ("step,loss\n1,2\n2,#DIV/0!\n3,1\n", "line 3 .*loss must be a number, not '#DIV/0!'"),
        ("step,loss\n1.5,2\n", "line 2 .*step must be a whole number"),
        ('step,loss\n1,"2\n2,1\n', "line 2 opens a quote"),
        ("epoch,loss\n1,2\n", "table with a step column"),
        ("task,train_step,total_reward\na,1,2\n", "table of episodes.*--format jsonl"),
    ],
)
def test_where_a_table_is_ambiguous_the_message_names_the_cause(text, cause):
    with pytest.raises(InputError, match=cause):
        Read(write("log", text))


def test_a_resumed_log_takes_the_later_rows_and_says_so():
    read = Read(write("log", "step,loss,kl\n1,9,9\n2,9,9\n3,9,9\n2,5,\n3,5,5\n4,5,5\n"))
    assert read.log == {"loss": {1: 9, 2: 5, 3: 5, 4: 5}, "kl": {1: 9, 3: 5, 4: 5}}
    [warning] = read.warnings
    assert "starts over at step 2" in warning
    assert "replace the earlier ones at 2 steps" in warning


def test_an_evaluation_row_at_the_same_step_is_not_a_restart():
    read = Read(write("log", "step,epoch,loss,eval_loss\n1,1,9,\n1,1,,7\n"))
    assert (read.log["loss"], read.log["eval_loss"], read.warnings) == ({1: 9}, {1: 7}, [])


def test_columns_of_text_are_kept_as_settings_or_named():
    read = Read(write("log", "step,loss,model,phase\n1,2,tiny,warm\n2,1,tiny,hot\n"))
    assert (list(read.log), read.run.params) == (["loss"], {"model": "tiny"})
    assert read.warnings == ["log has text columns, which are not imported: phase"]
