"""Small files to import, and ways to look at what came in."""

import json
import tempfile
from pathlib import Path

from rollbook.api.imports import import_runs
from rollbook.errors import InputError
from rollbook.files.archives import open_archive
from rollbook.importing.finding import find_sources, stage
from rollbook.settings import Home
from rollbook.store.database import NoStoreError, Store
from rollbook.store.reader import read_episodes
from rollbook.store.runs import list_runs, read_metrics
from rollbook.store.selection import Selection
from tests.conftest import ROOT

FORMATS, TOOLS = ROOT / "tests/data/formats", ROOT / "tests/data/tools"
AGENTS = TOOLS / "inspect-agents/acts.eval"
LOG = "step,loss,reward\n1,0.5,-1.25\n2,0.25,\n3,1.5e-3,2\n"
LOGGED = {"loss": {1: 0.5, 2: 0.25, 3: 0.0015}, "reward": {1: -1.25, 3: 2.0}}


def collected(seed, reward=1.0, **changes):
    """An episode as the old collector writes it."""
    step = {"prompt": "Café?", "completion": "{}", "action": {"action_type": "scan"}}
    step |= {"reward": reward / 2, "rule_violations": [], "observation_summary": {"n": 1}}
    return {
        "seed": seed,
        "scenario": "light",
        "difficulty": "medium",
        "truth": {"mass": 125.5},
        "total_reward": reward,
        "cumulative_reward": reward + 1,
        "terminal_reward": 0.25,
        "discovered": reward > 1,
        "correct_mass": True,
        "correct_channel": False,
        "correct_spin": None,
        "steps": [step | {"step": n, "parsed_ok": n == 0, "done": n == 1} for n in range(2)],
    } | changes


def agents_log():
    """The Inspect archive of agents, as the one object of a `.json` log."""
    with open_archive(AGENTS) as archive:
        samples = [archive.read(name)[1] for name in archive.names if name.startswith("samples/")]
        return archive.read("header.json")[1] | {"samples": samples}


def lines(*records):
    return "".join(json.dumps(record, ensure_ascii=False) + "\n" for record in records)


def write(name, content):
    path = Path(name)
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_bytes(content.encode() if isinstance(content, str) else content)
    return path


def bring(*paths, **options):
    return import_runs(*paths, mlflow=False, **options).runs


class Read:
    """The first run of a file, read as an import reads it, without the cost of a store."""

    def __init__(self, path, skip_bad=False, **columns):
        search = find_sources([Path(path)], Home.locate(), skip_bad)
        if search.failures:
            raise InputError(search.failures[0])
        [(source, form)] = search.sources()
        source.columns = columns
        with tempfile.TemporaryFile() as spool:
            staged = stage(source, form, spool)
            self.episodes = [one.episode.decode() for batch in staged[0].batches() for one in batch]
        self.runs = [one.header.run for one in staged]
        self.run, self.format, self.warnings = self.runs[0], form.name, source.warnings
        self.log = by_name(staged[0].header.metrics)
        self.hash = source.hash_files(source.files or [source.path])


def by_name(metrics):
    curves = {}
    for name, value, step in metrics:
        if step is not None:
            curves.setdefault(name, {})[step] = value
    return curves


def stored_runs(home=None):
    try:
        with Store(Home.locate(home)) as store:
            return list_runs(store)
    except NoStoreError:
        return []


def episodes_of(run, home=None):
    with Store(Home.locate(home)) as store:
        return [episode for _, episode in read_episodes(store, Selection.of_run(run.run_id))]


def log_of(run, home=None):
    with Store(Home.locate(home)) as store:
        return by_name(read_metrics(store, run.run_id))
