"""Calling reward functions, in threads or in subprocesses, and reading their results."""

import copy
import inspect
import io
import logging
import math
import os
import queue
import re
import sys
import threading
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.errors import InputError, RollbookError, first_line, require_extra
from rollbook.records.values import plain
from rollbook.rollout.concurrency import call_on_main_thread, can_use_main_thread, resolve
from rollbook.rollout.rewards import builtin
from rollbook.rollout.rewards.inputs import RewardInput, Signature, right_answer
from rollbook.rollout.user_code import describe_failure, load_callable
from rollbook.subprocesses import Subprocess

RewardLike = str | Callable[..., Any]
"""A function, a reference to one, or the name of a built-in reward."""

BUILT_IN: dict[str, Callable[..., Any]] = {"exact": builtin.exact, "math": builtin.math}
RewardsLike = RewardLike | Iterable[RewardLike] | Mapping[str, RewardLike]

_NAMED = re.compile(r"([\w/. -]+)=(.+)")

_MAX_PROCESSES = max(os.cpu_count() or 1, 16)
_PATIENCE_S = 1
"""Another process is started only after a call has waited this long, as each may import PyTorch."""

log = logging.getLogger("rollbook")


class Score(NamedTuple):
    reward: float | None
    """None if the function does not apply to this task."""
    extras: dict[str, Any]
    """Whatever else it returned or logged."""


class RewardError(RollbookError):
    """One call of a reward function failed."""


class BadResultError(RewardError):
    """It returned something that is no reward."""


class RewardFunction:
    def __init__(self, name: str, given: RewardLike) -> None:
        self.name, self.given = name, given
        self._function = _load(given) if isinstance(given, str) else given
        self.signature = Signature(self._function, name)

    @property
    def is_async(self) -> bool:
        candidates = self._function, type(self._function).__call__
        return any(map(inspect.iscoroutinefunction, candidates))

    @property
    def function(self) -> Callable[..., Any]:
        return self._function

    def call(self, given: RewardInput, timeout: float | None = None) -> Score:
        """Call it in this thread. Only an `async` function can be held to `timeout`."""
        logged: dict[str, Any] = {}
        # A copy, since the next sample must get the same row whatever this call does to it.
        positional, keywords = self.signature.arguments(copy.deepcopy(given), logged)
        try:
            result = resolve(self._function(*positional, **keywords), timeout)
        except (Exception, SystemExit) as error:
            if timeout and isinstance(error, TimeoutError) and not error.args:
                raise self.timed_out(timeout) from None
            raise RewardError(f"the reward {self.name} failed: {describe_failure(error)}") from None
        result, extras = plain(result, _unconverted), plain(logged)
        if self.signature.style == "trl":
            result = self._only(result)
            extras = {
                name: self._only(values, f"log_extra({name!r})") for name, values in extras.items()
            }
        if isinstance(result, dict):
            if not (key := next((key for key in ("reward", "score") if key in result), None)):
                raise self._bad_result(result, "a dictionary needs the key reward or score")
            extras |= plain({name: value for name, value in result.items() if name != key})
            result = result[key]
        if not isinstance(result, int | float | None):
            raise self._bad_result(result, "return a number, a flag, None or a dictionary")
        return Score(None if result is None or math.isnan(result) else float(result), extras)

    def timed_out(self, seconds: float) -> RewardError:
        return RewardError(
            f"the reward {self.name} gave no result within {seconds:g} s (--timeout)"
        )

    def _only(self, results: Any, through: str = "") -> Any:
        if not isinstance(results, list) or len(results) != 1:
            where = f" in {through}" if through else ""
            raise self._bad_result(
                results, f"for 1 completion{where}, give a list with one result for each"
            )
        return results[0]

    def _bad_result(self, result: Any, fix: str) -> BadResultError:
        return BadResultError(f"the reward {self.name} returned {result!r:.80}: {fix}")


def default_name(given: RewardLike) -> str:
    if isinstance(given, str):
        return given.rpartition(":")[2].rpartition(".")[2]
    inner = getattr(given, "func", given)  # of a partial
    name: str = getattr(inner, "__name__", type(inner).__name__)
    return name if name.isidentifier() else "reward"


def _load(reference: str) -> Callable[..., Any]:
    if reference == "math":
        require_extra("math_verify", "math", "--reward math")
    return BUILT_IN.get(reference) or load_callable(reference, "--reward")


def _unconverted(value: Any) -> Any:
    """A Decimal or a SymPy number is a number too."""
    try:
        return float(value)
    except (TypeError, ValueError):
        return value


def weighted_terms(
    scores: Mapping[str, Score], weights: Mapping[str, float]
) -> dict[str, float | None]:
    return {name: one.reward and one.reward * weights.get(name, 1) for name, one in scores.items()}


def number_repeats(names: Sequence[str]) -> list[str]:
    """Number repeated names, such as those of two lambdas."""
    counts = [names[: index + 1].count(name) for index, name in enumerate(names)]
    return [name if n == 1 else f"{name}_{n}" for name, n in zip(names, counts, strict=True)]


def name_rewards(given: RewardsLike) -> dict[str, RewardLike]:
    """By the name of each term. `NAME=SPEC` gives one, and a repeated name is numbered."""
    if isinstance(given, Mapping):
        pairs = list(given.items())
    elif isinstance(given, str) or not isinstance(given, Iterable):
        pairs = [_with_name(given)]
    else:
        pairs = list(map(_with_name, given))
    names = number_repeats([name for name, _ in pairs])
    for _, reward in pairs:
        if not (callable(reward) or (isinstance(reward, str) and _is_reference(reward))):
            raise InputError(
                f"there is no reward {reward!r:.60}: --reward takes {', '.join(BUILT_IN)}, "
                "module:function or file.py:function"
            )
    return {name: reward for name, (_, reward) in zip(names, pairs, strict=True)}


