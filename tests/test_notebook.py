"""The Python API in a real Jupyter kernel, with its event loop and its classes in `__main__`."""

import pytest
from jupyter_client.manager import run_kernel

CELLS = [
    """
import rollbook

class Echo(rollbook.Environment):
    def reset(self, seed, scenario=None, difficulty=None):
        return rollbook.Start(str(seed))

    def step(self, action):
        return rollbook.Transition("", float(action is not None), done=True)

rollbook.check_env(Echo)
silent = rollbook.evaluate(Echo, lambda messages: "", seeds=range(8), label="silent", mlflow=False)
talking = rollbook.evaluate(Echo, lambda messages: "{}", seeds=range(8), label="talking")
bool(talking.run.mlflow_run_id)
""",
    "rollbook.compare(silent, talking)",
    "talking",
    "rollbook.leaderboard()",
    "rollbook.audit(silent, talking)",
    "rollbook.episodes(talking)",
    "rollbook.query('SELECT ? AS text', ['<b>'])",
]


@pytest.mark.slow
def test_results_show_in_their_cells():
    shown = []

    def keep(message):
        assert message["msg_type"] not in ("error", "stream"), message["content"]
        if message["msg_type"] == "execute_result":
            shown.append(message["content"]["data"])

    with run_kernel() as kernel:
        for cell in CELLS:
            kernel.execute_interactive(cell, output_hook=keep, timeout=300)
    assert shown[0] == {"text/plain": "True"}
    assert shown[1]["text/plain"].startswith("talking is better than silent")
    assert all("<table>" in cell["text/html"] for cell in shown[1:])
    assert all("<img" in cell["text/html"] for cell in shown[1:5])
    assert "&lt;b&gt;" in shown[-1]["text/html"]
