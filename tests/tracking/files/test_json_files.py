"""Streamed JSON has the values that `json` gives."""

import json

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook import InputError
from rollbook.files import json_files
from rollbook.files.json_files import read_document, read_records
from tests.tracking import strategies
from tests.tracking.files.common import write


def values(path):
    return [value for _, value in read_records(path)]


@settings(max_examples=60)
@given(
    items=st.lists(strategies.jsons, max_size=8),
    indent=st.sampled_from([None, 1]),
    chunk=st.integers(1, 40),
)
def test_a_list_read_in_pieces_is_the_list_read_whole(items, indent, chunk):
    text = json.dumps(items * 5, indent=indent)
    with pytest.MonkeyPatch.context() as patch:
        patch.setattr(json_files, "_CHUNK", chunk)
        assert repr(values(write(text))) == repr(json.loads(text))


@pytest.mark.parametrize("layout", ["{}\n", "[{}]"])
def test_what_python_writes_beyond_the_standard_is_kept(layout):
    record = {"a": [float("nan"), float("-inf"), 2**70, "\ud800x"]}
    assert repr(values(write(layout.format(json.dumps(record))))) == repr([record])


@pytest.fixture
def small_limits(monkeypatch):
    monkeypatch.setattr(json_files, "MAX_RECORD", 2**20)
    monkeypatch.setattr(json_files, "MAX_LINE", 2**22)


LONG = {"turns": ["x" * 1000] * 3000}


@pytest.mark.usefixtures("small_limits")
def test_a_line_may_be_longer_than_an_indented_record():
    path = write(f"{json.dumps(LONG)}\n" * 2)
    assert (values(path), read_document(path, ()).members) == ([LONG, LONG], LONG)
    with pytest.raises(InputError, match="file, line 1 is over the limit of 1 MB"):
        values(write(json.dumps(LONG, indent=1)))


@pytest.mark.usefixtures("small_limits")
def test_a_list_on_one_line_has_no_limit_if_its_items_are_small():
    assert values(write(json.dumps(LONG["turns"] * 2))) == LONG["turns"] * 2


@pytest.mark.usefixtures("small_limits")
def test_a_line_over_the_limit_is_refused_before_it_is_parsed(monkeypatch):
    parsed, parse = [], json_files.parse
    monkeypatch.setattr(
        json_files, "parse", lambda text, *at: parsed.append(len(text)) or parse(text, *at)
    )
    path = write('{"a": [' + "1," * 2**22)
    for read in (values, lambda path: read_document(path, ())):
        with pytest.raises(InputError, match="file, line 1 is over the limit of 4 MB"):
            read(path)
    assert max(parsed) <= 2**20 + 1
