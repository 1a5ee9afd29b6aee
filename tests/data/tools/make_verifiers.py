"""Write verifiers/ with the real `vf-eval`: run this file where verifiers is installed.

It is also the taskset and the harness that `vf-eval` loads. The model is a server on loopback.
"""

import json
import os
import shutil
import subprocess
import sys
import tempfile
from pathlib import Path

import verifiers.v1 as vf
from mock_model import serve
from openai import AsyncOpenAI
from verifiers.v1.configs.harness import HarnessConfig
from verifiers.v1.harness import Harness
from verifiers.v1.runtimes import ProgramResult

__all__ = ["SumsTaskset", "TwiceHarness"]
ANSWERS = ("Let me see.", "2", "Hm.", "It is 4", "Well.", "6", "So.", "no idea")


class SumsData(vf.TaskData):
    answer: str


class SumsTask(vf.Task[SumsData]):
    @vf.reward(weight=1.0)
    async def correct(self, trace: vf.Trace) -> float:
        return float(self.data.answer in trace.last_reply)

    @vf.reward(weight=0.2)
    async def brief(self, trace: vf.Trace) -> float:
        return 1 / len(trace.last_reply)

    @vf.metric
    async def characters(self, trace: vf.Trace) -> float:
        return float(len(trace.last_reply))


class SumsTaskset(vf.Taskset[SumsTask, vf.TasksetConfig]):
    def load(self):
        rows = (SumsData(idx=n, prompt=f"What is {n}+{n}?", answer=str(2 * n)) for n in (1, 2, 3))
        return [SumsTask(row, self.config.task) for row in rows]


class TwiceHarness(Harness[HarnessConfig]):
    NEEDS_CONTAINER = EXECUTES_CODE = False

    async def launch(self, ctx, trace, runtime, endpoint, secret, mcp_urls, data):
        messages = []
        async with AsyncOpenAI(base_url=endpoint, api_key=secret) as client:
            for question in (data.prompt, "Your final answer?"):
                messages.append({"role": "user", "content": question})
                reply = await client.chat.completions.create(model=ctx.model, messages=messages)
                messages.append({"role": "assistant", "content": reply.choices[0].message.content})
        return ProgramResult(exit_code=0, stdout="", stderr="")


def own_figures(traces_file):
    """The means that verifiers' dashboard shows, from its own records."""
    lines = traces_file.read_text().splitlines()
    traces = [t for line in lines for t in vf.WireEpisode.model_validate_json(line).traces]
    figures = {
        "reward": [trace.reward for trace in traces],
        "correct": [trace.rewards["correct"].value for trace in traces],
        "brief": [trace.rewards["brief"].value for trace in traces],
        "characters": [trace.metrics["characters"] for trace in traces],
    }
    return {name: sum(values) / len(values) for name, values in figures.items()}


def main():
    here = Path(__file__).resolve()
    options = (
        "sums --no-push --no-rich -m mock -r 2 -c 1 -o . --run.name run "
        "--env.agent.harness.id sums --env.agent.runtime.type subprocess "
        f"--client.api-key-var MOCK_KEY --client.base-url {serve(*ANSWERS)}"
    )
    with tempfile.TemporaryDirectory() as scratch:
        shutil.copy(here, Path(scratch, "sums.py"))
        shutil.copy(here.with_name("mock_model.py"), scratch)
        variables = os.environ | {"PYTHONPATH": scratch, "HOME": scratch, "MOCK_KEY": "none"}
        command = [Path(sys.executable).with_name("vf-eval"), *options.split()]
        subprocess.run(command, cwd=scratch, env=variables, check=True, stdout=subprocess.DEVNULL)
        kept = here.with_name("verifiers")
        kept.mkdir(exist_ok=True)
        # Each trace names the scratch folder that it ran in.
        text = Path(scratch, "run", "traces.jsonl").read_text().replace(scratch, "scratch")
    (kept / "traces.jsonl").write_text(text)
    figures = own_figures(kept / "traces.jsonl")
    here.with_name("verifiers-figures.json").write_text(json.dumps(figures, indent=2) + "\n")


if __name__ == "__main__":
    main()
