"""Write verifiers-0.3/ with the real verifiers: run this file where 0.3 is installed."""

import os
from pathlib import Path

import verifiers as vf
from datasets import Dataset
from mock_model import serve


def correct(completion, answer):
    return float(answer in completion[-1]["content"])


def brief(completion):
    return 1 / len(completion[-1]["content"])


if __name__ == "__main__":
    os.chdir(Path(__file__).parent)
    os.environ["MOCK_KEY"] = "none"
    rows = [{"question": f"What is {n}+{n}?", "answer": str(2 * n)} for n in (1, 2, 3)]
    rubric = vf.Rubric(funcs=[correct, brief], weights=[1.0, 0.2])
    env = vf.SingleTurnEnv(dataset=Dataset.from_list(rows), rubric=rubric, env_id="sums")
    url = serve("2", "It is 4", "6", "no idea")
    env.evaluate_sync(
        vf.ClientConfig(api_base_url=url, api_key_var="MOCK_KEY"),
        "mock",
        rollouts_per_example=2,
        max_concurrent=1,
        results_path=Path("verifiers-0.3"),
        save_results=True,
    )
