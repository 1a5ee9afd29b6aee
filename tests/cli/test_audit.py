import json
from pathlib import Path

import pytest

from tests.conftest import modules_loaded_by
from tests.toys import record
from tests.tracking.analysis.audit_simulation import hedging_bonus, simulate


@pytest.fixture
def flawed():
    return record(simulate(0, 25, 8, hedging_bonus), label="flawed")


def test_the_gate_fails_only_on_a_finding_and_only_if_asked(call, flawed):
    text = call("audit", "flawed", "--reweight", "hedge=0").stdout
    assert f"Audit of flawed ({flawed.run_id})" in text
    assert "1 finding; 6 checks passed, 3 skipped." in text
    assert text.endswith("No longer found\n  suspect_term (hedge)\n")
    call("audit", "flawed", "--fail-on-finding", code=3)
    record(simulate(0, 25, 8), label="sound", home="elsewhere")
    assert (
        "No findings" in call("audit", "sound", "--fail-on-finding", "--home", "elsewhere").stdout
    )


@pytest.mark.slow
def test_json_is_all_that_stdout_gets_and_its_query_runs(cli):
    record(simulate(0, 200, 1, hedging_bonus))
    done = cli("audit", "latest", "--json")
    assert "--samples" in done.stderr
    result = json.loads(done.stdout)
    [finding] = result["findings"]
    assert (finding["kind"], finding["term"], finding["weaker"]) == ("suspect_term", "hedge", True)
    assert all(set(check) == {"kind", "missing"} for check in result["skipped"])
    rows = json.loads(cli("sql", finding["sql"], "--json").stdout)
    assert set(finding["episodes"]) < {row["episode_id"] for row in rows}


@pytest.mark.usefixtures("flawed")
@pytest.mark.parametrize(
    ("weights", "fix"),
    [
        (["hedge"], "TERM=WEIGHT"),
        (["hedge=nan"], "give a number"),
        (["hedg=0"], "use one of 'hedge'"),
        (["hedge=0", "hedge=1"], "keep one"),
    ],
)
def test_a_bad_weight_gets_one_line(call, weights, fix):
    done = call("audit", "flawed", *(f"--reweight={weight}" for weight in weights), code=2)
    [line] = done.stderr.splitlines()
    assert "--reweight" in line
    assert fix in line


def test_it_makes_no_home(call):
    assert "there are no runs" in call("audit", "latest", code=2).stderr
    assert not list(Path().iterdir())


@pytest.mark.usefixtures("flawed")
@pytest.mark.slow
def test_it_changes_nothing_and_loads_nothing_heavy():
    def files():
        return {path: path.read_bytes() for path in Path().rglob("*") if path.is_file()}

    before = files()
    modules = modules_loaded_by("audit", "flawed")
    assert "numpy" in modules
    assert not modules & {"mlflow", "scipy.stats", "matplotlib"}
    assert files() == before
