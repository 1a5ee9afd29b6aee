"""The work that every row shares: a search of six turns. It imports no tracker, so that each
side of a row plays the very same game."""

import json
import random

TURNS = 6
RULES = (
    "You are tuning a furnace whose best setting is a whole number from 0 to 999. Each turn, "
    "choose a setting, and you will be told the yield that it gave and on which side the best "
    "one lies. Every trial has a cost, and the last one is paid by its yield. You have six "
    'trials. Think briefly, then answer with one JSON object, such as {"setting": 500}.'
)


class Furnace:
    def __init__(self, seed: int) -> None:
        self.best = random.Random(seed).randrange(1000)
        self.trials = 0
        self.score = 0.0
        self.report = f"Furnace {seed} is cold, and no setting has been tried. What is your first?"

    def attempt(self, setting: int) -> dict[str, float]:
        """Take one step, and return what it paid."""
        self.trials += 1
        self.score = 1 - abs(setting - self.best) / 1000
        side = "above" if self.best > setting else "at or below"
        self.report = (
            f"Trial {self.trials} of {TURNS}: the setting {setting} gave a yield of "
            f"{self.score:.3f}. The best setting lies {side} it. What is your next?"
        )
        return {"cost": -0.05, "yield": self.score if self.is_over else 0.0}

    @property
    def is_over(self) -> bool:
        return self.trials == TURNS

    @property
    def is_solved(self) -> bool:
        return self.score > 0.9


def answer(last_message: str, variant: int = 0) -> str:
    """The instant model."""
    setting = (sum(last_message.encode()) + variant) * 37 % 1000
    return f'The last report narrows it down, so I will try {setting}. {{"setting": {setting}}}'


def collector_line(seed: int) -> str:
    """A short episode in the collector's format, to import."""
    rng = random.Random(seed)
    rewards = [round(rng.uniform(-1, 1), 4) for _ in range(TURNS)]
    steps = [
        {
            "step": index,
            "prompt": f"Turn {index}. The budget is {rng.random():.3f}. "
            + "Choose an action. " * 8,
            "completion": json.dumps({"action_type": "collect", "amount": rng.randrange(100)}),
            "action": {"action_type": "collect", "amount": rng.randrange(100)},
            "parsed_ok": True,
            "reward": reward,
            "done": index == TURNS - 1,
            "rule_violations": [],
            "observation_summary": {"step_index": index, "significance": rng.random()},
        }
        for index, reward in enumerate(rewards)
    ]
    flags = ("discovered", "correct_mass", "correct_channel", "correct_spin")
    episode = {
        "seed": seed,
        "scenario": "light",
        "difficulty": "medium",
        "truth": {"mass": 125.0},
        **dict.fromkeys(("total_reward", "cumulative_reward"), sum(rewards)),
        **{name: rng.random() < 0.5 for name in flags},
        "steps": steps,
    }
    return json.dumps(episode) + "\n"
