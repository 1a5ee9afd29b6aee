"""An edit of any code that a function rests on changes its hash, and nothing else does."""

import importlib
import json
import sys
from pathlib import Path
from types import ModuleType

import pytest

import rollbook
from rollbook.rollout.fingerprint import code_hash, is_same, reward_version, weights_hash
from rollbook.rollout.user_code import load_callable
from tests.toys import record
from tests.tracking.scoring.test_annotate import said, values

HELPER = "LIMIT = 1\ndef check(text):\n    return len(text) > LIMIT\n"


@pytest.fixture
def project(monkeypatch):
    """Writes files. Each call forgets the modules that were loaded, as a new process would."""
    monkeypatch.setattr(sys, "path", [str(Path.cwd()), *sys.path])
    monkeypatch.setattr(sys, "dont_write_bytecode", True)
    monkeypatch.setenv("PYTHONDONTWRITEBYTECODE", "1")

    def write(files):
        for name, text in files.items():
            Path(name).parent.mkdir(parents=True, exist_ok=True)
            Path(name).write_text(text)
        for name in [name for name in sys.modules if name.startswith("own_")]:
            del sys.modules[name]
        importlib.invalidate_caches()

    yield write
    write({})


@pytest.mark.parametrize(
    ("top", "inside"),
    [
        ("from own_lib.deep.helper import check", ""),
        ("import os, own_lib.deep.helper as helper", ""),
        ("from own_lib.deep import (\n  other,  # unused\n  helper as h,\n)", ""),
        ("from own_lib.deep import other, \\\n  helper", ""),
        ("from own_lib.star import *", ""),
        ("from .deep import helper", ""),
        ("", "from own_lib.up import middle"),
        ("import importlib", "importlib.import_module('own_lib.deep.helper')"),
    ],
)
def test_a_helper_counts_however_it_is_imported(project, top, inside):
    files = {
        "own_lib/__init__.py": "",
        "own_lib/reward.py": f"{top}\ndef grade(completion):\n    {inside}\n    return 1\n",
        "own_lib/star.py": "from own_lib.deep.helper import check",
        "own_lib/up/middle.py": "from ..deep.helper import check",
        "own_lib/deep/helper.py": HELPER,
        "own_lib/deep/other.py": "",
        "own_lib/unused.py": "",
    }

    def after(edits):
        project(files | edits)
        grade = load_callable("own_lib.reward:grade", "--reward")
        before = code_hash(grade)
        grade("a")
        assert code_hash(grade) == before
        return before

    first = after({})
    assert after({"own_lib/unused.py": "A = 1"}) == first
    assert not is_same(first, after({"own_lib/deep/helper.py": HELPER.replace("= 1", "= 2")}))


SCRIPT = """
import functools, re
calls, log = 0, []
LIMIT, PATTERN = 1, re.compile("a")

@functools.cache
def cached(text):
    return text * 3

class Grader:
    weight = 4
    def __call__(self, text):
        return self.part(text) * self.weight
    @staticmethod
    def part(text):
        return 5

def listed(text):
    return 6

checks, grader = [listed], Grader()

def grade(completion):
    global calls
    calls += 1
    log.append(completion)
    return [cached(completion), grader(completion), [c("") for c in checks], PATTERN, LIMIT]
"""


def typed(source, monkeypatch):
    """As in a script or a notebook."""
    monkeypatch.setitem(sys.modules, "__main__", main := ModuleType("__main__"))
    exec(source, vars(main))
    return main.grade


@pytest.mark.parametrize("part", ["= 1,", '"a"', "* 3", "= 4", "return 5", "return 6"])
def test_the_helpers_and_constants_of_a_script_count_but_not_its_state(part, monkeypatch):
    first = code_hash(grade := typed(SCRIPT, monkeypatch))
    grade("text")
    assert code_hash(grade) == code_hash(typed(f"\n{SCRIPT}\nMORE = 1", monkeypatch)) == first
    edited = SCRIPT.replace(part, part.translate(str.maketrans("13456a", "77777b")))
    assert not is_same(first, code_hash(typed(edited, monkeypatch)))


def test_a_scripts_function_may_be_imported_later(project, monkeypatch):
    project({"own_script.py": SCRIPT, "own_edited.py": SCRIPT.replace("* 3", "* 4")})
    first = code_hash(typed(SCRIPT, monkeypatch))
    assert is_same(first, code_hash(load_callable("own_script:grade", "")))
    assert not is_same(first, code_hash(load_callable("own_edited:grade", "")))


