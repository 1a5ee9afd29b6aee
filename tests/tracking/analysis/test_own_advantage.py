"""Where a trainer's own advantage is stored, the audit, the scan and the explorer show that."""

import re

import pytest
from starlette.testclient import TestClient

import rollbook
from rollbook.explorer.app import create_app
from rollbook.records.episode import Episode
from rollbook.reports.pages.request import url
from rollbook.settings import Home
from rollbook.store.database import Store
from tests.trainings import add_training


def rollouts(has_advantages):
    """A right answer shows its work, and is so long that its total reward is the lowest. The
    trainer scales each term before it adds them, and so favours it all the same."""
    for step in range(1, 21):
        for task in range(4):
            for sample in range(4):
                is_right = sample < (3 if step > 10 else task == 0)
                text = f"Let me verify each case: {task}" if is_right else f"Maybe {sample}"
                yield Episode(
                    task=f"{step}-{task}",
                    train_step=step,
                    group=f"g{step}-{task}",
                    split="train",
                    sample=sample,
                    success=is_right,
                    total_reward=-30 if is_right else -10,
                    advantage=(1.25 if is_right else -0.75) if has_advantages else None,
                    turns=[{"prompt": f"Task {step}-{task}", "completion": text}],
                )


@pytest.mark.parametrize(
    ("has_advantages", "gain", "shown"), [(True, 2, {1.25, -0.75}), (False, -20, {-5, 15})]
)
def test_the_trainers_advantage_comes_before_the_rewards(has_advantages, gain, shown):
    home = Home.locate()
    with Store(home, write=True) as store:
        run = add_training(store, list(rollouts(has_advantages)))

    kinds = {finding.kind for finding in rollbook.audit("grpo").findings}
    ranking = {"misaligned_reward", "rank_inversion"}
    assert kinds & ranking == (set() if has_advantages else ranking)
    [pattern] = [each for each in rollbook.scan("grpo").patterns if "verify" in each.text]
    assert pattern.advantage == pytest.approx(gain)
    client = TestClient(create_app(home), base_url="http://127.0.0.1")
    page = client.get(url("/group", run=run.run_id, group="g15-0")).text
    cells = re.findall(r'class="advantage">(?:<[^>]+>)?([^<]+)<', page)
    assert {float(cell.replace("−", "-")) for cell in cells} == shown
    assert "The advantage is the trainer's own, or else" in page
