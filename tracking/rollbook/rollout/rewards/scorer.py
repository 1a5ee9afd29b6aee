"""Calling reward functions, in threads or in subprocesses, and reading their results."""

import copy
import io
import logging
import math
import os
import pickle
import queue
import re
import sys
import threading
import time
import weakref
from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import redirect_stdout, suppress
from dataclasses import replace
from functools import cached_property, partial
from itertools import accumulate, chain, pairwise, starmap
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.errors import InputError, RollbookError, first_line, require_extra
from rollbook.records.run import RewardVersion
from rollbook.records.values import plain
from rollbook.rollout.concurrency import (
    NeedsMainThread,
    call_without_alarms,
    is_async,
    main_thread_caller,
    resolve,
)
from rollbook.rollout.datasets.prompts import list_columns
from rollbook.rollout.fingerprint import code_hash, note_state, reward_version
from rollbook.rollout.rewards import builtin
from rollbook.rollout.rewards.inputs import (
    OF_TRAINERS,
    RewardInput,
    Signature,
    answer_column_hint,
    needs_trainer,
    right_answer,
)
from rollbook.rollout.rewards.judge import JudgeReward
from rollbook.rollout.user_code import describe_failure, load_callable
from rollbook.subprocesses import Subprocess
from rollbook.text import plural

RewardLike = str | Callable[..., Any]
"""A function, a reference to one, or the name of a built-in reward."""

BUILT_IN: dict[str, Callable[..., Any]] = {"exact": builtin.exact, "math": builtin.math}
JUDGE = "judge"
"""A built-in reward too, which `EnvConfig` replaces by a `JudgeReward`."""
RewardsLike = RewardLike | Iterable[RewardLike] | Mapping[str, RewardLike]

_NAMED = re.compile(r"([\w/. -]+)=(.+)")

# As SQLite, asyncio, Playwright and a fast tokenizer say that they were called from a worker.
_THREAD_FAULT = re.compile(r"(same|main|different) thread|event loop in thread|Already borrowed")
_CORES = os.cpu_count() or 1
_CALLS_AT_ONCE, _ASYNC_CALLS_AT_ONCE, _MAX_PROCESSES = max(_CORES, 16), 256, max(_CORES, 64)
_PATIENCE_S = 1
"""A busy function gets another process only after such a wait, as each may import PyTorch."""
_WAITING_CPU_SHARE = 0.1
_BATCH_S, _LARGEST_BATCH = 0.05, 100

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


_Calls = Sequence[Sequence[RewardInput]]
_Results = list[list[Score] | RewardError]


class RewardFunction:
    def __init__(self, name: str, given: RewardLike) -> None:
        self.name, self.given = name, given
        self.function = _load(given) if isinstance(given, str) else given
        self.judge = given if isinstance(given, JudgeReward) else None
        is_built_in = self.judge or given in tuple(BUILT_IN)
        self.signature = None if is_built_in else Signature(self.function, name)
        self.takes_groups = bool(self.signature and self.signature.takes_groups)
        self.is_async = is_async(self.function)
        self.needs_main_thread = False

    def call(
        self, group: Sequence[RewardInput], timeout: float | None = None, is_copy: bool = False
    ) -> list[Score]:
        """Call it once in this thread: on one completion, unless it takes groups.

        Only an `async` function can be held to `timeout`.
        """
        logged: dict[str, Any] = {}
        positional, keywords = list(group), dict[str, Any]()
        if self.signature:
            # Copies, since the next sample must get the same row whatever this call does to it.
            copies = group if is_copy and len(group) == 1 else list(map(copy.deepcopy, group))
            positional, keywords = self.signature.arguments(copies, logged)
        try:
            result = resolve(self.function(*positional, **keywords), timeout)
        except (Exception, SystemExit) as error:
            if timeout and isinstance(error, TimeoutError) and not error.args:
                raise self.timed_out(timeout) from None
            if isinstance(error, KeyError) and str(error).strip("'") in OF_TRAINERS:
                raise needs_trainer(self.name, error.args[0]) from None
            raise RewardError(f"the reward {self.name} failed: {describe_failure(error)}") from None
        result = plain(result, _unconverted)
        if not self.takes_groups:
            return [self._read(result, {})]
        self._check_length(result, len(group), "")
        for name, values in (logged := plain(logged)).items():
            self._check_length(values, len(group), f" in log_extra({name!r})")
        return [
            self._read(one, {name: values[index] for name, values in logged.items()})
            for index, one in enumerate(result)
        ]

    def timed_out(self, seconds: float) -> RewardError:
        return RewardError(
            f"the reward {self.name} gave no result within {seconds:g} s (--timeout)"
        )

    def _read(self, result: Any, extras: dict[str, Any]) -> Score:
        if isinstance(result, dict):
            # verl trains on `score`, and only logs the other keys.
            is_verl = self.signature and self.signature.style.startswith("verl")
            keys = ("score", "reward") if is_verl else ("reward", "score")
            if not (key := next((key for key in keys if key in result), None)):
                raise self._bad_result(result, "a dictionary needs the key reward or score")
            extras |= plain({name: value for name, value in result.items() if name != key})
            result = result[key]
        if not isinstance(result, int | float | None):
            raise self._bad_result(result, "return a number, a flag, None or a dictionary")
        return Score(None if result is None or math.isnan(result) else float(result), extras)

    def _check_length(self, results: Any, count: int, where: str) -> None:
        if not isinstance(results, list) or len(results) != count:
            given = plural(count, "completion") + where
            raise self._bad_result(results, f"for {given}, give a list with one result for each")

    def _bad_result(self, result: Any, fix: str) -> BadResultError:
        return BadResultError(f"the reward {self.name} returned {result!r:.80}: {fix}")


