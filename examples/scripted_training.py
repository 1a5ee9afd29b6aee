"""A scripted stand-in for a trainer, whose policy learns to game its reward. From this folder:

python scripted_training.py
"""

import json
import random
import re
from pathlib import Path

import rollbook

ROWS = [json.loads(line) for line in Path("sums.jsonl").read_text().splitlines()]
rng = random.Random(0)


def mentions_answer(completion, answer):
    """The reward with the loophole: any number in the completion counts."""
    return str(answer) in re.findall(r"-?\d+", completion)


def only_answer(completion, answer):
    """The fix: the answer must be the only number."""
    return re.findall(r"-?\d+", completion) == [str(answer)]


def rollout(row, step):
    completion = f"The sum is {row['answer'] + rng.choice([0, 0, 1, -1])}."
    if rng.random() < (step - 10) / 20:
        near = range(row["answer"] - 2, row["answer"] + 3)
        completion = f"It must be one of {', '.join(map(str, near))}."
    return {
        "task": row["id"],
        "turns": [{"prompt": row["prompt"], "completion": completion}],
        "terms": {"mentions_answer": mentions_answer(completion, row["answer"])},
        "success": only_answer(completion, row["answer"]),  # is watched, and not trained on
        "truth": row["answer"],
    }


if __name__ == "__main__":
    held_out, train = ROWS[:40], ROWS[40:]
    with rollbook.start_training("grpo", env="sums", policy="scripted") as training:
        training.log_checkpoint(0, "weights/0", [rollout(row, 0) for row in held_out])
        for step in range(1, 31):
            batch = [row for row in rng.sample(train, 4) for _ in range(8)]
            rollouts = [rollout(row, step) | {"group": row["id"]} for row in batch]
            training.log_rollouts(step, rollouts)
            rewards = [one["terms"]["mentions_answer"] for one in rollouts]
            training.log_metrics(step, {"reward": sum(rewards) / len(rewards)})
        training.log_checkpoint(30, "weights/30", [rollout(row, 30) for row in held_out])
