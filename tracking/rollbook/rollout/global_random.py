"""Environments that seed the global generator of `random` or NumPy, as many games do.

In parallel threads they would draw from one another's sequence. So each instance keeps its own
state of those generators, which is installed for each of its calls, one call at a time.
"""

import logging
import random
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, NamedTuple, Self, cast

import numpy as np

from rollbook.rollout.environment import Environment
from rollbook.rollout.loading import EnvSource

log = logging.getLogger("rollbook")

_generators_lock = threading.RLock()


class _State(NamedTuple):
    python: Any
    numpy: Any

    @classmethod
    def current(cls) -> Self:
        return cls(random.getstate(), np.random.get_state(legacy=False))

    def install(self) -> None:
        random.setstate(self.python)
        np.random.set_state(self.numpy)

    @property
    def keys(self) -> tuple[Any, ...]:
        """The Mersenne Twisters' words. Seeding changes them at once, but drawing only every
        624 numbers."""
        return self.python[1][:-1], np.asarray(self.numpy["state"].get("key", 0)).tobytes()


class IsolatedEnvs:
    """Opens instances that may run in parallel. The first `reset` shows whether they seed a
    global generator, so other threads wait for it. If they do not, they run freely."""

    def __init__(self, source: EnvSource) -> None:
        self._source = source
        self._first_reset = threading.RLock()
        self.seeds_globally: bool | None = None

    @contextmanager
    def open(self) -> Iterator[Environment]:
        with ExitStack() as stack:
            others_wait = stack.enter_context(ExitStack())
            others_wait.enter_context(self._first_reset)
            if self.seeds_globally is not None:
                others_wait.close()
            if self.seeds_globally is False:
                yield stack.enter_context(self._source.open())
            else:
                instance = _Isolated(self, others_wait.close)
                instance.env = instance.call(stack.enter_context, self._source.open())
                yield cast(Environment, instance)

    def set_seeds_globally(self, seeds_globally: bool) -> None:
        self.seeds_globally = seeds_globally
        if seeds_globally:
            log.info(
                "%s seeds the global random generator, so its instances take turns, each with a "
                "generator state of its own. Model calls still overlap.",
                self._source.name,
            )


class _Isolated:
    """A proxy that calls an environment under its own generator state."""

    env: Environment

    def __init__(self, envs: IsolatedEnvs, admit_others: Callable[[], None]) -> None:
        self._envs, self._admit_others = envs, admit_others
        self._state: _State | None = None

    def __getattr__(self, name: str) -> Any:
        found = getattr(self.env, name)
        is_method = callable(getattr(Environment, name, None))
        if self._envs.seeds_globally is False or not is_method:
            return found
        if name == "reset" and self._envs.seeds_globally is None:
            return self._first_reset
        return lambda *arguments: self.call(found, *arguments)

    def call(self, method: Callable[..., Any], *arguments: Any) -> Any:
        if not self._envs.seeds_globally:
            return method(*arguments)
        with _generators_lock:
            if self._state is None:  # the constructor, whose draws must differ between instances
                made, self._state = method(*arguments), _State.current()
                return made
            outside = _State.current()
            self._state.install()
            try:
                return method(*arguments)
            finally:
                self._state = _State.current()
                outside.install()

    def _first_reset(self, *arguments: Any) -> Any:
        with _generators_lock:
            outside = _State.current()
            # A state that no seed gives, and whose words last for the next 600 draws.
            random.seed(random.getrandbits(64))
            np.random.seed(random.getrandbits(32))
            np.random.random()
            before = _State.current()
            try:
                start = self.env.reset(*arguments)
                self._state = _State.current()
            finally:
                outside.install()
        self._envs.set_seeds_globally(self._state.keys != before.keys)
        self._admit_others()
        return start
