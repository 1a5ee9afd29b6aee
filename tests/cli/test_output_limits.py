"""Output that cannot be written, and results that have no end."""

import os
import signal
import subprocess
import time
import tracemalloc
from pathlib import Path

import psutil
import pyarrow.parquet
import pytest

import rollbook
from tests.conftest import ROLLBOOK, ROOT
from tests.toys import record

ENDLESS = "WITH RECURSIVE n(i) AS (SELECT 1 UNION ALL SELECT i + 1 FROM n) "
full_disk = pytest.mark.skipif(not Path("/dev/full").exists(), reason="/dev/full")


def shell(line, **variables):
    environment = os.environ | {"PYTHONPATH": str(ROOT), "R": ROLLBOOK} | variables
    return subprocess.run(line, shell=True, capture_output=True, env=environment, timeout=600)


@pytest.mark.slow
@full_disk
@pytest.mark.parametrize(
    "line",
    [
        "$R --help > /dev/full",
        "_ROLLBOOK_COMPLETE=zsh_source $R > /dev/full",
        "$R runs --json > /dev/full",
        "$R export run --format csv > /dev/full",
        "$R sql 'SELECT 1' > /dev/full",
        f"$R sql '{ENDLESS} SELECT i FROM n' --format csv > /dev/full",
        "$R sql 'SELECT 1' >&-",
    ],
)
def test_a_stdout_that_cannot_be_written_is_one_message(line):
    record([{"task": "a"}])
    done = shell(line)
    [message] = done.stderr.decode().splitlines()
    assert (done.returncode, message[:30]) == (1, "Error: cannot write to stdout ")


@pytest.mark.slow
def test_a_reader_that_leaves_early_is_no_error_and_any_encoding_will_do():
    record([{"task": "a"}], "奖")
    done = shell(f"$R sql '{ENDLESS} SELECT i FROM n' | head -3")
    assert (done.stdout.split(), done.stderr) == ([b"i", b"-----", b"1"], b"")
    assert rb"\u5956" in shell("$R runs", PYTHONIOENCODING="latin-1").stdout


@pytest.mark.parametrize("form", ["table", "csv", "json", "parquet"])
def test_no_format_holds_the_result_in_memory(home, call, form, monkeypatch):
    monkeypatch.setattr("rollbook.files.query_output._ROW_GROUP_TEXT", 100_000)
    record([{"task": "x" * 5000}])
    query = ENDLESS + "SELECT (SELECT task FROM episodes) || i AS text FROM n LIMIT "
    call("sql", query + "1", "--format", form, "--output", "warm")
    tracemalloc.start()
    try:
        call("sql", query + "2000", "--format", form, "--output", "out")
        _, peak = tracemalloc.get_traced_memory()
    finally:
        tracemalloc.stop()
    assert peak < 4_000_000  # of 10 MB
    if form == "parquet":
        assert pyarrow.parquet.read_table("out")["text"][-1].as_py().endswith("x2000")
    else:
        assert b"x2000" in Path("out").read_bytes()[-20:]


def test_an_endless_result_is_refused_in_python(home):
    record([{"task": "a"}])
    with pytest.raises(rollbook.InputError, match=r"more than 1 MB of memory: add a LIMIT"):
        rollbook.query(ENDLESS + "SELECT i FROM n", max_mb=1)
    assert len(rollbook.query(ENDLESS + "SELECT i FROM n LIMIT 1000", max_mb=1)) == 1000


@pytest.mark.slow
def test_the_default_limit_counts_the_size_of_values():
    record([{"task": "a"}])
    with pytest.raises(rollbook.InputError, match="more than 1,000 MB"):
        rollbook.query(ENDLESS + "SELECT zeroblob(50000000) FROM n")


@pytest.mark.slow
@pytest.mark.parametrize("selected", ["COUNT(*)", "i"], ids=["no-rows", "endless-rows"])
def test_ctrl_c_stops_an_endless_query_and_keeps_the_old_output(home, selected):
    record([{"task": "a"}])
    Path("out.csv").write_text("old")
    query = f"{ENDLESS} SELECT {selected} FROM n"
    with subprocess.Popen(
        [ROLLBOOK, "sql", query, "--output", "out.csv"],
        stderr=subprocess.PIPE,
        # A background job of a shell inherits SIGINT as ignored.
        preexec_fn=lambda: signal.signal(signal.SIGINT, signal.SIG_DFL),
    ) as process:
        try:
            wait_until_querying(process)
            process.send_signal(signal.SIGINT)
            _, stderr = process.communicate(timeout=30)
        finally:
            process.kill()
    assert (process.returncode, stderr) == (130, b"Interrupted.\n")
    assert [path.read_text() for path in Path().glob("*out.csv*")] == ["old"]


