"""A reasoning-gym dataset with its own scorer, unchanged. It needs `pip install reasoning-gym`."""

import re

import reasoning_gym

import rollbook


def one_leg_each(prompt):
    """A scripted policy that counts the animals, and not their legs."""
    return str(sum(map(int, re.findall(r"\d+", prompt))))


data = reasoning_gym.create_dataset("leg_counting", size=50, seed=0)
print(rollbook.evaluate(dataset=data, reward=data.score_answer, policy=one_leg_each, label="legs"))
