"""`--timeout` on a function, which Python cannot interrupt."""

import threading
from pathlib import Path

import pytest

import rollbook
from tests.toys import Counter, add_one


def evaluate(policy, **options):
    return rollbook.evaluate(Counter, policy, seeds="0-2", workers=1, mlflow=False, **options)


@pytest.mark.slow
def test_a_function_that_hangs_costs_one_episode_and_the_command_still_exits(cli):
    Path("slow.py").write_text(
        "import threading\n"
        "def policy(seed):\n"
        "    if seed == 1:\n"
        "        threading.Event().wait()\n"
        "    return '{\"add\": 1}'\n"
    )
    arguments = ["--env=tests.toys:Counter", "--policy=slow:policy", "--workers=1", "--no-mlflow"]
    done = cli("evaluate", *arguments, "--timeout=1", code=1)
    assert "the policy slow:policy timed out after 1 s: raise --timeout" in done.stderr
    rows = rollbook.query("SELECT status FROM episodes ORDER BY seed")
    assert [row["status"] for row in rows] == ["ok", "error", "ok"]


@pytest.mark.parametrize("timeout", [None, 60])
def test_calls_stay_in_one_thread_which_is_the_environments_unless_there_is_a_limit(timeout):
    threads = {"env": set(), "policy": set()}

    class Watched(Counter):
        def step(self, action):
            threads["env"].add(threading.current_thread())
            return super().step(action)

    def policy(messages):
        threads["policy"].add(threading.current_thread())
        return add_one(messages)

    rollbook.evaluate(Watched, policy, workers=1, timeout=timeout, mlflow=False)
    assert (threads["policy"] == threads["env"]) == (timeout is None)
    (thread,) = threads["policy"]
    thread.join(30)
    assert not thread.is_alive()


@pytest.mark.parametrize("error", [TimeoutError("mine"), SystemExit("mine")])
def test_a_functions_own_error_is_reported_as_its_own(error):
    def policy():
        raise error

    episode = next(evaluate(policy, timeout=60).episodes())
    assert episode.error.startswith(f"{type(error).__name__}: mine (test_function_timeout.py")