def test_an_edited_helper_is_scored_again_even_if_the_old_one_was_still_loaded(project):
    source = (
        "from own_helper import check\n"
        "def mark(episode):\n    return check(episode.turns[0].completion)\n"
        "def grade(completion):\n    return check(completion)\n"
    )
    project({"own_marks.py": source, "own_helper.py": HELPER})
    record(said("aa"))

    def score():
        marks = importlib.import_module("own_marks")
        tallies = (
            rollbook.annotate("run", name="mark", function="own_marks:mark").counts,
            rollbook.rescore("run", reward=marks.grade).counts,
        )
        return [tally.new_count for tally in tallies]

    assert (score(), score()) == ([1, 1], [0, 0])
    Path("own_helper.py").write_text(HELPER.replace("= 1", "= 2"))
    score()
    project({})
    assert (score(), values(), values("grade")) == ([1, 1], [0], [0])


def test_weights_count_with_an_adapters_base_but_not_what_else_is_in_the_folder(project):
    files = {
        "base/model-00001-of-00002.safetensors": "1",
        "base/pytorch_model.bin": "1",
        "base/chat_template.jinja": "1",
        "adapter/adapter_model.safetensors": "1",
    }
    config = json.dumps({"base_model_name_or_path": "base"})
    project(files | {"adapter/adapter_config.json": config})
    first = weights_hash("adapter")
    project({"adapter/results.json": "{}", "base/optimizer.pt": "", "base/README.md": ""})
    assert weights_hash("adapter") == first
    for name in files:
        project(files | {name: "2"})
        assert weights_hash("adapter") != first


KINDS = """
import dataclasses, decimal, enum, functools, os, types
import numpy as np
from functools import partial

def near(text, limit, log=None):
    if log is not None:
        log.append(text)
    return len(text) > np.sum(limit)

@dataclasses.dataclass(slots=True, frozen=True)
class Rule:
    name: str
    weight: float
    def score(self, text):
        return self.weight

class Rubric:
    def __init__(self, *parts):
        self.parts, self.seen, self.calls = list(parts), {}, 0
    def __call__(self, text):
        self.calls += 1
        self.seen[text] = Rule(text, os.getpid())
        return [part(text) for part in self.parts]

class Built:
    checks = []
    def add(self, check):
        self.checks.append(check)
        return self
    def __call__(self, text):
        return [check(text) for check in self.checks]

def make(limit):
    calls, log = 0, []
    def check(text, cache={}):
        nonlocal calls
        calls += 1
        cache[text] = log.append(text)
        return near(text, limit)
    return check

loop = [0]
loop.append(loop)
value = VALUE

def grade(completion):
    return [loop, value(completion) if callable(value) else value]
"""


@pytest.mark.parametrize(
    "value",
    [
        "partial(near, limit=X, log=[])",
        "partial(near, limit=[X])",
        "partial(lambda limits, text: limits, {'a': X})",
        "[{'checks': [lambda text: X]}]",
        "Rubric(partial(near, limit=X))",
        "Rubric(lambda text: X)",
        "Built().add(lambda text: X)",
        "Rule('a', X)",
        "type('Lazy', (), {'limit': functools.cached_property(lambda self: X)})()",
        "[Rule('a', X), Rule('b', 3 - X)]",
        "make(X)",
        "make([X])",
        "functools.cache(make(X))",
        "types.SimpleNamespace(limit=X)",
        "np.array([X, 5])",
        "np.float32(X)",
        "__import__('pandas').DataFrame({'weight': [X]})",
        "decimal.Decimal(X)",
        "{'a', 'b', ('c', X)}",
        "enum.Enum('Level', {'LOW': X}, module=__name__).LOW",
    ],
)
def test_a_value_that_a_reward_reads_counts_however_it_is_held(value, project, monkeypatch):
    def loaded(number):
        project({"own_kinds.py": KINDS.replace("VALUE", value.replace("X", number))})
        return load_callable("own_kinds:grade", "")

    first = reward_version(grade := loaded("1"))
    grade("text")
    assert reward_version(grade) == first == reward_version(loaded("1"))
    assert reward_version(typed(Path("own_kinds.py").read_text(), monkeypatch)) == first
    assert reward_version(loaded("2")).change_from(first)


LIMITED = """
import os, time
LIMIT, BEGAN = 1, time.time()
def grade(completion):
    if completion == "crash":
        os._exit(1)
    return float(len(completion) > LIMIT)
def timed(completion):
    return grade(completion) * bool(BEGAN)
"""


