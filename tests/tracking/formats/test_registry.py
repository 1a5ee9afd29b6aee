"""One module and one entry in `FORMATS` are all that a format needs."""

import subprocess
import sys

import pytest

from rollbook import formats
from rollbook.api.export import export_run
from rollbook.formats import EXPORT_FORMATS, FORMATS, Format
from rollbook.importing import finding
from tests.tracking.formats.common import bring, lines, write

NEW_FORMAT = """
from rollbook import Episode
from rollbook.files.json_files import read_records
from rollbook.records.run import IMPORTED
from rollbook.formats.source import RunHeader
from rollbook.records.run import Run

def detect(preview):
    return "points" in preview.record

def read(source):
    yield RunHeader(Run(label=source.name, kind=IMPORTED))
    records = read_records(source.path)
    yield from source.convert(records, lambda r: Episode(task=r["quiz"], total_reward=r["points"]))

def write(export, output):
    for run in export.runs:
        for _, episode in export.episodes(run):
            output.write(f"{episode.task} {episode.total_reward}\\n".encode())
"""


@pytest.mark.parametrize("form", FORMATS, ids=lambda form: form.name)
def test_every_function_that_an_entry_names_exists(form):
    names = [name for name in (form.detect, form.read, form.write) if name]
    assert names
    assert all(callable(form.load(name)) for name in names)


def test_a_new_format_is_detected_read_and_written(monkeypatch):
    module = write("added/quiz.py", NEW_FORMAT).absolute()
    quiz = Format("quiz", "quiz", "quiz results", write="write")
    monkeypatch.setattr(formats, "__path__", [*formats.__path__, str(module.parent)])
    monkeypatch.setattr(finding, "FORMATS", (*FORMATS, quiz))
    monkeypatch.setitem(EXPORT_FORMATS, "quiz", quiz)

    [run] = bring(write("file", lines({"quiz": "a", "points": 1}, {"quiz": "b", "points": 4})))
    assert (run.format, run.metrics["mean_total_reward"]) == ("quiz", 2.5)
    assert export_run(run.run_id, "out.quiz").episode_count == 2
    assert module.parents[1].joinpath("out.quiz").read_text() == "a 1.0\nb 4.0\n"


def test_the_help_lists_the_formats_without_importing_them():
    code = (
        "import sys; from rollbook.cli import main\n"
        "main(['import', '--help'], standalone_mode=False)\n"
        "print([name for name in sys.modules if name.startswith('rollbook.formats.')])"
    )
    *help_lines, loaded = subprocess.check_output(
        [sys.executable, "-c", code], text=True
    ).splitlines()
    assert loaded == "[]"
    assert all(form.description in "\n".join(help_lines) for form in FORMATS if form.read)
