"""A small environment, and a quick way to put episodes into a store."""

import json

import rollbook


class Counter(rollbook.Environment):
    """Count up to a target that the seed sets: 2, 3 or 4."""

    goal = 'Reach the target. Answer {"add": N}.'
    modes = ("turns", "plan")

    def __init__(self):
        self.default_action = {"add": 0}

    def reset(self, seed, scenario=None, difficulty=None):
        self.state = {"count": 0, "target": 2 + seed % 3}
        return rollbook.Start(self.state)

    def step(self, action):
        self.state["count"] += action["add"]  # in place, as many environments do
        terms = {"cost": -0.25}
        if self.result().success:
            terms["reached"] = 2.0
        done = self.state["count"] >= self.state["target"]
        return rollbook.Transition(self.state, sum(terms.values()), terms, done)

    def result(self):
        gap = abs(self.state["count"] - self.state["target"])
        return rollbook.Result(success=gap == 0, outcomes={"gap": gap})


def add_one(messages):
    return json.dumps({"add": 1})


def record(episodes, label="run", home=None, **fields):
    """Store these episodes, as dictionaries or records, as a finished run. No MLflow."""
    # Imported here, since many subprocesses load this file only for a policy or a reward.
    from rollbook.records.run import Run
    from rollbook.runs.writer import RunWriter
    from rollbook.settings import Home

    run = Run(label=label, **{"kind": "log", **fields})
    with RunWriter(run, Home.locate(home), publisher=None) as recording:
        recording.add([(None, rollbook.Episode.model_validate(item)) for item in episodes])
    return recording.result


def mentions_answer(completion, answer):
    """A reward with a loophole."""
    return str(answer) in completion
