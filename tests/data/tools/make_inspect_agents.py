"""Write inspect-agents/ with the real Inspect and its mock model: run this where it is installed.

Each sample's id names the thing that it does.
"""

import os
import tempfile
from pathlib import Path

from inspect_ai import Task, eval
from inspect_ai.dataset import Sample
from inspect_ai.log import read_eval_log, write_eval_log
from inspect_ai.model import ContentReasoning, ContentText, ModelOutput, ModelUsage, get_model
from inspect_ai.scorer import Score, accuracy, scorer
from inspect_ai.solver import solver
from inspect_ai.tool import tool

IDS = ("tools", "direct", "redacted", "long", "overflow", "unscored", "crash")


@tool
def add():
    async def execute(a: int, b: int):
        """Add two numbers.

        Args:
            a: The first.
            b: The second.
        """
        return a + b

    return execute


def reply(messages, *_):
    asked = messages[0].text
    if asked == "tools":
        output = ModelOutput.for_tool_call("mock", "add", {"a": len(messages), "b": 2})
    elif asked == "redacted":
        thought = ContentReasoning(reasoning="gAAAAAB", redacted=True, summary="I add them.")
        output = ModelOutput.from_content("mock", [thought, ContentText(text="4")])
    else:
        reason = {"long": "max_tokens", "overflow": "model_length"}.get(asked, "stop")
        output = ModelOutput.from_content("mock", f"Reply to {asked}. " * 8, stop_reason=reason)
    cached = {"input_tokens_cache_read": 100, "input_tokens_cache_write": 20}
    output.usage = ModelUsage(input_tokens=10, output_tokens=5, total_tokens=135, **cached)
    return output


@solver
def act():
    async def solve(state, generate):
        if state.sample_id == "direct":
            for part in ("part 1", "part 2"):
                await get_model().generate(part)
            await get_model(role="critic").generate("a critique")
            return state
        state.tools = [add()]
        state = await generate(state, tool_calls="single")
        if state.sample_id == "tools":
            state = await generate(state, tool_calls="single")
        if state.sample_id == "crash":
            raise RuntimeError("the sandbox is gone")
        return state

    return solve


@scorer(metrics=[accuracy()])
def judged():
    async def score(state, target):
        await get_model().generate("a grading")
        if state.sample_id == "unscored":
            return Score.unscored()
        return Score(value="C" if state.sample_id in ("tools", "direct") else "I")

    return score


if __name__ == "__main__":
    kept = Path(__file__).resolve().with_name("inspect-agents")
    kept.mkdir(exist_ok=True)
    task = Task([Sample(name, id=name) for name in IDS], solver=act(), scorer=judged(), name="acts")
    model, critic = (get_model(f"mockllm/{name}", custom_outputs=reply) for name in "ab")
    settings = {"display": "none", "fail_on_error": False, "score_on_error": True}
    with tempfile.TemporaryDirectory() as scratch:
        os.chdir(scratch)
        [log] = eval(task, model, model_roles={"critic": critic}, log_realtime=False, **settings)
        log = read_eval_log(log.location)
        # Tracebacks name this machine's folders.
        for sample in log.samples:
            sample.events = [event for event in sample.events if event.event != "error"]
            if sample.error:
                sample.error.traceback = sample.error.traceback_ansi = ""
        write_eval_log(log, kept / "acts.eval")
