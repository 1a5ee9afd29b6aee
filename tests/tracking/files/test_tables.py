"""The rows of any CSV file."""

import csv
import io

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from rollbook.files.tables import read_rows
from rollbook.files.text import DamagedError, TornError
from tests.tracking.files.common import write

ROWS = [
    {"Prompt": "# Add 1,5; then |x|", "answer": "007"},
    {"Prompt": ' two\n\n"lines"', "answer": "1/2"},
    {"Prompt": "Prompt", "answer": "answer"},
    {"Prompt": "n/a", "answer": ""},
]


def as_csv(rows, delimiter=","):
    text = io.StringIO()
    writer = csv.DictWriter(text, list(rows[0]), delimiter=delimiter)
    writer.writeheader()
    writer.writerows(rows)
    return text.getvalue()


def rows_of(text, expected=()):
    return [row for _, row in read_rows(write(text), expected)]


@pytest.mark.parametrize("delimiter", ",;\t|")
@pytest.mark.parametrize("above", ["", "\ufeff", "\n", "sep=;\n", "My questions\n\n"])
def test_every_cell_stays_text_and_every_row_is_kept(delimiter, above):
    assert rows_of(above + as_csv(ROWS, delimiter) + "\n", ["Prompt"]) == ROWS


@settings(max_examples=60)
@given(
    cells=st.lists(st.text(st.sampled_from('a1 ,;\t|"\n#{é'), max_size=9), min_size=1, max_size=9),
    delimiter=st.sampled_from(",;\t|"),
)
def test_what_csv_writes_is_read_back(cells, delimiter):
    rows = [{"text": cell, "id": str(index)} for index, cell in enumerate(cells)]
    assert rows_of(as_csv(rows, delimiter)) == rows


def test_one_column_and_an_unnamed_index():
    assert rows_of('q\na; b\n"c, d"\n') == [{"q": "a; b"}, {"q": "c, d"}]
    assert rows_of(",q\n0,a\n") == [{"q": "a"}]


def test_a_row_is_not_taken_for_the_header():
    assert rows_of("q,kind\nwhy,input\n", ["input"]) == [{"q": "why", "kind": "input"}]


def test_a_bad_row_is_an_error_with_its_line():
    first, extra, short = rows_of('q,a\n"x\ny",1\nx, y,2\nz')
    assert (first, type(extra), type(short)) == ({"q": "x\ny", "a": "1"}, DamagedError, TornError)
    assert str(extra).startswith("file, line 4 has 3 cells, but the header has 2")


@pytest.mark.parametrize(("text", "cause"), [("\n", "no header"), ("a,a\n", "two columns named")])
def test_a_bad_header(text, cause):
    with pytest.raises(DamagedError, match=cause):
        rows_of(text)