def evaluated(reward, policy=lambda messages: "aa", **options):
    rows = [{"prompt": str(number)} for number in range(8)]
    return rollbook.evaluate(dataset=rows, policy=policy, reward=reward, mlflow=False, **options)


@pytest.mark.slow
def test_the_reward_that_is_recorded_is_the_one_that_scored(project):
    def recorded(reward, **options):
        run = evaluated(reward, **options)
        return run.metrics["mean_total_reward"], run.run.provenance["reward_code"]

    steady = LIMITED.replace("time.time()", "1")
    project({"own_reward.py": steady})
    first, module = recorded("own_reward:grade"), sys.modules["own_reward"]
    assert recorded(module.grade) == recorded(module.grade, timeout=60) == first
    module.LIMIT = 2
    edited = recorded(module.grade)
    assert (first[0], edited[0], first[1] == edited[1]) == (1, 0, False)
    assert recorded("own_reward:grade") == first
    module.LIMIT = 1
    Path("own_reward.py").write_text(steady.replace("= 1,", "= 2,"))
    assert recorded("own_reward:grade") == recorded(module.grade, timeout=60) == edited


@pytest.mark.slow
@pytest.mark.parametrize(
    ("name", "old", "new", "unscored"),
    [("grade", "= 1,", "= 2,", 5), ("grade", "os, time", "os, time  # a", 1), ("timed", "", "", 1)],
)
def test_a_reward_that_is_edited_during_a_run_gives_no_score(project, name, old, new, unscored):
    def policy(messages):
        if messages[-1]["content"] != "3":
            return "aa"
        Path("own_reward.py").write_text(LIMITED.replace(old, new))
        return "crash"

    project({"own_reward.py": LIMITED})
    metrics = evaluated(f"own_reward:{name}", policy, workers=1).metrics
    assert (metrics["unscored_episode_count"], metrics["mean_scored_reward"]) == (unscored, 1)


def test_resume_refuses_a_value_that_was_changed_in_a_notebook(monkeypatch):
    source = "weights = {'a': 1}\ndef grade(completion):\n    return weights['a'] / len(completion)"
    grade, policy = typed(source, monkeypatch), lambda messages: messages[-1]["content"].strip("3")
    run = evaluated(grade, policy)
    grade.__globals__["weights"]["a"] = 2
    again = {"dataset": [{"prompt": str(n)} for n in range(8)], "reward": grade, "policy": policy}
    with pytest.raises(
        rollbook.InputError, match="the reward grade has changed, in its value weights"
    ):
        rollbook.resume(run.run_id, retry_errors=True, mlflow=False, **again)


@pytest.mark.slow
def test_a_reward_model_is_known_by_its_name():
    from transformers import GPT2Config, GPT2ForSequenceClassification

    config = GPT2Config(n_embd=4, n_layer=1, n_head=1, name_or_path="team/helpful")
    assert reward_version(GPT2ForSequenceClassification(config)).code == "helpful"


STATEFUL = """
import heapq, time, uuid
LIMIT, API_KEY, CACHE, WORST, replies = 1, "sk-of-the-judge-1234567890", {}, [], []
BEGAN, SANDBOX = ONCE

def remember(table, key):
    return table.setdefault(key, len(key))

def grade(completion):
    heapq.heappush(WORST, completion)
    return float(remember(CACHE, completion) > LIMIT or not (BEGAN, SANDBOX, API_KEY, replies))

def policy(text):
    def reply(messages):
        replies.append(text)
        if messages[-1]["content"] == "3" and not __import__("os").path.exists("up"):
            raise OSError("down")
        return text
    return reply
"""


@pytest.mark.slow
@pytest.mark.parametrize("is_named", [True, False])
def test_a_value_that_changes_by_itself_is_no_edit(project, is_named):
    source = STATEFUL.replace("ONCE", "time.time(), uuid.uuid4().hex" if is_named else "1, 2")

    def run(text):
        module = importlib.import_module("own_reward")
        given = {"reward": "own_reward:grade" if is_named else module.grade}
        given |= {"policy": module.policy(text)}
        Path("up").unlink(missing_ok=True)
        run_id = evaluated(**given).run_id
        Path("up").touch()
        given |= {"dataset": [{"prompt": str(number)} for number in range(8)]}
        return rollbook.resume(run_id, retry_errors=True, mlflow=False, **given)

    project({"own_reward.py": source})
    first = run("a")
    assert rollbook.compare(first, run("aa")).candidates[0].deciding.verdict == "better"
    project({"own_reward.py": source.replace("replies = 1,", "replies = 0,")})
    assert "was changed, in its value LIMIT" in rollbook.compare(first, run("a")).headlines[0]
