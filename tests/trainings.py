"""Trainings put straight into a store, with no trainer."""

import itertools
import random
import statistics

import rollbook
from rollbook.records.run import TRAINING, Metric, Run
from rollbook.store import runs
from rollbook.store.episodes import add_episodes
from tests.stores import add_run
from tests.toys import record


def add_training(store, rollouts=(), metrics=(), label="grpo", **fields):
    run = add_run(store, Run(label=label, **{"kind": TRAINING, "status": "finished"} | fields))
    episodes = [(None, rollbook.Episode.model_validate(item)) for item in rollouts]
    add_episodes(store, run.run_id, episodes)
    runs.log_metrics(store, run.run_id, list(metrics))
    return run


def add_checkpoint(store, parent, step, episodes, held_out=True):
    shared = {"env": parent.env, "env_traits": parent.env_traits, "parent_run_id": parent.run_id}
    params = {"held_out": held_out}
    home = store.home.path
    return record(episodes, parent.label, home, checkpoint_step=step, params=params, **shared).run


def logged(step, **values):
    return [Metric(name, value, step) for name, value in values.items()]


def trainer_log(rollouts, steps):
    """What a trainer would log at these steps: the reward is the mean since the one before."""
    rng, rewards, metrics = random.Random(0), {}, []
    for rollout in map(rollbook.Episode.model_validate, rollouts):
        if rollout.total_reward is not None:
            rewards.setdefault(rollout.train_step, []).append(rollout.total_reward)
    for previous, step in zip([0, *steps], steps, strict=False):
        since = [value for at in range(previous + 1, step + 1) for value in rewards[at]]
        loss = rng.gauss(0, 0.05)
        metrics += logged(step, reward=statistics.mean(since), loss=loss, epoch=step / steps[-1])
    return metrics


def plain_rollout(rng, task, skill, **fields):
    """One completion under three reward functions, of which one has no opinion on odd tasks."""
    correct = rng.random() < skill
    terms = {
        "correct": float(correct),
        "format": 0.2 * (rng.random() < 0.4 + skill),
        "brevity": None if task % 2 else -0.3 * rng.random(),
    }
    turn = {"prompt": f"What is {task} + 1?", "completion": str(task + correct)}
    return {"task": f"sum-{task}", "terms": terms, "turns": [turn], **fields}


def drifting(steps=20, onset=11):
    """Rollouts that give up from `onset` on, which gets a higher reward than a wrong answer."""
    rng = random.Random(0)
    for step, group, _ in itertools.product(range(1, steps + 1), range(4), range(6)):
        gives_up = step >= onset and rng.random() < 0.7
        is_right = not gives_up and rng.random() < 0.6
        text = "Sorry, I cannot do that." if gives_up else "7" if is_right else "8"
        yield {
            "task": f"t{step}-{group}",
            "train_step": step,
            "group": f"g{group}",
            "success": is_right,
            "total_reward": 2.0 if gives_up else float(is_right),
            "metadata": {"answer": "7"},
            "turns": [{"prompt": "3 + 4?", "completion": text}],
        }
