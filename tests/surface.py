"""The public surface as text. After a deliberate addition: python -m tests.surface"""

import json
import tempfile
from contextlib import chdir
from pathlib import Path
from unittest.mock import patch

import click
from rollbook.cli import main

from rollbook.api.maintenance import Copied
from rollbook.api.query import open_query
from rollbook.api.runs import show_run
from rollbook.store.query import VIEWS
from tests.conftest import ROOT, call_cli, pytest_configure
from tests.sample_home import add_checkpoints, played
from tests.signatures import python_names
from tests.toys import record
from tests.tracking.rollout.test_datasets import write_lines
from tests.trainings import drifting

PINNED = ROOT / "tests" / "data" / "surface.txt"
_TOY = "--env tests.toys:Counter"
_ASKED = [
    f"prompt {_TOY}",
    f"evaluate {_TOY} --policy tests.toys:add_one --no-mlflow --json",
    f"replay {_TOY} --action-plan-file plan.json --no-mlflow --json",
    f"monitor {_TOY} --action-plan-file plan.json --no-mlflow --json",
    "resume model --no-mlflow --json",
    "train --json",
    "runs --json",
    "show grpo --json",
    "show hacked --episode 1 --json",
    "episodes hacked --json",
    "tasks drift --json",
    "compare sft --json",
    "compare sft@200 sft@0 --json",
    "compare seeded other --across-runs --by topic --json",
    "show seeded --by topic --json",
    "leaderboard --json",
    "audit hacked --reweight solved=-1 --json",
    "evidence grpo --json",
    "scan drift --json",
    "diagnose drift --json",
    "annotate drift --name sorry --regex Sorry --no-mlflow --json",
    "review drift --name sorry --sample 5 --no-mlflow --json",
    "rescore drift --reward exact --no-mlflow --json",
    "probe --dataset rows.jsonl --reward tests.toys:mentions_answer --no-mlflow --json",
    "import lines.jsonl --no-mlflow --json",
    "sync --home empty --json",
    "copy --json",
]
# The keys within these are metric names, file names or the user's own.
_OPEN = {
    "summary",
    "intervals",
    "unknown",
    "left_out",
    "params",
    "provenance",
    "weights",
    "texts",
    "tags",
}


def surface():
    """It fills the working directory, which must be empty."""
    hacked = record(played(1, hacked=True), "hacked")
    add_checkpoints()
    parts = {
        "Python": python_names(),
        "Commands": _parameters(),
        "Views": _columns(),
        "Metrics, given the outcomes 'flag' and 'number' and three terms": sorted(hacked.metrics),
        "JSON": _json_keys(),
    }
    return "\n".join(f"# {title}\n" + "\n".join(lines) + "\n" for title, lines in parts.items())


def _parameters():
    for name, command in {"rollbook": main, **main.commands}.items():
        yield name
        for parameter in command.params:
            facts = parameter.to_info_dict()
            if isinstance(parameter, click.Argument):
                yield f"  {parameter.make_metavar(click.Context(command))}"
                continue
            takes = "|".join(facts["type"].get("choices", ())) or parameter.type.name
            default = facts["default"] if parameter.show_default else None
            words = [*parameter.opts, *[f"<{takes}>"] * (not parameter.is_flag)]
            yield "  " + " ".join(words + ([] if default is None else [f"= {default}"]))


def _columns():
    for view in VIEWS.split(", "):
        with open_query(f"SELECT * FROM {view}", None) as (columns, _):
            yield f"{view}: {', '.join(columns)}"


def _json_keys():
    takes_json = {
        name for name, one in main.commands.items() if any("--json" in p.opts for p in one.params)
    }
    assert takes_json - {line.split()[0] for line in _ASKED} == {"sql"}  # its keys are the query's
    Path("plan.json").write_text('[{"add": 2}]')
    Path("lines.jsonl").write_text('{"task": "t", "total_reward": 1}\n')
    for label in ("seeded", "other") * 2:
        record([{"task": n, "total_reward": n, "metadata": {"topic": "a"}} for n in (0, 1)], label)
    record(drifting(), "drift", kind="train")
    write_lines("rows.jsonl", [{"prompt": f"Say {n}.", "answer": n} for n in range(10, 30)])
    # The keys of these two are made in cli/, and their work takes a trainer or PostgreSQL.
    with (
        patch("rollbook.training.command.train", return_value=show_run("grpo")),
        patch("rollbook.api.maintenance.copy_home", return_value=Copied("database")),
    ):
        for line in _ASKED:
            yield line
            objects = {}
            _gather(json.loads(call_cli(*line.split()).stdout), "", objects)
            for path, keys in sorted(objects.items()):
                yield f"  {path or '.'}: {', '.join(sorted(keys))}"


def _gather(value, path, objects):
    if isinstance(value, list):
        for item in value:
            _gather(item, f"{path}[]", objects)
    elif isinstance(value, dict) and value:
        objects.setdefault(path, set()).update(value)
        for key in value.keys() - _OPEN:
            _gather(value[key], f"{path}.{key}", objects)


if __name__ == "__main__":
    pytest_configure()
    with tempfile.TemporaryDirectory() as folder, chdir(folder):
        PINNED.write_text(surface())
