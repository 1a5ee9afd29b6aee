"""The manual's pages, and a reader who follows one from top to bottom."""

import os
import re
import subprocess
import sys
from pathlib import Path
from urllib.request import urlopen

from tests.conftest import ROLLBOOK, ROOT

README = ROOT / "README.md"
PAGES = [README, *sorted((ROOT / "docs").rglob("*.md"))]
GUIDES = [page for page in PAGES if page.parent.name == "guides"]
BLOCK = re.compile(r"^```(\w*)\n(.*?)^```", re.DOTALL | re.MULTILINE)
SAVED_AS = re.compile(r"# (\w+\.py)\n")
# These need a model, a server or the network, and have tests of their own.
_NOT_RUN = re.compile(
    r"^(make|pip|docker-compose) |(hf|openai):|MLFLOW_TRACKING_URI=|trainer\.", re.M
)
# The README opens with it. It is not ours to ship, so it is checked only in a folder that has it.
OTHERS_TRAINING = "countdown.jsonl.xz"
_VARYING = re.compile(r"\b[0-9a-f]{12}\b|(?<=\()\d\.\d\d s")  # a run's id, a turn's latency


def page_name(page):
    return str(page.relative_to(ROOT))


def follow(text):
    """Run each block in the working directory, and hold each `text` block to the one before it."""
    printed = None
    blocks = BLOCK.findall(text)
    if blocks and OTHERS_TRAINING in blocks[0][1] and not Path(OTHERS_TRAINING).exists():
        del blocks[:2]
    for language, block in blocks:
        if language == "text":
            assert printed is not None, f"no command was run for:\n{block}"
            assert shows(block, printed), f"the page has:\n{block}\nbut it printed:\n{printed}"
            printed = None
        else:
            printed = _run(language, block)


def shows(block, printed):
    """A line of `...` stands for any lines, and `...` at the end of a line for the rest of it."""
    pattern = ""
    for line in _VARYING.sub("_", block).splitlines():
        if line == "...":
            pattern += r"(?:.*\n)*?"
        else:
            pattern += re.escape(line.removesuffix("...")) + ".*" * line.endswith("...") + r"\n"
    return bool(re.fullmatch(pattern, _VARYING.sub("_", printed)))


def _run(language, block):
    if saved := SAVED_AS.match(block):
        Path(saved[1]).write_text(block)
    if saved or _NOT_RUN.search(block):
        return None
    if block == "rollbook ui\n":
        return _visit_ui()
    command = {"sh": ["sh", "-ec"], "python": [sys.executable, "-c"]}[language]
    variables = {"PATH": f"{Path(ROLLBOOK).parent}:{os.environ['PATH']}", "PYTHONUNBUFFERED": "1"}
    done = subprocess.run(
        [*command, block],
        env=os.environ | variables,
        stdout=subprocess.PIPE,
        stderr=subprocess.STDOUT,
        text=True,
    )
    assert (done.returncode, "Traceback" in done.stdout) == (0, False), done.stdout
    assert done.stdout, block
    return done.stdout


def _visit_ui():
    """What it prints, as on the default port. The first page is left in `explorer.html`."""
    command = [ROLLBOOK, "ui", "--port", "0"]
    with subprocess.Popen(
        command, stdout=subprocess.PIPE, stderr=subprocess.STDOUT, text=True
    ) as process:
        try:
            printed = "".join(process.stdout.readline() for _ in range(3))
            explorer = printed.split()[-1]
            assert explorer.startswith("http://127.0.0.1:"), printed
            with urlopen(explorer) as answer:
                Path("explorer.html").write_bytes(answer.read())
        finally:
            process.terminate()
    return re.sub(r"127\.0\.0\.1:\d+", "127.0.0.1:5000", printed)
