"""A one-player TextArena game. It needs `pip install textarena`. From this folder:

rollbook evaluate --env textarena_game:Game --env-arg name=GuessTheNumber-v0 --policy textarena_game:bisect --seeds 0-19
"""  # noqa: E501

import re

import textarena

import rollbook


class Game(rollbook.Environment):
    def __init__(self, name):
        self.name = name

    def reset(self, seed, scenario=None, difficulty=None):
        self.game, self.reward = textarena.make(self.name), None
        self.game.reset(num_players=1, seed=seed)
        self.shown = ""
        return rollbook.Start(self._news())

    def parse(self, completion):
        return completion  # the game reads the move itself

    def step(self, completion):
        done, _ = self.game.step(completion)
        if done:
            self.reward = self.game.close()[0][0]
        return rollbook.Transition(self._news(), self.reward or 0, done=done)

    def result(self):
        return rollbook.Result(success=self.reward == 1)

    def _news(self):
        """TextArena repeats the whole game in each observation, and the conversation has that."""
        before, self.shown = self.shown, self.game.get_observation()[1]
        return self.shown.removeprefix(before).strip()


def bisect(messages):
    """A scripted policy for GuessTheNumber."""
    low, high = map(int, re.search(r"between (\d+) and (\d+)", messages[0]["content"]).groups())
    for hint in messages[2::2]:
        guess = (low + high) // 2
        low, high = (guess + 1, high) if "higher" in hint["content"] else (low, guess - 1)
    return f"[{(low + high) // 2}]"
