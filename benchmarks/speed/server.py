"""Requests a second against a model server, beside bare aiohttp and Inspect AI.

The server is on loopback, takes a second for each reply, and has no limit. Each figure is of a
whole command, with its start-up. Run as a program, this module is the server or the bare client.
"""

import asyncio
import json
import random
import resource
import socket
import subprocess
import sys
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import aiohttp
from aiohttp import web

from benchmarks.common import ROLLBOOK, ROOT
from benchmarks.speed.cost import Cost, of_command
from benchmarks.speed.evaluate import INSPECT_PYTHON
from benchmarks.speed.table import Line, require, scaled

IN_FLIGHT, MOST_IN_FLIGHT = 1024, 4096
PROMPT_BYTES, REPLY_BYTES = 5_000, 12_000
_WORDS = ["the", "sum", "of", "both", "terms", "is", "therefore", "equal", "to", "twelve", "so"]


def measure(folder: Path, scale: float) -> Iterator[Line]:
    require(INSPECT_PYTHON.exists(), f"{INSPECT_PYTHON} is missing; 'make bench' installs it")
    many, few = scaled(30 * IN_FLIGHT, scale), scaled(4 * IN_FLIGHT, scale)
    with _serving() as url:
        bare = many / _bare(folder, url, many).seconds
        usual = _rollbook(folder, url, many, "--workers", IN_FLIGHT)
        ours = many / usual.seconds
        work = f"{many:,} requests, {IN_FLIGHT:,} in flight"
        yield Line(work, ours, "bare aiohttp", bare, "a second")
        inspect = few / _inspect(folder, url, few, IN_FLIGHT).seconds
        yield Line(work, ours, f"Inspect AI, on {few:,}", inspect, "a second")

        inspect = few / _inspect(folder, url, few, 0).seconds
        ours = few / _rollbook(folder, url, few).seconds
        work = f"{few:,} requests, default settings"
        yield Line(work, ours, "Inspect AI", inspect, "a second")

        count = scaled(4 * MOST_IN_FLIGHT, scale)
        memory = _rollbook(folder, url, count, "--workers", MOST_IN_FLIGHT).megabytes
        work = f"{count:,} requests, {MOST_IN_FLIGHT:,} in flight: memory"
        yield Line(work, memory, f"itself with {IN_FLIGHT:,} in flight", usual.megabytes, "MB")


@contextmanager
def _serving() -> Iterator[str]:
    command = [sys.executable, "-m", __name__, "serve"]
    with subprocess.Popen(command, cwd=ROOT, stdout=subprocess.PIPE, text=True) as server:
        try:
            yield f"http://127.0.0.1:{int(server.stdout.readline())}/v1"
        finally:
            server.kill()


def _text(seed: int, size: int) -> str:
    return " ".join(random.Random(seed).choices(_WORDS, k=size // 3))[:size]


def _dataset(folder: Path, count: int) -> Path:
    path = folder / f"{count}.jsonl"
    if not path.exists():
        rows = ({"id": n, "prompt": _text(n, PROMPT_BYTES), "answer": "12"} for n in range(count))
        path.write_text("".join(json.dumps(row) + "\n" for row in rows))
    return path


def _rollbook(folder: Path, url: str, count: int, *options: object) -> Cost:
    task = ["--dataset", _dataset(folder, count), "--reward", "exact"]
    command = [ROLLBOOK, "evaluate", *task, "--policy", "openai:mock", "--base-url", url]
    cost = of_command([*command, "--json", "--no-mlflow", *options], folder)
    require(json.loads(cost.output)["summary"]["episode_count"] == count, "episodes are missing")
    return cost


def _inspect(folder: Path, url: str, count: int, in_flight: int) -> Cost:
    command = ["env", f"XDG_DATA_HOME={folder}", INSPECT_PYTHON, "-m"]
    arguments = ["benchmarks.speed.inspect_server", _dataset(folder, count), url, in_flight]
    cost = of_command([*command, *arguments], folder)
    require(int(cost.output) == count, "Inspect's samples are missing")
    return cost


def _bare(folder: Path, url: str, count: int) -> Cost:
    return of_command([sys.executable, "-m", __name__, url, _dataset(folder, count)], folder)


def _serve() -> None:
    text = _text(-1, REPLY_BYTES)

    async def complete(request: web.Request) -> web.Response:
        await request.read()
        await asyncio.sleep(1)
        message = {"role": "assistant", "content": f"{random.random()} {text}"}
        choice = {"index": 0, "message": message, "finish_reason": "stop"}
        usage = {"prompt_tokens": 1250, "completion_tokens": 3000, "total_tokens": 4250}
        head = {"id": "1", "object": "chat.completion", "created": 0, "model": "mock"}
        return web.json_response(head | {"choices": [choice], "usage": usage})

    app = web.Application()
    app.router.add_post("/v1/chat/completions", complete)
    listener = socket.create_server(("127.0.0.1", 0), backlog=MOST_IN_FLIGHT)
    print(listener.getsockname()[1], flush=True)
    web.run_app(app, sock=listener, backlog=MOST_IN_FLIGHT, print=None, access_log=None)


async def _ask_all(url: str, dataset: Path) -> None:
    rows = map(json.loads, dataset.read_text().splitlines())

    async def work(session: aiohttp.ClientSession) -> None:
        for row in rows:
            body = {"model": "mock", "messages": [{"role": "user", "content": row["prompt"]}]}
            async with session.post(f"{url}/chat/completions", json=body) as response:
                require(bool((await response.json())["choices"]), "a reply is missing")

    async with aiohttp.ClientSession(connector=aiohttp.TCPConnector(limit=0)) as session:
        await asyncio.gather(*(work(session) for _ in range(IN_FLIGHT)))


if __name__ == "__main__":
    _, most_files = resource.getrlimit(resource.RLIMIT_NOFILE)
    resource.setrlimit(resource.RLIMIT_NOFILE, (min(2 * MOST_IN_FLIGHT, most_files), most_files))
    if sys.argv[1] == "serve":
        _serve()
    else:
        asyncio.run(_ask_all(sys.argv[1], Path(sys.argv[2])))
