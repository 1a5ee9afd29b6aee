"""A guessing game behind OpenEnv's own server, on loopback."""

import os
import socket
import threading
from contextlib import contextmanager

from tests.programs import require_module

require_module("openenv")
# OpenEnv imports Gradio, which reports its use. `create_fastapi_app` mounts no web interface.
os.environ["GRADIO_ANALYTICS_ENABLED"] = "False"

import uvicorn  # noqa: E402
from fastmcp import FastMCP  # noqa: E402
from openenv.core import env_server  # noqa: E402
from openenv.core.env_server import mcp_environment, mcp_types  # noqa: E402
from pydantic import Field, field_validator  # noqa: E402
from pydantic_core import PydanticCustomError  # noqa: E402

ENDS_SESSION, REFUSED, CRASHES = 7, 8, 9


class Guess(env_server.Action):
    number: int = Field(ge=0, le=9, description="Your guess")

    @field_validator("number")
    @classmethod
    def _a_rule_that_the_schema_does_not_show(cls, number):
        if number == REFUSED:
            raise PydanticCustomError("refused", "not that one")
        if number == ENDS_SESSION:
            raise ValueError("OpenEnv cannot serialize this, and hangs up")
        return number


class Hint(env_server.Observation):
    hint: str


class Game(env_server.Environment):
    """The secret is the seed, modulo 4."""

    SUPPORTS_CONCURRENT_SESSIONS = True
    secret = 0

    def reset(self, seed=None, offset=0, **_):
        self.secret = seed % 4 + offset
        return Hint(hint="guess", metadata={"secret": self.secret})

    def step(self, action, **_):
        if action.number == CRASHES:
            raise OverflowError("the game broke")
        won = action.number == self.secret
        hint = "higher" if action.number < self.secret else "lower"
        return Hint(hint=hint, reward=5 if won else -1, done=won, metadata={"is_success": won})

    @property
    def state(self):
        return env_server.State()

    def get_metadata(self):
        return env_server.types.EnvironmentMetadata(
            name="game", description="Find the secret number.", version="2.1"
        )


class ToolGame(mcp_environment.MCPEnvironment):
    """The same with MCP tools. Only `submit` is rewarded, and a `Guess` is an action too."""

    state = env_server.State()

    def __init__(self):
        super().__init__(FastMCP("game"))
        self.game, self.outcome = Game(), None

        @self.mcp_server.tool
        def compare(name: int) -> str:
            """Say where the secret lies."""
            if name == CRASHES:
                raise OverflowError("too large")
            return self.game.step(Guess(number=name)).hint

        @self.tool(mode="simulation")
        def submit(number: int) -> str:
            self.outcome = self.game.step(Guess(number=number))
            return "received"

        self._mode = "simulation"

    def reset(self, seed=None, **_):
        return self.game.reset(seed)

    async def step_async(self, action, **options):
        observation = await super().step_async(action, **options)
        if outcome := self.outcome:
            self.outcome = None
            return observation.model_copy(update=outcome.model_dump(exclude={"hint"}))
        return observation

    def _step_impl(self, action, **_):
        return self.game.step(action)


BY_TOOLS = ToolGame, mcp_types.CallToolAction, mcp_types.CallToolObservation
WITH_TOOLS = ToolGame, Guess, Hint


@contextmanager
def serving(sessions=None, without=(), classes=(Game, Guess, Hint)):
    """The server's address, and the server. By default it has room for one session."""
    app = env_server.create_fastapi_app(*classes, max_concurrent_envs=sessions)
    app.router.routes = [route for route in app.routes if route.path not in without]
    server = uvicorn.Server(uvicorn.Config(app, log_config=None))
    with socket.create_server(("127.0.0.1", 0)) as listener:
        url = f"http://127.0.0.1:{listener.getsockname()[1]}"
        thread = threading.Thread(target=server.run, args=[[listener]])
        thread.start()
        try:
            yield url, server
        finally:
            server.should_exit = True
            thread.join()
