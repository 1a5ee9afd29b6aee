import re
from pathlib import Path

from rollbook import query


def test_the_demo_tells_its_story_from_real_runs(cli):
    printed = cli("demo").stdout
    assert "scripted-heuristic is better than scripted-guesser" in printed
    assert "\nunparsed_pays\n" in printed
    assert "\nrank_inversion\n" in printed
    assert re.search(
        r"no plan at all +\d+ episodes, reward 0.00\na plan that failed .* -\d", printed
    )
    assert re.search(r"MLflow: \S*rollbook ui\n$", printed)
    assert query("SELECT count(mlflow_run_id) AS published FROM runs") == [{"published": 3}]
    assert len(list(Path(".rollbook/demo").glob("*.html"))) == 2
