"""Write inspect/ with the real Inspect and its mock model: run this file where it is installed."""

import os
import tempfile
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import ChatMessageUser, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, includes, mean, scorer, stderr
from inspect_ai.solver import solver, system_message

ANSWERS = ["2", "It is 4", "7", "no idea", "4", "six"]


@solver
def ask_twice():
    async def solve(state, generate):
        if state.sample_id == "broken":
            raise RuntimeError("the sandbox is gone")
        state = await generate(state)
        state.messages.append(ChatMessageUser(content="Your final answer?"))
        return await generate(state)

    return solve


@scorer(metrics=[accuracy(), stderr()])
def graded():
    async def score(state, target):
        text = state.output.completion
        return Score(value="C" if text == target.text else "P" if target.text in text else "I")

    return score


@scorer(metrics={"*": [mean()]})
def style():
    async def score(state, target):
        text = state.output.completion
        return Score(value={"short": len(text) == 1, "characters": len(text)})

    return score


def replies():
    for answer in ANSWERS:
        for text in ("Let me think. " * 10, answer):
            output = ModelOutput.from_content("mock", text)
            output.usage = ModelUsage(input_tokens=10, output_tokens=5, total_tokens=15)
            yield output


def without_paths(log):
    """Tracebacks name this machine's folders. Of the events, only the model's are kept."""
    for sample in log.samples:
        sample.events = [event for event in sample.events if event.event == "model"]
        if sample.error:
            sample.error.traceback = sample.error.traceback_ansi = ""
    return log


if __name__ == "__main__":
    kept = Path(__file__).resolve().with_name("inspect")
    kept.mkdir(exist_ok=True)
    samples = [Sample(f"What is {n}+{n}?", target=str(2 * n), id=n) for n in (1, 2, 3)]
    task = Task(
        [*samples, Sample("What is 0/0?", id="broken")],
        solver=[system_message("Answer with a number. " * 6), ask_twice()],
        scorer=[includes(), graded(), style()],
        epochs=2,
        name="sums",
    )
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        for form in ("eval", "json"):
            model = get_model("mockllm/model", custom_outputs=replies(), memoize=False)
            settings = {"display": "none", "max_samples": 1, "fail_on_error": False}
            [log] = eval(task, model, log_format=form, log_realtime=False, **settings)
            write_eval_log(without_paths(read_eval_log(log.location)), kept / f"sums.{form}")
