"""The work that every row shares: a search of six turns. It imports no tracker, so that each
side of a row plays the very same game."""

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