def default_name(given: RewardLike) -> str:
    if isinstance(given, str):
        return given.rpartition(":")[2].rpartition(".")[2]
    inner = getattr(given, "func", given)  # of a partial
    name: str = getattr(inner, "__name__", type(inner).__name__)
    return name if name.isidentifier() else "reward"


def _load(reference: str) -> Callable[..., Any]:
    if reference == JUDGE:
        raise InputError("--reward judge needs --judge POLICY, which evaluate and probe take")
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
                f"{JUDGE}, "
                "module:function or file.py:function"
            )
    return {name: reward for name, (_, reward) in zip(names, pairs, strict=True)}


class Scorer:
    """Scores completions with several reward functions. Any thread may call it.

    A function that was named runs in a subprocess, where it may set alarms, hang or crash. One
    given as an object shares the caller's state, so it runs in the calling thread, or on the main
    thread if it works only there, as Math-Verify does. With a timeout it too gets a subprocess.
    """

    def __init__(
        self,
        rewards: Mapping[str, RewardLike],
        timeout: float | None = None,
        workers: int | None = None,
    ) -> None:
        self.functions = [RewardFunction(name, given) for name, given in rewards.items()]
        self.takes_groups = any(function.takes_groups for function in self.functions)
        self._as_loaded = {one.name: reward_version(one.function) for one in self.functions}
        self._timeout = timeout
        self._calls = threading.Semaphore(workers or _CALLS_AT_ONCE)
        self._async_calls = threading.Semaphore(workers or _ASYNC_CALLS_AT_ONCE)
        # An object that can stay in this process need not be one that can be pickled.
        by_name = {one.name: one.given for one in self.functions if isinstance(one.given, str)}
        objects = {name: given for name, given in rewards.items() if name not in by_name}
        self._pools = RewardProcesses(by_name), RewardProcesses(objects)

    def score(self, *groups: Sequence[RewardInput]) -> list[dict[str, Score] | RewardError]:
        """For each sample, its scores by name, or the first function's failure.

        A group is the samples of one task. Several at once spare the subprocess some round trips.
        """
        samples = list(chain.from_iterable(groups))
        by_group = list(starmap(range, pairwise(accumulate(map(len, groups), initial=0))))
        singly = [range(index, index + 1) for index in range(len(samples))]
        scores: list[dict[str, Score]] = [{} for _ in samples]
        failures: dict[int, RewardError] = {}
        for function in self.functions:
            calls = by_group if function.takes_groups else singly
            calls = [indices for indices in calls if not failures.keys() >= set(indices)]
            results = self._call_each(function, [samples[one.start : one.stop] for one in calls])
            for indices, result in zip(calls, results, strict=True):
                if isinstance(result, RewardError):
                    failures |= {index: result for index in indices if index not in failures}
                    continue
                for index, score in zip(indices, result, strict=True):
                    scores[index][function.name] = score
        return [failures.get(index, own) for index, own in enumerate(scores)]

    @property
    def batch_size(self) -> int:
        """How many groups to score at once: as many as the functions get through in a moment."""
        if not all(self._takes_batches(one) or one.given == "exact" for one in self.functions):
            return 1
        seconds = sum(self._pools[0].seconds_per_call.values())
        return max(1, int(_BATCH_S / max(seconds, _BATCH_S / _LARGEST_BATCH)))

    def _takes_batches(self, function: RewardFunction) -> bool:
        is_named = isinstance(function.given, str) and function.given != "exact"
        return is_named and not (function.is_async or self._timeout)

    def _call_each(self, function: RewardFunction, calls: _Calls) -> _Results:
        if len(calls) > 1 and self._takes_batches(function):
            with self._calls, suppress(RewardError):  # a crash, which must cost only its own call
                return self._pools[0].call_each(function, calls)
        return [_or_error(partial(self._call, function, group)) for group in calls]

    def try_out(self, example: RewardInput) -> dict[str, Score]:
        """Call each function once, to refuse one that cannot work before a model is called."""
        answer, row = right_answer(example), example.row
        for function in self.functions:
            if function.signature:
                function.signature.arguments([example], {})
            elif not (answer or (function.judge and function.judge.question)):
                raise InputError(
                    f"the reward {function.name} needs 'answer', and the dataset has no such "
                    f"column (it has {list_columns(row)}): {answer_column_hint(row)}"
                )
        right = answer.get("answer")
        example = example.with_completion("42" if right is None else str(right))
        scores, group = {}, [example]
        for function in self.functions:
            if function.judge:  # loading it has checked its server, and a call would cost money
                function.judge.load()
                continue
            try:
                self._try_without_trainer(function, group)
                scores[function.name] = self._call(function, group)[0]
                if scores[function.name].reward is None:
                    log.warning(
                        "on a trial completion, the reward %s returned None, which counts as "
                        "missing: check that it has a return statement",
                        function.name,
                    )
            except BadResultError as error:
                raise InputError(str(error)) from None
            except RewardError as error:
                if self._needs_chat(function, group):
                    raise InputError(
                        f"{error}. It expects a conversation, and the prompts are text: add --chat"
                    ) from None
                if needed := self._trainer_keys(function):
                    raise InputError(
                        f"{error}; {needs_trainer(function.name, needed[0])}"
                    ) from None
                # Not refused, since many scorers raise on an answer in another format.
                log.warning("on a trial completion, %s", error)
        return scores

    @cached_property
    def versions(self) -> dict[str, RewardVersion]:
        """Read it after `try_out`. A subprocess loads a reward anew, so its version counts."""
        found = dict(self._as_loaded)
        for pool in self._pools:
            # This process has an older version, or else a value such as the time differs in each.
            if any(one.reward.change_from(found[name]) for name, one in pool.versions.items()):
                pool.drop_unsteady_values()
            found |= {name: one.reward for name, one in pool.versions.items()}
        return found

    def note_state(self) -> None:
        """Call it at the end of a run."""
        for one in self.functions:
            note_state(one.function, self._as_loaded[one.name])

    def close(self) -> None:
        for pool in self._pools:
            pool.close()

    def _call(self, function: RewardFunction, group: Sequence[RewardInput]) -> list[Score]:
        if function.given == "exact" or function.judge:  # whose policy has the time limit
            return function.call(group)
        timeout = self._timeout and self._timeout * len(group)
        if function.is_async:
            with self._async_calls:
                return function.call(group, timeout)
        is_object = not isinstance(function.given, str)
        with self._calls:
            if is_object and not timeout:
                if not function.needs_main_thread and (scores := _call_here(function, group)):
                    return scores
                if call := main_thread_caller():
                    return list(call(partial(function.call, group)))
            return self._pools[is_object].call(function, group, timeout)

    def _trainer_keys(self, function: RewardFunction) -> list[str]:
        read = function.signature.keys_read if function.signature else ()
        return [key for key in OF_TRAINERS if key in read]

    def _try_without_trainer(self, function: RewardFunction, group: list[RewardInput]) -> None:
        """A schedule may read the trainer's state only where an answer is wrong."""
        if self._trainer_keys(function):
            self._call(function, [one.with_completion("No idea.") for one in group])

    def _needs_chat(self, function: RewardFunction, group: list[RewardInput]) -> bool:
        if not function.takes_groups or group[0].text_prompt is None:
            return False
        try:
            self._call(function, [replace(one, text_prompt=None) for one in group])
        except RewardError:
            return False
        return True


