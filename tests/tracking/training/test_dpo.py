"""Exported pairs, in the real DPOTrainer."""

import pytest

import rollbook
from tests.cli.test_tasks import tries
from tests.toys import record


@pytest.mark.slow
@pytest.mark.parametrize("is_text", [False, True])
def test_the_dpo_trainer_takes_a_step_on_pairs(is_text):
    from datasets import Dataset
    from trl import DPOConfig, DPOTrainer

    from tests.tracking.rollout.test_hf_models import save_model

    texts = [
        {"task": t, "total_reward": n, "turns": [{"prompt": f"{t}: ", "completion": f"{n}"}]}
        for t in "ab"
        for n in (0, 1)
    ]
    record(texts if is_text else [*tries("a", "01"), *tries("b", "10")])
    rollbook.export_run("run", "pairs.jsonl", format="pairs")
    pairs = Dataset.from_json("pairs.jsonl", cache_dir="cache")
    assert isinstance(pairs[0]["chosen"], str) == is_text
    config = DPOConfig("out", max_steps=1, use_cpu=True, bf16=False, report_to="none")
    trainer = DPOTrainer(save_model("tiny", window=256), args=config, train_dataset=pairs)
    before = [weights.clone() for weights in trainer.model.parameters()]
    assert trainer.train().training_loss == pytest.approx(0.6931, abs=1e-3)
    assert any((a != b).any() for a, b in zip(before, trainer.model.parameters(), strict=True))
