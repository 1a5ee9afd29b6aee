"""Kills, restarts and full disks. The tests run these small, and the benchmark in full."""

import resource
import signal
import time
from collections import Counter

import psutil

from tests.faults.harness import Place, evaluation, wait_until

QUIET = "--no-mlflow"
RESUME = ("resume", "latest", QUIET)


def unbroken(place, seeds):
    """What a run leaves when nothing happens to it, and how much CPU it takes."""
    command = place.start(*evaluation(seeds), QUIET)
    seconds = command.let_work(600)
    command.wait(0)
    return place.outcome(), seconds


def kill_at_random(new_place, kills, seeds, rng):
    """Kill each run, and its resumes, until one gets through. Returns a tally of the moments."""
    expected, seconds = unbroken(new_place(), seeds)
    tally = Counter()
    while tally["kills"] < kills:
        place, is_done = new_place(), False
        while not is_done:
            is_resume = bool(place.runs())
            command = place.start(*(RESUME if is_resume else (*evaluation(seeds), QUIET)))
            if tally["kills"] < kills:
                # By CPU time, so that a busy machine does not move the kills to the start.
                command.let_work(rng.uniform(0, 0.7 * seconds))
                time.sleep(rng.uniform(0, 0.01))
                command.process.kill()
            is_done = command.wait(0, -signal.SIGKILL).process.exitcode == 0
            stored = place.stored()
            assert place.reported() <= stored, "an episode is lost"
            assert len({row[1:] for row in stored}) == len(stored), "an episode is doubled"
            if not is_done:
                statuses = [(run.status,) for run in place.runs()]
                assert statuses == place.sql("SELECT status FROM runs")
                assert statuses in ([], [("interrupted",)], [("finished",)])
                moment = {0: "before the first episode", 2 * seeds: "after the last episode"}
                tally.update(["kills", moment.get(len(stored), "among the episodes")])
                tally["during a resume"] += is_resume
        assert place.outcome() == expected
        tally.update(runs=1, episodes=len(stored))
    return tally


def restart_postgres(server, folder, seeds, *, down_s, patience=None):
    """Crash the server under a run. With `down_s` None it stays down until the run gives up."""
    expected, _ = unbroken(Place(folder / "unbroken", server.new_database()), seeds)
    place = Place(folder / "broken", server.new_database())
    (place.folder / "hold").touch()
    command = place.start(*evaluation(seeds), QUIET, patience=patience)
    place.wait_for(40)
    (place.folder / "hold").unlink()
    place.wait_for(41)
    server.stop()
    try:
        wait_until(lambda: "Trying again" in command.stderr)
        command.wait(1) if down_s is None else time.sleep(down_s)
    finally:
        server.start()
    assert server.password not in command.stderr
    return _complete(place, command.wait(1 if down_s is None else 0), expected)


def fill_the_disk(folder, seeds, *, make_room, patience=None):
    """No file of the run may pass 400 kB. With `make_room` that is lifted while it waits."""
    expected, _ = unbroken(Place(folder / "unbroken"), seeds)
    place = Place(folder / "broken")
    command = place.start(*evaluation(seeds), QUIET, file_size=400_000, patience=patience)
    wait_until(lambda: "make room on its disk. Trying again" in command.stderr)
    if make_room:
        unlimited = (resource.RLIM_INFINITY,) * 2
        psutil.Process(command.process.pid).rlimit(resource.RLIMIT_FSIZE, unlimited)
    return _complete(place, command.wait(0 if make_room else 1), expected)


def _complete(place, command, expected):
    """Returns how many episodes the run had when its first process ended."""
    stored = place.stored()
    assert place.reported() <= stored
    if command.process.exitcode:
        *_, advice, error = command.stderr.splitlines()
        assert error.startswith("Error: cannot use the store at")
        assert advice.endswith(f"rollbook resume {place.runs()[0].run_id} {QUIET}")
        assert len(stored) < len(expected["episodes"])
        place.run(*RESUME)
    assert place.outcome() == expected
    return len(stored)
