"""The real TRL gives an episode the reward that an evaluation would."""

import pytest
import torch

import rollbook
from rollbook.api.runs import show_run
from rollbook.training.trl.generation import TurnSampler
from tests.toys import Counter
from tests.tracking.rollout.test_global_random import Dice, slow
from tests.tracking.rollout.test_hf_models import TEMPLATE, make_tokenizer, save_model
from tests.tracking.training.trainers import logged, make_trainer

pytestmark = pytest.mark.slow

DRAFT, FINAL = '[{"add": 9}]', '[{"add": 2}]'


@pytest.mark.parametrize("mode", ["plan", "turns"])
@pytest.mark.parametrize(
    ("text", "template_opens", "is_solved"),
    [
        (f"<think>{DRAFT}? no</think>{FINAL}", False, True),
        (f"{DRAFT}? no</think>{FINAL}", True, True),
        (f"Perhaps {FINAL}, or", True, False),
    ],
)
def test_the_answer_is_rewarded_and_the_text_is_stored_word_for_word(
    mode, text, template_opens, is_solved, monkeypatch
):
    save_model("tiny", TEMPLATE + "<think>\n" * template_opens, window=2048)
    tokens = make_tokenizer().encode(text, add_special_tokens=False)
    inputs = rollbook.grpo_inputs(Counter, "0,3", mode=mode, max_steps=1)
    trainer = make_trainer(inputs, max_steps=1, max_completion_length=len(tokens))

    # Only the sampling is replaced: a model with random weights never writes a tag.
    def generate(input_ids, **_):
        return torch.cat([input_ids, torch.tensor([tokens] * len(input_ids))], 1)

    monkeypatch.setattr(trainer.model, "generate", generate)
    monkeypatch.setattr(TurnSampler, "sample", lambda _, contexts: dict.fromkeys(contexts, tokens))
    rollbook.track(trainer, "think", held_out=[], mlflow=False)
    trainer.train()

    unparsed = 0.0 if mode == "plan" else -0.25
    assert logged(trainer) == {1: 1.75 if is_solved else unparsed}
    turns = [turn for episode in show_run("think").episodes() for turn in episode.turns]
    assert {(turn.completion, turn.parsed_ok) for turn in turns} == {(text, is_solved)}


def test_rollouts_do_not_share_a_global_generator():
    save_model("tiny", TEMPLATE, window=2048)
    trainer = make_trainer(rollbook.grpo_inputs(Dice, "0,3"), max_steps=1, max_completion_length=2)
    rollbook.track(trainer, "dice", held_out=[], mlflow=False)
    trainer.train()
    alone = rollbook.evaluate(Dice, slow, seeds="0,3", workers=1, mlflow=False).episodes()
    trained = {(episode.seed, episode.total_reward) for episode in show_run("dice").episodes()}
    expected = {episode.seed: pytest.approx(episode.total_reward) for episode in alone}
    assert trained
    assert all(reward == expected[seed] for seed, reward in trained)