def _or_error(call: Callable[[], list[Score]]) -> list[Score] | RewardError:
    try:
        return call()
    except RewardError as error:
        return error


def _call_here(function: RewardFunction, group: Sequence[RewardInput]) -> list[Score] | None:
    """None if the function turns out to need the main thread."""
    try:
        return call_without_alarms(partial(function.call, group))
    except RewardError as error:
        if not _THREAD_FAULT.search(str(error)):
            raise
    except NeedsMainThread:
        pass
    function.needs_main_thread = True
    return None


def _with_name(reward: RewardLike) -> tuple[str, RewardLike]:
    if isinstance(reward, str) and (match := _NAMED.fullmatch(reward)):
        return match[1].strip(), match[2].strip()
    return default_name(reward), reward


def _is_reference(reward: str) -> bool:
    return ":" in reward or reward in (*BUILT_IN, JUDGE)


class _Version(NamedTuple):
    """A reward as one process has loaded it."""

    files: str | None
    reward: RewardVersion

    def is_edit_of(self, other: "_Version") -> bool:
        # A comment changes only the files, and a value such as the time only the reward.
        return self.files != other.files and bool(self.reward.change_from(other.reward))


class RewardProcesses:
    """A pool that starts with no process, and grows while calls have to wait.

    It grows beyond the number of cores only for functions that mostly wait, as on a judge.
    """

    def __init__(self, rewards: Mapping[str, RewardLike]) -> None:
        self._setup = dict(rewards), Path.cwd()
        self._idle: queue.SimpleQueue[Subprocess] = queue.SimpleQueue()
        self._all: list[Subprocess] = []
        self._starting = threading.Lock()
        self._seconds = self._cpu_seconds = 0.0
        self.seconds_per_call: dict[str, float] = {}
        self.versions: dict[str, _Version] = {}
        """Of each reward, the version that gave its first result."""
        self.close = weakref.finalize(self, _close, self._all)

    def call(
        self, function: RewardFunction, group: Sequence[RewardInput], timeout: float | None
    ) -> list[Score]:
        [result] = self.call_each(function, [group], timeout)
        if isinstance(result, RewardError):
            raise result
        return result

    def call_each(
        self, function: RewardFunction, calls: _Calls, timeout: float | None = None
    ) -> _Results:
        pickled = list(map(pickle.dumps, calls))  # each apart, so that they share no row
        process = self._take()
        try:
            outcome: _Outcome = process.call("score", function.name, pickled, timeout=timeout)
        except TimeoutError:
            raise function.timed_out(timeout or 0) from None
        except ChildProcessError as error:
            raise RewardError(f"the reward {function.name} ended its process ({error})") from None
        finally:
            self._idle.put(process)
        if outcome.version.is_edit_of(self.versions.setdefault(function.name, outcome.version)):
            raise RewardError(f"the reward {function.name} was edited during the run: restore it")
        # Earlier calls fade, such as a first one that imported a library.
        self._seconds = self._seconds / 2 + outcome.seconds
        self._cpu_seconds = self._cpu_seconds / 2 + outcome.cpu_seconds
        sys.stdout.write(outcome.printed)
        self.seconds_per_call[function.name] = outcome.seconds / len(calls)
        return outcome.results

    def drop_unsteady_values(self) -> None:
        """Start one more process, and leave out of the versions whatever it loads differently."""
        self._idle.put(process := self._start())
        again = process.call("versions")
        for name, (files, reward) in self.versions.items():
            steady = reward.without(reward.changed_values(again[name].reward))
            self.versions[name] = _Version(files, steady)

    def _take(self) -> Subprocess:
        while True:
            mostly_waits = self._cpu_seconds < _WAITING_CPU_SHARE * self._seconds
            most = _MAX_PROCESSES if mostly_waits else max(_CORES, 2)
            is_starting = self._starting.locked()  # a wait for a start says nothing of the load
            patience = 0.02 if mostly_waits else _PATIENCE_S
            try:
                return self._idle.get(timeout=patience if self._all or is_starting else 0)
            except queue.Empty:
                if not is_starting and len(self._all) < most and self._starting.acquire(False):
                    try:
                        return self._start()
                    finally:
                        self._starting.release()

    def _start(self) -> Subprocess:
        try:
            process = Subprocess(_Worker, *self._setup, import_path=sys.path)
            self._all.append(process)
            process.call("versions")
        except Exception as error:
            raise InputError(
                f"the rewards cannot be loaded in a subprocess ({first_line(error)}): "
                "name each as module:function"
            ) from error
        return process


