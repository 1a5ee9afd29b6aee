"""What users may rely on. A line of tests/data/surface.txt may gain, and never lose."""

import ast
import inspect
import subprocess
import sys

import rollbook
from tests.surface import PINNED, surface

WITHOUT_EXTRAS = """
import inspect, sys
extras = "accelerate datasets openenv peft psycopg ray torch transformers trl vmecpp"
sys.modules.update(dict.fromkeys(extras.split()))
import rollbook
from rollbook import *

assert evaluate in dict(inspect.getmembers(rollbook)).values()
for name in ("track", "grpo_inputs"):
    try:
        getattr(rollbook, name)
    except InputError as error:
        print(error)
"""


def test_the_surface_is_the_pinned_one():
    assert surface().splitlines() == PINNED.read_text().splitlines(), "see tests/surface.py"


def test_type_checkers_see_the_names_that_are_loaded():
    imports = ast.walk(ast.parse(inspect.getsource(rollbook)))
    declared = {
        node.names[0].asname: node.module
        for node in imports
        if isinstance(node, ast.ImportFrom) and node.module.startswith("tracking")
    }
    assert declared == rollbook._MODULES


def test_without_extras_every_name_loads_or_says_what_to_install():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True)
    assert [line.partition(":")[0] for line in printed.splitlines()] == [
        "rollbook.track needs Rollbook's 'train' extra",
        "rollbook.grpo_inputs needs Rollbook's 'train' extra",
    ]