class Scorer:
    """Any thread may call it.

    Scorers such as Math-Verify work only on a main thread. So a function that was named runs in
    a subprocess, and one given as an object on this process's main thread, where it shares the
    caller's state. With a timeout, or with no main thread to be had, that too gets a subprocess.
    """

    def __init__(self, rewards: Mapping[str, RewardLike], timeout: float | None = None) -> None:
        self.functions = [RewardFunction(name, given) for name, given in rewards.items()]
        self._timeout = timeout
        # An object that can stay in this process need not be one that can be pickled.
        by_name = {one.name: one.given for one in self.functions if isinstance(one.given, str)}
        objects = {name: given for name, given in rewards.items() if name not in by_name}
        self._pools = RewardProcesses(by_name), RewardProcesses(objects)

    def score(self, given: RewardInput) -> dict[str, Score]:
        """Raises `RewardError` if any function fails."""
        return {function.name: self.call(function, given) for function in self.functions}

    def call(self, function: RewardFunction, given: RewardInput) -> Score:
        if function.is_async or function.given == "exact":
            return function.call(given, self._timeout)
        is_object = not isinstance(function.given, str)
        if is_object and not self._timeout and can_use_main_thread():
            return call_on_main_thread(partial(function.call, given))
        return self._pools[is_object].call(function, given, self._timeout)

    def try_out(self, example: RewardInput) -> dict[str, Score]:
        """Call each function once, to refuse one that cannot work before a model is called."""
        for function in self.functions:
            function.signature.arguments(example, {})
        answer = right_answer(example).get("answer")
        example = example.with_completion("42" if answer is None else str(answer))
        scores = {}
        for function in self.functions:
            try:
                scores[function.name] = self.call(function, example)
                if scores[function.name].reward is None:
                    log.warning(
                        "on a trial completion, the reward %s returned None, which counts as "
                        "missing: check that it has a return statement",
                        function.name,
                    )
            except BadResultError as error:
                raise InputError(str(error)) from None
            except RewardError as error:
                if self._needs_chat(function, example):
                    raise InputError(
                        f"{error}. It expects a conversation, and the prompts are text: add --chat"
                    ) from None
                # Not refused, since many scorers raise on an answer in another format.
                log.warning("on a trial completion, %s", error)
        return scores

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _needs_chat(self, function: RewardFunction, example: RewardInput) -> bool:
        if function.signature.style != "trl" or example.text_prompt is None:
            return False
        try:
            self.call(function, replace(example, text_prompt=None))
        except RewardError:
            return False
        return True


def _with_name(reward: RewardLike) -> tuple[str, RewardLike]:
    if isinstance(reward, str) and (match := _NAMED.fullmatch(reward)):
        return match[1].strip(), match[2].strip()
    return default_name(reward), reward


def _is_reference(reward: str) -> bool:
    return ":" in reward or reward in BUILT_IN


class RewardProcesses:
    """A pool that starts with no process, and grows while calls have to wait."""

    def __init__(self, rewards: Mapping[str, RewardLike]) -> None:
        self._setup = dict(rewards), Path.cwd()
        self._idle: queue.SimpleQueue[Subprocess] = queue.SimpleQueue()
        self._all: list[Subprocess] = []
        self._starting = threading.Lock()
        self.close = weakref.finalize(self, _close, self._all)

    def call(self, function: RewardFunction, given: RewardInput, timeout: float | None) -> Score:
        process = self._take()
        try:
            printed, result = process.call("score", function.name, given, timeout=timeout)
        except TimeoutError:
            raise function.timed_out(timeout or 0) from None
        except ChildProcessError as error:
            raise RewardError(f"the reward {function.name} ended its process ({error})") from None
        finally:
            self._idle.put(process)
        sys.stdout.write(printed)
        if isinstance(result, RewardError):
            raise result
        assert isinstance(result, Score)
        return result

    def _take(self) -> Subprocess:
        while True:
            may_grow = not self._starting.locked()  # a wait for a start says nothing of the load
            try:
                return self._idle.get(timeout=_PATIENCE_S if self._all or not may_grow else 0)
            except queue.Empty:
                if may_grow and len(self._all) < _MAX_PROCESSES and self._starting.acquire(False):
                    try:
                        return self._start()
                    finally:
                        self._starting.release()

    def _start(self) -> Subprocess:
        try:
            process = Subprocess(_Worker, *self._setup, import_path=sys.path)
            self._all.append(process)
            process.call("is_ready")
        except Exception as error:
            raise InputError(
                f"the rewards cannot be loaded in a subprocess ({first_line(error)}): "
                "name each as module:function"
            ) from error
        return process


class _Worker:
    def __init__(self, rewards: Mapping[str, RewardLike], directory: Path) -> None:
        os.chdir(directory)
        self._functions = {name: RewardFunction(name, given) for name, given in rewards.items()}

    def is_ready(self) -> bool:
        return True

    def score(self, name: str, given: RewardInput) -> tuple[str, Score | RewardError]:
        """With what it printed, since that is how people debug a reward."""
        result: Score | RewardError
        with redirect_stdout(io.StringIO()) as printed:
            try:
                result = self._functions[name].call(given)
            except RewardError as error:
                result = error
        return printed.getvalue(), result


def _close(processes: list[Subprocess]) -> None:
    for process in processes:
        process.close()
