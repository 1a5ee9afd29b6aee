"""What users may rely on. A line of tests/data/surface.txt may gain, and never lose."""

import subprocess
import sys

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


def test_without_extras_every_name_loads_or_says_what_to_install():
    printed = subprocess.check_output([sys.executable, "-c", WITHOUT_EXTRAS], text=True)
    assert [line.partition(":")[0] for line in printed.splitlines()] == [
        "training with TRL needs Rollbook's 'train' extra"
    ] * 2