def wait_until_querying(process):
    """Wait a second after the command has opened its output or its database."""
    child, deadline = psutil.Process(process.pid), time.monotonic() + 60
    while not (
        any(Path().glob(".out.csv*"))
        or any(file.path.endswith(".db") for file in child.open_files())
    ):
        assert time.monotonic() < deadline
        time.sleep(0.05)
    time.sleep(1)


def from_stdin(data):
    Path("query").write_bytes(data)
    done = shell("$R sql - --json < query")
    return done.returncode, (done.stdout + done.stderr).decode()


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
@pytest.mark.slow
def test_a_query_is_read_from_stdin(encoding):
    record([{"task": "é"}])
    query = "-- a comment\r\nSELECT task FROM episodes\r\nWHERE task = 'é';\r\n"
    assert from_stdin(query.encode(encoding)) == (0, '[{"task":"\\u00e9"}]\n')


@pytest.mark.parametrize(
    ("size", "cause"), [(0, "is empty"), (9, "not valid text"), (2**24 + 1, "limit of 16 MB")]
)
@pytest.mark.slow
def test_a_bad_query_on_stdin_is_one_message(size, cause):
    record([{"task": "a"}])
    code, output = from_stdin(b"\xe9" * size)
    assert (code, cause in output, output.count("\n")) == (2, True, 1)


INTERRUPTED_WHILE_COLLECTING = """
import gc, signal, time

def interrupt(*_):
    gc.callbacks.remove(interrupt)
    signal.raise_signal(signal.SIGTERM)

gc.callbacks.append(interrupt)
gc.collect()
time.sleep(30)
"""


@pytest.mark.slow
def test_an_interrupt_during_a_garbage_collection_still_ends_the_command(cli):
    Path("slow.py").write_text(INTERRUPTED_WHILE_COLLECTING)
    assert cli("prompt", "--env", "slow:Env", code=130).stderr == "Interrupted.\n"


def test_a_long_table_keeps_its_columns(call, monkeypatch):
    monkeypatch.setattr("rollbook.files.query_output._ROW_GROUP_ROWS", 2)
    record([{"task": "a"}])
    query = "VALUES (100, 'aaaaaaaaa', 1), (2, 'b', 2), (3, 'c', 3), (4, 'd', 4), (5, 'e', 5)"
    assert call("sql", query).stdout.splitlines() == [
        "column1  column2    column3",
        "-------  ---------  -------",
        "    100  aaaaaaaaa        1",
        *(f"      {n}  {letter}                {n}" for n, letter in enumerate("bcde", start=2)),
    ]


@pytest.mark.parametrize(
    ("literals", "expected"),
    [
        ("NULL, NULL, 1", [None, None, 1]),
        ("1, 2, 2.5", [1.0, 2.0, 2.5]),
        ("1, 2, 'a'", ["1", "2", "a"]),
        ("'a', NULL, 1", ["a", None, "1"]),
        ("1, 'a', x'62'", ["1", "a", "b'b'"]),
        ("9007199254740993, NULL, 0.5", ["9007199254740993", None, "0.5"]),
        ("9007199254740993, NULL, 1", [9007199254740993, None, 1]),
        ("x'00', NULL, x'ff'", [b"\0", None, b"\xff"]),
        ("NULL, NULL, NULL", [None] * 3),
    ],
)
@pytest.mark.parametrize("group", [1, 2, 3])
@pytest.mark.slow
def test_a_parquet_columns_type_fits_its_last_row_too(call, monkeypatch, literals, expected, group):
    monkeypatch.setattr("rollbook.files.query_output._ROW_GROUP_ROWS", group)
    record([{"task": "a"}])
    query = " UNION ALL ".join(f"SELECT {literal} AS v" for literal in literals.split(", "))
    call("sql", query, "--output", "out.parquet")
    assert repr(pyarrow.parquet.read_table("out.parquet")["v"].to_pylist()) == repr(expected)


def test_an_empty_result_keeps_its_columns(call):
    record([{"task": "a"}])
    call("sql", "SELECT task, seed FROM episodes LIMIT 0", "--output", "out.parquet")
    assert pyarrow.parquet.read_table("out.parquet").to_pydict() == {"task": [], "seed": []}
    assert call("sql", "SELECT task FROM episodes LIMIT 0").stdout == "task\n----\n"
