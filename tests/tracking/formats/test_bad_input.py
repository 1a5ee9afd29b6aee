"""Damage gives episodes or a clear error: never a traceback, and never half a run."""

import gzip
import json
import random
import re
import zipfile
from collections import Counter
from pathlib import Path

import pyarrow as pa
import pyarrow.parquet as pq
import pytest

from rollbook import InputError
from rollbook.files import archives, json_files
from tests.tracking.files.common import COMPRESSORS
from tests.tracking.formats.common import (
    FORMATS,
    LOG,
    TOOLS,
    Read,
    agents_log,
    bring,
    collected,
    episodes_of,
    lines,
    stored_runs,
    write,
)

GOOD = lines(collected(1), collected(2))
EXPORTED = {
    "run": {
        "format": 1,
        "run": {"run_id": "abc", "label": "x", "kind": "train", "created_at": "2026-01-01T00:00Z"}
        | {"checkpoint_step": 2, "status": "finished", "params": {"a": 1}},
        "metrics": [["loss", 0.5, 1]],
    },
    "task": "t",
    "turns": [{"messages": [{"role": "user", "content": "hi"}]}] * 2,
    "steps": [{"reward": 1, "terms": {"a": 1}}],
    "outcomes": {"won": True},
}


@pytest.mark.parametrize("torn", ['{"seed": 3, "steps": [{"pro', '{"seed": 3, "a": tr\n', "\0" * 9])
def test_a_torn_last_line_is_reported_and_the_rest_is_imported(torn):
    read = Read(write("file", GOOD + torn))
    assert len(read.episodes) == 2
    assert re.fullmatch(r"file, line 3 .* last line is incomplete.*", read.warnings[0])


def test_a_torn_last_row_of_a_log():
    read = Read(write("log", LOG + "4,0.1"))
    assert (list(read.log["loss"]), "line 5" in read.warnings[0]) == ([1, 2, 3], True)


@pytest.mark.parametrize("position", [0, 1])
@pytest.mark.parametrize(
    ("bad", "cause"),
    [
        ('{"seed": 3, "steps": [{"pro', "cannot be read as JSON"),
        ("Traceback (most recent call last):", "cannot be read as JSON"),
        ("7", "must be a JSON object"),
        ('{"seed": 3, "total_reward": "lots"}', "total_reward is 'lots'"),
        ('{"seed": 3, "discovered": "perhaps"}', "discovered must be true or false"),
        ('{"seed": 3, "steps": 6}', "'steps' must be a list"),
        ('{"total_reward": 1}', "needs a task, a seed or a prompt"),
        ('{"seed": 3, "a": ' + "[" * 101 + "]" * 101 + "}", "limit of 100 levels"),
        ('{"a":' * 2000, "limit of 100 levels"),
    ],
    ids=range(9),
)
def test_other_damage_is_named_and_can_be_skipped(bad, cause, position):
    text = GOOD.splitlines()
    text.insert(position, bad)
    write("file", "\n".join(text) + "\n")
    with pytest.raises(InputError, match=f"file, line {position + 1} .*{cause}.*--skip-bad"):
        bring("file")
    assert not Path(".rollbook").exists()
    read = Read("file", skip_bad=True)
    assert ([episode.seed for episode in read.episodes], len(read.warnings)) == ([1, 2], 1)


