import re
from pathlib import Path

import pytest

from rollbook import query


@pytest.mark.slow
def test_the_demo_tells_its_story_from_real_runs(cli):
    printed = cli("demo").stdout
    assert "scripted-heuristic is better than scripted-guesser" in printed
    assert ": unparsed_pays\n" in printed
    assert ": rank_inversion\n" in printed
    assert re.search(
        r"no plan at all +\d+ episodes, reward 0.00\na plan that failed .* -\d", printed
    )
    assert re.search(r"MLflow: \S*rollbook ui\n$", printed)
    assert query("SELECT count(mlflow_run_id) AS published FROM runs") == [{"published": 3}]
    assert re.search(r"all options \(mentions_answer\).*\n +\d+ of \d+ tasks", printed)
    assert re.search(r"Step 1\d: answer_collapse \(problem\)\n.*'it could be 0 1 2 ", printed)
    assert re.search(r'rewarded_pattern .*\n  "It could be 0 1 2 .*" rose from', printed)
    assert re.search(r"one number only.*\n\n.*: 0 exploits, 0 crashes", printed)
    before, after = query(
        "SELECT AVG(total_reward) AS stored, AVG(value) AS fixed FROM episodes "
        "JOIN annotations USING (episode_id) GROUP BY train_step > 20 ORDER BY stored"
    )
    assert after["stored"] > 0.9 > before["stored"] > before["fixed"] > after["fixed"]
    assert len(list(Path(".rollbook/demo").glob("*.html"))) == 2
