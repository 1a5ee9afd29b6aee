import logging
import os
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import psutil
import pytest

from rollbook import Subprocess

TOY = """
import logging, os, signal, subprocess, sys, threading, time

class TwoArguments(Exception):
    def __init__(self, first, second):
        super().__init__(f"{first} and {second}")

class Toy:
    def __init__(self, total=0, start_up_s=0):
        time.sleep(start_up_s)
        self.total = total

    def add(self, amount):
        self.total += amount
        return self.total

    def run(self, code):
        return eval(code)

    def execute(self, code):
        exec(code)
"""
PID = ("run", "os.getpid()")


@pytest.fixture
def start():
    Path("toy.py").write_text(TOY)
    started = []

    def start(*args):
        started.append(Subprocess("toy:Toy", *args, import_path=[str(Path.cwd())]))
        return started[-1]

    yield start
    for child in started:
        child.close()


def script(text):
    """A script with no `__main__` guard, in a process group of its own."""
    Path("script.py").write_text(f"import os, sys, time\nfrom rollbook import Subprocess\n{text}")
    command = [sys.executable, "script.py"]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, process_group=0)


def wait_until_gone(pid):
    deadline = time.monotonic() + 60
    try:
        while psutil.Process(pid).status() != psutil.STATUS_ZOMBIE:
            assert time.monotonic() < deadline
            time.sleep(0.02)
    except psutil.NoSuchProcess:
        pass


def test_calls_share_one_object_and_run_in_order_on_the_main_thread(start):
    child = start(10)
    child.send("add", 1)
    child.send("add", "an error that nobody waits for")
    assert child.call("add", 2) == 13
    assert child.call("run", "threading.current_thread() is threading.main_thread()")
    assert child.call("run", "print('noise') or 'x' * 5_000_000") == "x" * 5_000_000
    with ThreadPoolExecutor(4) as threads:
        assert list(threads.map(lambda n: child.call("run", str(n)), range(99))) == [*range(99)]


def test_a_target_is_a_module_a_name_or_any_callable():
    factor = 3
    for target, method in [("math", "sqrt"), ("math:sqrt", "__call__")]:
        with Subprocess(target) as child:
            assert child.call(method, 81) == 9
    with Subprocess(lambda value: value * factor) as child:
        assert child.call("__call__", 3) == 9


def test_exceptions_come_back_and_the_child_lives_on(start):
    child = start(1)
    for code, kind, text in [
        ("1 / 0", ZeroDivisionError, r"(?s)division by zero.*toy\.py"),
        ("raise TwoArguments(1, 2)", RuntimeError, "TwoArguments: 1 and 2"),
        ("sys.exit(3)", RuntimeError, "SystemExit: 3"),
    ]:
        with pytest.raises(kind, match=text):
            child.call("execute", code)
    with pytest.raises(TypeError, match="pickle"):
        child.call("run", "threading.Lock()")
    assert child.call("add", 1) == 2
    with Subprocess("absent:Class") as child, pytest.raises(ModuleNotFoundError, match="absent"):
        child.call("anything")


@pytest.mark.parametrize(
    ("code", "text"),
    [
        ("os.write(2, b'first\\nlast\\n'); os._exit(7)", "^exit status 7: last$"),
        ("os.fork() or time.sleep(600); os.kill(os.getpid(), 9)", "^killed by signal 9$"),
    ],
)
def test_a_crash_costs_one_call(start, code, text):
    child = start(10)
    child.call("add", 1)
    with pytest.raises(ChildProcessError, match=text):
        child.call("execute", code)
    assert child.call("add", 1) == 11


def test_a_time_out_kills_all_that_the_call_started_and_excludes_start_up(start):
    child = start(0, 0.6)
    pids = [child.call(*PID), child.call("run", "subprocess.Popen(['sleep', '600']).pid")]
    with pytest.raises(TimeoutError, match=r"0\.1 s"):
        child.call("run", "9 ** 9 ** 99", timeout=0.1)
    for pid in pids:
        wait_until_gone(pid)
    assert child.call("add", 1, timeout=0.5) == 1


def test_an_interrupted_call_does_not_answer_the_next(start):
    child = start()
    with pytest.raises(KeyboardInterrupt):
        child.call("run", "os.kill(os.getppid(), signal.SIGINT) or time.sleep(5)")
    assert child.call("add", 1) == 1


def test_closing_ends_another_threads_call_and_refuses_later_ones(start):
    child = start()
    pid = child.call(*PID)
    threading.Timer(0.1, child.close).start()
    with pytest.raises(ChildProcessError):
        child.call("run", "time.sleep(600)")
    with pytest.raises(ChildProcessError, match="closed"):
        child.call("add", 1)
    assert not psutil.pid_exists(pid)


def test_log_records_are_relayed(start, caplog):
    start().call("run", "logging.getLogger('rollbook.part').error('%d%%', 5)")
    assert caplog.record_tuples == [("rollbook.part", logging.ERROR, "5%")]


def test_arguments_are_not_on_the_command_line(start):
    child = start("a secret")
    assert "secret" not in " ".join(psutil.Process(child.call(*PID)).cmdline()[1:])


def test_a_file_in_the_working_directory_hides_no_library():
    for name in ("pickle", "rollbook", "statistics"):
        Path(f"{name}.py").write_text("raise SystemExit('a module of the user')")
    with Subprocess("statistics") as child:
        assert child.call("mean", [1, 3]) == 2


def test_a_daemonic_fork_gets_its_own_child_and_leaves_the_parents_alone():
    text = """
import multiprocessing
child = Subprocess("os")
before = child.call("getpid")

def work():
    print(child.call("getppid") == os.getpid(), flush=True)
    child.close()

fork = multiprocessing.get_context("fork").Process(target=work, daemon=True)
fork.start()
fork.join()
print(child.call("getpid") == before)
"""
    assert script(text).communicate()[0] == "True\nTrue\n"


def test_ctrl_c_reaches_only_the_parent():
    text = """
child = Subprocess("os")
before = child.call("getpid")
try:
    os.killpg(0, 2)
    time.sleep(60)
except KeyboardInterrupt:
    time.sleep(0.1)
    print(child.call("getpid") == before)
"""
    assert script(text).communicate()[0] == "True\n"


@pytest.mark.parametrize(
    "code", ["time.sleep(600)", pytest.param("9 ** 9 ** 99", marks=pytest.mark.slow)]
)
def test_a_busy_child_ends_with_its_parent_though_a_fork_lives_on(code):
    Path("toy.py").write_text(TOY)
    text = f"""
child = Subprocess("toy:Toy", import_path=sys.path)
print(child.call("run", "os.getpid()"), flush=True)
os.fork() or time.sleep(600)
child.call("execute", "os.kill(os.getppid(), 9); {code}", timeout={600 if "sleep" in code else 1})
"""
    with script(text) as parent:
        try:
            wait_until_gone(int(parent.stdout.readline()))
        finally:
            os.killpg(parent.pid, signal.SIGKILL)