def test_a_document_that_is_cut_short_names_the_line_and_can_be_partly_imported():
    text = (FORMATS / "llm_monitor.json").read_text()
    text = text[: len(text) * 5 // 6]
    write("file", text)
    with pytest.raises(InputError, match=f"file, line {len(text.splitlines())} .*--skip-bad"):
        Read("file")
    read = Read("file", skip_bad=True)
    assert ([episode.seed for episode in read.episodes], len(read.warnings)) == ([0, 1], 1)


def test_a_refused_file_does_not_keep_the_others_out():
    write("in/good.jsonl", GOOD)
    write("in/bad.jsonl", "{oops\n" + GOOD)
    write("in/config.json", '{"layers": 2}')
    with pytest.raises(InputError, match=r"absent does not exist.*bad\.jsonl, line 1") as refusal:
        bring("in", "absent")
    result = refusal.value.result
    assert (
        [one.run.label for one in result.runs] == [run.label for run in stored_runs()] == ["good"]
    )
    assert result.passed_over == [Path("in/config.json")]


@pytest.mark.parametrize(
    ("changes", "cause"),
    [
        ({"format": 4}, "upgrade Rollbook"),
        ({"run": EXPORTED["run"]["run"] | {"run_id": "../x"}}, "id"),
    ],
)
def test_an_export_with_an_unknown_format_or_an_invalid_id(changes, cause):
    with pytest.raises(InputError, match=cause):
        Read(write("file", lines({"run": EXPORTED["run"] | changes})))


@pytest.mark.parametrize("layout", ["{}\n", "[{}]", '{{"actions": [], "trace": {}}}'])
def test_a_record_past_the_limit_is_refused_even_when_skipping(layout, monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD", 2**19)
    monkeypatch.setattr(json_files, "MAX_LINE", 2**20)
    text = layout.format(json.dumps(collected(1, truth="x" * 2**21)))
    with pytest.raises(InputError, match="file, line 1 is over the limit of 1 MB"):
        Read(write("file", text), skip_bad=True)


def test_a_file_that_decompresses_past_the_limit_is_refused(monkeypatch):
    monkeypatch.setattr("rollbook.files.text.RATIO_APPLIES_FROM", 2**20)
    for name, compress in COMPRESSORS.items():
        write(name, compress(GOOD.encode() + (b" " * 2**16 + b"\n") * 50))
    with zipfile.ZipFile("zip", "w", zipfile.ZIP_DEFLATED) as archive:
        archive.writestr("header.json", " " * 2**23)
    table = {"step": [1] * 999, "prompt": ["x" * 9999] * 999, "completion": [""] * 999}
    pq.write_table(pa.table(table), "parquet")
    for name in (*COMPRESSORS, "zip", "parquet"):
        with pytest.raises(InputError, match=f"{name} decompresses to over 500 times"):
            Read(name, skip_bad=True)


def test_an_entry_of_an_archive_past_the_limit(monkeypatch):
    monkeypatch.setattr(archives, "MAX_RECORD", 100)
    with pytest.raises(InputError, match=r"sums\.eval, header\.json is over"):
        Read(TOOLS / "inspect/sums.eval")


def shortened_inspect_log():
    log = json.loads((TOOLS / "inspect/sums.json").read_text())
    return json.dumps(log | {"samples": log["samples"][:2], "reductions": []})


def inspect_log_with_events():
    log = agents_log()
    return json.dumps(log | {"samples": [log["samples"][-2]]})


def table_of_one_reward():
    table = pq.read_table(TOOLS / "trl/completions/completions_00001.parquet")
    pq.write_table(table.drop_columns("letters"), "table")
    return Path("table").read_bytes()


def first_line(path):
    return path.read_text().partition("\n")[0] + "\n"


MANY = lines(*(collected(seed, seed / 4) for seed in range(4)))
SAMPLES = {
    "collector": lambda: MANY,
    "jsonl": lambda: lines(EXPORTED),
    **{name: lambda by=by: by(MANY.encode()) for name, by in COMPRESSORS.items()},
    # So long that it is recognised before its damage is reached.
    "long-gzip": lambda: gzip.compress(lines(*(collected(n, n / 7) for n in range(400))).encode()),
    "utf-16": lambda: MANY.encode("utf-16"),
    "csv": lambda: LOG,
    "csv-table": lambda: "step,prompt,completion,right\n1,a,b,1.0\n1,a,c,0.0\n",
    "replay": lambda: json.dumps(json.loads((FORMATS / "llm_rollout.json").read_text())),
    "evaluate": lambda: json.dumps(json.loads((FORMATS / "llm_evaluate.json").read_text())),
    "state": lambda: json.dumps(
        json.loads((TOOLS / "trl/checkpoint-2/trainer_state.json").read_text())
    ),
    "parquet": table_of_one_reward,
    "inspect-json": shortened_inspect_log,
    "inspect-eval": (TOOLS / "inspect/sums.eval").read_bytes,
    "inspect-events": inspect_log_with_events,
    "traces": lambda: first_line(TOOLS / "verifiers/traces.jsonl"),
    "results": lambda: first_line(TOOLS / "verifiers-0.3/results.jsonl"),
}
ROUNDS, STORED_EVERY = 80, 40
ODD = [
    None,
    True,
    -1,
    2**70,
    1e308,
    float("nan"),
    "",
    "x\0\ud800",
    [],
    [None],
    [[1]],
    {},
    {"a": {}},
]


def with_damaged_bytes(data, rng):
    start = rng.randrange(len(data))
    end = rng.choice([start, start + 1, start + rng.randrange(200), len(data)])
    filling = rng.choice([b"", rng.randbytes(rng.randrange(1, 5)), b"\n", b'"', b",", b"\0", b"9"])
    return data[:start] + filling + data[end:]


def with_odd_value(data, rng):
    """Still JSON, with one value of the first record removed or of another type."""
    first, _, rest = data.partition(b"\n")
    record = inner = json.loads(first)
    while True:
        key = rng.choice(list(inner) if isinstance(inner, dict) else range(len(inner)))
        if not (inner[key] and isinstance(inner[key], dict | list) and rng.random() < 0.75):
            break
        inner = inner[key]
    if rng.random() < 0.2:
        del inner[key]
    else:
        inner[key] = rng.choice(ODD)
    return json.dumps(record).encode() + b"\n" + rest


def text_lines(data, name):
    """The non-blank lines by their numbers."""
    text = data.decode("utf-16" if name == "utf-16" else "utf-8", "replace")
    numbered = enumerate(re.split(r"\r\n?|\n", text), start=1)
    return {number: line for number, line in numbered if line.strip()}


def is_json(text):
    try:
        json.loads(text.strip().removesuffix(","))
    except ValueError:
        return False
    return True


def lines_named(read):
    return {int(number) for one in read.warnings for number in re.findall(r"file, line (\d+)", one)}


def content(episode):
    return repr([episode.seed, episode.total_reward, episode.turns, episode.steps])


def check_json_lines(read, clean, after, before, skip_bad):
    """Each line is an episode or is named in a warning, and an untouched line reads as before."""
    named = lines_named(read)
    assert {number for number, line in after.items() if not is_json(line)} <= named
    # An export's episode is kept when only the run's record on its line is damaged.
    assert len(after.keys() - named) <= len(read.episodes) <= sum(map(is_json, after.values()))
    assert skip_bad or named <= {max(after)}
    for line, episode in zip(before.values(), clean.episodes, strict=True):
        assert line not in after.values() or content(episode) in map(content, read.episodes)


def check_table(read, clean, after, before, skip_bad):
    """Each row is imported or is named in a warning, and an untouched row reads as before."""
    if after.get(1) != before[1] or '"' in "".join(after.values()):  # a quote can join lines
        return
    named = lines_named(read)
    rows = {number: line for number, line in after.items() if number > 1 and line.strip(",")}
    width = before[1].count(",")
    assert {number for number, line in rows.items() if line.count(",") < width} <= named
    assert skip_bad or named <= {max(after)}
    if clean.episodes:
        assert len(read.episodes) == len(rows.keys() - named)
    elif "starts over" not in str(read.warnings):
        for line in set(rows.values()) & set(before.values()):
            step = int(line.partition(",")[0])
            assert read.log["loss"][step] == clean.log["loss"][step]


def check_document(read, clean, after, before, skip_bad):
    """Invalid JSON is never passed over, and neither is an item of the list of episodes."""
    text = "\n".join(after.values())
    if not is_json(text):
        assert skip_bad
        assert lines_named(read)
    elif isinstance(items := json.loads(text).get("samples"), list):
        assert len(read.episodes) == len(items) or lines_named(read)


def check_compressed(read, clean, skip_bad):
    """With a checksum, any change is noticed."""
    if repr((read.episodes, read.log)) != repr((clean.episodes, clean.log)):
        assert skip_bad
        assert set(read.warnings) - set(clean.warnings)


CHECKS = {
    **dict.fromkeys(["collector", "jsonl", "utf-16", "traces", "results"], check_json_lines),
    **dict.fromkeys(["csv", "csv-table"], check_table),
    **dict.fromkeys(["replay", "evaluate", "state"], check_document),
    **dict.fromkeys(["inspect-json", "inspect-events"], check_document),
}


@pytest.mark.parametrize("name", SAMPLES)
def test_any_damage_gives_whole_runs_or_a_clear_error(name):
    rng = random.Random(name)
    data = write("file", SAMPLES[name]()).read_bytes()
    clean, outcomes = Read("file"), Counter()
    for attempt in range(ROUNDS):
        damage = with_odd_value if data.startswith(b'{"') and attempt % 2 else with_damaged_bytes
        damaged = write("file", damage(data, rng)).read_bytes()
        skip_bad, message = rng.random() < 0.5, None
        try:
            read = Read("file", skip_bad)
        except InputError as error:
            message = str(error)
        outcomes[outcome := "refused" if message else "read"] += 1
        is_stored = outcomes[outcome] % STORED_EVERY == 1
        if message:
            assert re.match(r"(cannot read )?file\b.*: \S", message, re.DOTALL), message
            if damage is with_odd_value and name == "collector":
                assert "line 1" in message
            if is_stored:
                before = stored_runs()
                with pytest.raises(InputError):
                    bring("file", skip_bad=skip_bad)
                assert stored_runs() == before
            continue
        if name in CHECKS:
            CHECKS[name](read, clean, text_lines(damaged, name), text_lines(data, name), skip_bad)
        elif name != "parquet":  # which has no checksums
            check_compressed(read, clean, skip_bad)
        if is_stored:
            [run] = bring("file", skip_bad=skip_bad, label=str(attempt))
            rewards = [repr(episode.total_reward) for episode in read.episodes]
            assert [repr(episode.total_reward) for episode in episodes_of(run)] == rewards
    assert outcomes["refused"]
    assert outcomes["read"]
    assert all("unfinished_import" not in run.provenance for run in stored_runs())
