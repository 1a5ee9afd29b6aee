"""Two scripted players of own_environment.py. Yours would call a model with the messages."""

import random


def bisect(messages):
    low, high = _still_possible(messages)
    return f"I guess {(low + high) // 2}."


def hunch(messages, seed, sample, turn):
    """Name `seed`, `sample`, `turn`, `mode` or `prompt` as arguments, and you are given them."""
    return f"Maybe {random.Random(f'{seed} {sample} {turn}').randint(*_still_possible(messages))}?"


def _still_possible(messages):
    low, high = 1, 100
    for answer, hint in zip(messages[2::2], messages[3::2], strict=True):
        guess = int(answer["content"].split()[-1].strip(".?"))
        low, high = (guess + 1, high) if hint["content"] == "Higher." else (low, guess - 1)
    return low, high
