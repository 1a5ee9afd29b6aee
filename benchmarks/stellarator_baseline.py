"""An evaluation as the old script made it: one core, reference tolerances, no cache.

For each seed it solved the start for the prompt, the start again for the replay, and the design
after every action, the submit included.
"""

import json
import os
import subprocess
import sys

from fusion_lab import StellaratorEnvironment
from fusion_lab.llm_agent import build_prompt, parse_action_plan
from fusion_lab.models import Design, Evaluation
from fusion_lab.solver import SETTINGS
from fusion_lab.solver.vmec import solve

REFERENCE_SETTINGS = SETTINGS | {"ftol_array": [1e-17, 1e-13]}


class UncachedSolver:
    version = "reference"
    solves = 0

    def evaluate(self, design: Design) -> Evaluation:
        self.solves += 1
        return solve(design, REFERENCE_SETTINGS)

    def prefetch(self, design: Design) -> None:
        pass


def main(command: str) -> None:
    solver = UncachedSolver()
    env = StellaratorEnvironment(solver)
    rewards = []
    for seed in range(3):
        shell = [os.environ.get("SHELL", "/bin/sh"), "-lc", command]
        completion = subprocess.check_output(shell, input=build_prompt(env.reset(seed)), text=True)
        env.reset(seed)
        for action in parse_action_plan(completion):
            observation = env.step(action).observation
            if action.intent == "submit":
                solver.evaluate(Design(**observation["design"]))
        rewards.append(env.result().env_reward)
    print(json.dumps({"solves": solver.solves, "rewards": rewards}))


if __name__ == "__main__":
    main(sys.argv[1])
