"""The workload in Inspect AI, with its mock model. It runs in Inspect's own environment, and
prints how many episodes it completed and their mean reward."""

import json
import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.model import (
    ChatMessageSystem,
    ChatMessageUser,
    ModelOutput,
    ModelUsage,
    get_model,
)
from inspect_ai.scorer import Score, mean, scorer, stderr
from inspect_ai.solver import solver

from benchmarks.speed.workload import RULES, Furnace, answer


def instant(messages, *_):
    output = ModelOutput.from_content("mockllm", answer(messages[-1].text))
    output.usage = (
        ModelUsage()
    )  # or the mock would fetch a tokenizer and count, which ours does not
    return output


@solver
def play():
    async def solve(state, generate):
        furnace, steps = Furnace(state.metadata["seed"]), []
        state.messages = [ChatMessageSystem(content=RULES)]
        while not furnace.is_over:
            state.messages.append(ChatMessageUser(content=furnace.report))
            state = await generate(state)
            completion = state.output.completion
            action = json.loads(completion[completion.index("{") :])
            steps.append({"action": action, "terms": furnace.attempt(action["setting"])})
        state.metadata.update(steps=steps, success=furnace.is_solved, score=furnace.score)
        return state

    return solve


@scorer(metrics={"*": [mean(), stderr()]})
def rewards():
    async def score(state, target):
        reward = sum(sum(step["terms"].values()) for step in state.metadata["steps"])
        achieved = {name: float(state.metadata[name]) for name in ("success", "score")}
        return Score(value={"reward": reward, **achieved})

    return score


def main(count: int) -> None:
    samples = [Sample(Furnace(seed).report, metadata={"seed": seed}) for seed in range(count)]
    model = get_model("mockllm/model", custom_outputs=instant)
    task = Task(samples, solver=play(), scorer=rewards())
    [log] = eval(task, model=model, display="none", log_realtime=False)
    reward = next(score for score in log.results.scores if score.name == "reward")
    print(json.dumps([log.results.completed_samples, reward.metrics["mean"].value]))


if __name__ == "__main__":
    main(int(sys.argv[1]))
