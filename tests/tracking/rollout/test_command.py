import time
from pathlib import Path

import psutil
import pytest

from rollbook import InputError, evaluate, query
from tests.toys import Counter

GOOD = """echo '[{"add": 1}]'"""


def run(command, seeds="0", **options):
    result = evaluate(
        Counter, completion_command=command, seeds=seeds, mode="plan", mlflow=False, **options
    )
    return list(result.episodes())


def is_gone(pid):
    for _ in range(200):
        try:
            if psutil.Process(pid).status() == psutil.STATUS_ZOMBIE:
                return True
        except psutil.NoSuchProcess:
            return True
        time.sleep(0.05)
    return False


def test_the_command_gets_the_prompt_and_its_seed():
    command = "cat; echo $FUSION_LAB_SEED $ROLLBOOK_SEED $ROLLBOOK_SAMPLE $ROLLBOOK_TOP_P"
    turn = run(command, seeds="7,7", top_p=0.5)[1].turns[0]
    assert turn.completion == f"{turn.prompt}7 7 1 0.5\n"
    assert turn.latency_s > 0


def test_it_runs_in_the_users_login_shell(monkeypatch, tmp_path):
    shell = tmp_path / "shell"
    shell.write_text('#!/bin/sh\necho "$@"')
    shell.chmod(0o755)
    monkeypatch.setenv("SHELL", str(shell))
    assert run("my model")[0].turns[0].completion == "-lc my model\n"


@pytest.mark.parametrize(
    ("fault", "reason"),
    [
        ("echo out of memory >&2; exit 3", "exited with status 3: out of memory"),
        ("no-such-program", "status 127"),
        ("kill -9 $$", "killed by signal 9"),
        (r"printf '\377\376 not text'", "not UTF-8"),
        (r"printf 'caf\351'", "not UTF-8"),
        ("yes", "more than 8 MiB on stdout"),
        ("yes >&2", "more than 64 MiB on stderr"),
    ],
)
@pytest.mark.slow
def test_a_failing_command_costs_only_its_episode(fault, reason):
    episodes = run(f'if [ "$ROLLBOOK_SEED" = 1 ]; then {fault}; else {GOOD}; fi', seeds="0-2")
    assert [episode.status for episode in episodes] == ["ok", "error", "ok"]
    assert reason in episodes[1].error
    assert episodes[1].turns[0].prompt


@pytest.mark.parametrize("ending", ["wait", "exec >&- 2>&-; sleep 600"])
@pytest.mark.slow
def test_a_hanging_command_is_ended_with_its_children(ending):
    command = f"sleep 600 & echo $! > pids; timeout 600 sleep 600 & echo $! >> pids; {ending}"
    [episode] = run(command, timeout=3)
    assert "timed out after 3 s" in episode.error
    pids = Path("pids").read_text().split()
    assert [is_gone(int(pid)) for pid in pids] == [True, True]


def test_a_helper_left_in_the_background_does_not_hold_up_the_answer():
    [episode] = run(f"sleep 600 & echo $! > pid; {GOOD}", timeout=60)
    psutil.Process(int(Path("pid").read_text())).kill()
    assert (episode.status, len(episode.steps)) == ("ok", 1)


@pytest.mark.parametrize("command", [GOOD, f"head -c 300000 /dev/zero >&2; cat >/dev/null; {GOOD}"])
def test_a_long_prompt_never_blocks(command, monkeypatch):
    monkeypatch.setattr(Counter, "goal", "x" * 2**20)
    assert run(command)[0].status == "ok"


@pytest.mark.parametrize("encoding", ["utf-8-sig", "utf-16", "utf-16-le", "utf-16-be"])
def test_a_completion_in_a_windows_encoding_is_read(encoding):
    Path("plan").write_text('[{"add": 1}]\r\n', encoding=encoding)
    assert run("cat plan")[0].turns[0].completion == '[{"add": 1}]\r\n'


def test_commands_run_in_parallel():
    meet = "touch $ROLLBOOK_SEED.here; until [ $(ls *.here | wc -l) = 3 ]; do sleep 0.05; done"
    assert [e.status for e in run(f"{meet}; {GOOD}", seeds="0-2", timeout=60)] == ["ok"] * 3


def test_an_empty_command_or_a_missing_shell_leaves_no_run(monkeypatch):
    with pytest.raises(InputError, match="--completion-command"):
        run(" ")
    monkeypatch.setenv("SHELL", "/no/such/shell")
    with pytest.raises(InputError, match="SHELL"):
        run(GOOD)
    assert query("SELECT * FROM runs") == []
