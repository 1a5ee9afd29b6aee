"""A seeded tree of threads, forks, spawns and kills that all log to one store.

Each episode has a task of its own, and its writer appends that task to a file as soon as
`log_episode` returns. The store must then have each of those exactly once.
"""

import multiprocessing
import os
import random
import signal
import sys
import threading
import time
import traceback
from collections import Counter
from contextlib import suppress
from pathlib import Path

import psutil

import rollbook
from tests.faults.harness import start_process, wait_until

# What a child does: how it starts, and whose run it logs to.
_CHILDREN = ("thread", "fork", "fork into the parent's run", "fork that exits", "spawn")
_WEIGHTS = (4, 4, 4, 2, 0.4)  # a spawn costs a second of imports


def mix(place, seed):
    """Run one tree to its end, and return a tally of what happened in it."""
    folder = place.folder.resolve() / f"mix-{seed}"
    folder.mkdir()
    variables = place.environment() | {"ROLLBOOK_HOME": str(place.home.path)}
    root = start_process(target=_root, args=(folder, variables, seed))
    try:
        root.join(300)
        assert root.exitcode == 0, f"seed {seed} ended with {root.exitcode}"
        wait_until(lambda: not _group(root.pid), 300)  # the orphans of killed processes
    finally:
        for process in _group(root.pid):
            process.kill()
    assert not (folder / "failures").exists(), (folder / "failures").read_text()
    acknowledged = set(_lines(folder / "acknowledged"))
    stored = Counter(task for (task,) in place.sql(_tasks_of(seed)))
    assert acknowledged <= stored.keys(), f"seed {seed} lost an episode"
    assert set(stored.values()) == {1}, f"seed {seed} doubled an episode"
    for label in _lines(folder / "finished"):
        assert place.sql(_summary_of(label)) == [("finished", True)], f"{label} ended wrongly"
    return Counter(_lines(folder / "events"), episodes=len(acknowledged))


def _tasks_of(seed):
    return f"SELECT task FROM episodes WHERE label = '{seed}' OR label LIKE '{seed}/%'"


def _summary_of(label):
    return (
        "SELECT status, value = (SELECT count(*) FROM episodes e WHERE e.run_id = runs.run_id) "
        f"FROM runs JOIN metrics USING (run_id) WHERE runs.label = '{label}' "
        "AND name = 'episode_count'"
    )


def _group(leader):
    members = []
    for process in psutil.process_iter():
        with suppress(OSError, psutil.Error):
            if os.getpgid(process.pid) == leader and process.status() != psutil.STATUS_ZOMBIE:
                members.append(process)
    return members


def _lines(path):
    return path.read_text().splitlines() if path.exists() else []


def _note(file, line):
    descriptor = os.open(file, os.O_WRONLY | os.O_CREAT | os.O_APPEND)
    os.write(descriptor, f"{line}\n".encode())
    os.close(descriptor)


def _root(folder, variables, seed):
    os.setpgid(0, 0)
    os.chdir(folder)
    os.environ.clear()
    os.environ.update(variables)
    sys.path.insert(0, str(Path(__file__).parents[2]))
    _own_run(str(seed))


def _watched(work, *arguments):
    try:
        work(*arguments)
    except Exception:
        _note("failures", traceback.format_exc())


def _own_run(name):
    """Log while starting children. Those with runs of their own may outlive this one."""
    rng, depth = random.Random(name), name.count("/")
    kinds = ["thread", "fork"] * (depth == 0) + rng.choices(_CHILDREN, _WEIGHTS, k=4 - 2 * depth)
    inside, outside = [], []
    with rollbook.start_run(name, mlflow=False) as run:
        for number, kind in enumerate(kinds):
            _log(run, f"{name}:{number}", rng.randint(1, 3))
            _note("events", kind)
            child = _start(kind, run, f"{name}/{number}")
            (outside if kind in ("fork", "spawn") else inside).append(child)
        for child in filter(None, inside + outside):
            if not isinstance(child, threading.Thread) and rng.random() < 0.3:
                time.sleep(rng.uniform(0, 0.2))
                child.kill()
        _log(run, f"{name}:last", rng.randint(1, 10))
        _join(inside)
    _note("finished", name)
    _join(outside)


def _start(kind, run, name):
    if kind == "fork that exits":
        if (pid := os.fork()) == 0:
            with suppress(SystemExit), run:
                _watched(_log, run, name, 2)
                sys.exit()
            os._exit(0)
        os.waitpid(pid, 0)
        return None
    work = (_own_run, name) if kind in ("fork", "spawn") else (_log, run, name, 25)
    if kind == "thread":
        child = threading.Thread(target=_watched, args=work)
    else:
        child = multiprocessing.get_context(kind.split()[0]).Process(target=_watched, args=work)
    child.start()
    return child


def _join(children):
    for child in filter(None, children):
        child.join()
        if getattr(child, "exitcode", 0) == -signal.SIGKILL:
            _note("events", "kill")


def _log(run, name, count):
    for number in range(count):
        task = f"{name}#{number}"
        run.log_episode({"task": task, "total_reward": number})
        _note("acknowledged", task)
