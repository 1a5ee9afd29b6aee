from pathlib import Path

import pytest

POLICY = """
class Log:
    file = open("log.txt", "w")

def policy(messages):
    Log.file.write("asked")
    return '{"add": 1}'
"""


@pytest.mark.slow
def test_a_file_that_a_policy_leaves_open_is_still_written(cli):
    Path("logging_policy.py").write_text(POLICY)
    options = ("--env", "tests.toys:Counter", "--policy", "logging_policy:policy")
    cli("evaluate", *options, "--seeds", "0", "--max-steps", "1", "--no-mlflow")
    assert "asked" in Path("log.txt").read_text()
