"""Guess a number. From this folder:

rollbook evaluate --env own_environment:GuessTheNumber --policy own_policy:bisect --seeds 0-49
"""

import random
import re

import rollbook


class GuessTheNumber(rollbook.Environment):
    goal = "Find my number, from 1 to 100, in at most seven guesses. Answer with one number."
    default_action = 0  # what an unparseable completion counts as

    def reset(self, seed, scenario=None, difficulty=None):
        self.number = random.Random(seed).randint(1, 100)
        self.guesses = []
        return rollbook.Start("Your first guess?", truth=self.number)

    def parse(self, completion):
        found = re.search(r"\b\d{1,3}\b", completion)
        return int(found[0]) if found else None

    def step(self, guess):
        self.guesses.append(guess)
        terms = {"guess_cost": -0.1}
        if guess == self.number:
            terms["found"] = 2.0
        hint = "Higher." if guess < self.number else "Lower."
        done = guess == self.number or len(self.guesses) == 7
        return rollbook.Transition(hint, sum(terms.values()), terms, done)

    def result(self):
        return rollbook.Result(success=self.number in self.guesses)


if __name__ == "__main__":
    rollbook.check_env(GuessTheNumber, "own_policy:bisect")
    print("No fault found.")
