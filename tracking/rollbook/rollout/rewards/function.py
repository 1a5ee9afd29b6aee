"""One reward function: calling it, and reading its result."""

import copy
import inspect
import math
from collections.abc import Callable
from typing import Any, NamedTuple

from rollbook.errors import RollbookError, require_extra
from rollbook.records.values import plain
from rollbook.rollout.event_loop import resolve
from rollbook.rollout.failures import describe_failure
from rollbook.rollout.references import load_callable
from rollbook.rollout.rewards import builtin
from rollbook.rollout.rewards.inputs import RewardInput
from rollbook.rollout.rewards.styles import Signature

RewardLike = str | Callable[..., Any]
"""A function, a reference to one, or the name of a built-in reward."""

BUILT_IN: dict[str, Callable[..., Any]] = {"exact": builtin.exact, "math": builtin.math}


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