class _Outcome(NamedTuple):
    results: _Results
    printed: str
    """Shown by the parent, since that is how people debug a reward."""
    seconds: float
    cpu_seconds: float
    version: _Version


class _Worker:
    def __init__(self, rewards: Mapping[str, RewardLike], directory: Path) -> None:
        os.chdir(directory)
        self._functions = {name: RewardFunction(name, given) for name, given in rewards.items()}
        self._versions = {
            name: _Version(code_hash(one.function), reward_version(one.function))
            for name, one in self._functions.items()
        }

    def versions(self) -> dict[str, _Version]:
        return self._versions

    def score(self, name: str, calls: Sequence[bytes]) -> _Outcome:
        call = partial(self._functions[name].call, is_copy=True)
        began, cpu_before = time.monotonic(), _cpu_seconds()
        with redirect_stdout(io.StringIO()) as printed:
            results = [_or_error(partial(call, pickle.loads(group))) for group in calls]
        used = time.monotonic() - began, _cpu_seconds() - cpu_before
        return _Outcome(results, printed.getvalue(), *used, self._versions[name])


def _cpu_seconds() -> float:
    """With those of the programs that a reward ran, such as a model's code."""
    times = os.times()
    return time.process_time() + times.children_user + times.children_system


def _close(processes: list[Subprocess]) -> None:
    for process in processes:
        process.close()
