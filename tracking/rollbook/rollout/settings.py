"""The settings of a rollout, with the `--seeds` notation, validated before anything is stored."""

import json
import math
import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Annotated, Any, Self

from pydantic import BaseModel, ConfigDict, Field, TypeAdapter, ValidationError, field_validator

from rollbook.errors import InputError
from rollbook.records.episode import MAX_INTEGER
from rollbook.records.values import consecutive_ranges, plain
from rollbook.redaction import redact_settings
from rollbook.rollout.concurrency import MAX_WORKERS, default_workers
from rollbook.rollout.environment import Environment, Mode
from rollbook.rollout.loop import EpisodeSpec
from rollbook.rollout.policies.base import DEFAULT_TIMEOUT_S, Policy, Sampling, option_of

_OWN_OPTIONS = ("temperature", "top_p", "max_tokens")
_SET_BY_ROLLBOOK = ("model", "messages", "tools", "stream", "n")
_SAMPLING_TYPES: dict[str, tuple[Any, str]] = {
    "stop": (str | list[str], """text or a list of texts, as in stop='["\\n", "Q:"]'"""),
    "seed": (int, "an integer"),
    "top_k": (int, "an integer"),
    "min_p": (Annotated[float, Field(ge=0, le=1)], "a number from 0 to 1"),
    "repetition_penalty": (Annotated[float, Field(gt=0)], "a positive number"),
    "chat_template_kwargs": (dict[str, Any], """JSON, as in '{"enable_thinking": false}'"""),
}
MAX_SEEDS = 10_000_000
_ITEM = re.compile(r"\+?([0-9]{1,30})(?:\s*-\s*([0-9]{1,30}))?")
_FIX = "give non-negative integers or ranges, as in 0-99,200"


class Options(BaseModel):
    """Settings whose fields are the command-line options of the same names."""

    model_config = ConfigDict(frozen=True, extra="forbid")

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        """An option that is None takes its default. An error names the first invalid option."""
        try:
            return cls(**{name: value for name, value in options.items() if value is not None})
        except ValidationError as error:
            problem = error.errors()[0]
        name = str(problem["loc"][0])
        option = "--" + name.replace("_", "-")
        if problem["type"] == "missing":
            raise InputError(f"{option} is required")
        if problem["type"] == "extra_forbidden":  # only Python can pass one
            raise InputError(f"there is no option {name!r}: check the spelling")
        reason = problem["msg"].replace("Input", "it").removeprefix("Value error, ")
        raise InputError(f"{option} is {problem['input']!r}: {reason}")


class RolloutSettings(Options):
    seeds: list[int]
    mode: Mode
    samples: int = Field(default=1, ge=1)
    scenario: str | None = None
    difficulty: str | None = None
    max_steps: int | None = Field(default=None, ge=1)
    workers: int | None = Field(default=None, ge=1, le=MAX_WORKERS)
    timeout: float | None = Field(default=None, gt=0, le=1e6)
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_turns: int | None = Field(default=None, ge=1)
    price: tuple[float, float] | None = None
    sampling: dict[str, Any] = {}
    """Fields of the request other than the three above."""
    base_url: str | None = None

    @classmethod
    def from_options(cls, options: dict[str, Any]) -> Self:
        sampling = _checked_sampling(options.get("sampling") or {})
        own = {name: sampling.pop(name) for name in _OWN_OPTIONS if name in sampling}
        for name in (name for name in own if options.get(name) is not None):
            raise InputError(f"give either {option_of(name)} or --sampling {name}")
        return super().from_options(options | own | {"sampling": sampling})

    @field_validator("price", mode="before")
    @classmethod
    def _read_price(cls, price: Any) -> Any:
        with suppress(TypeError, ValueError):
            first, second = map(float, price.split(",") if isinstance(price, str) else price)
            if 0 <= first < math.inf and 0 <= second < math.inf:
                return first, second
        raise ValueError("give dollars per million input and output tokens, as in 0.15,0.6")

    @classmethod
    def check(cls, env: Environment, seeds: Any, **options: Any) -> Self:
        """Validate the options against what this environment offers."""
        offered = {"mode": env.modes, "scenario": env.scenarios, "difficulty": env.difficulties}
        for name, choices in offered.items():
            if (value := options.get(name)) is not None and value not in choices:
                fix = f"use {' or '.join(choices)}" if choices else "leave it out"
                raise InputError(f"--{name}: this environment has no {value!r}; {fix}")
        mode = options.get("mode") or env.modes[0]
        return cls.from_options(options | {"seeds": parse_seeds(seeds), "mode": mode})

    @property
    def episode_count(self) -> int:
        return len(self.seeds) * self.samples

    @property
    def all_sampling(self) -> Sampling:
        return self.model_dump(include=set(_OWN_OPTIONS), exclude_none=True) | self.sampling

    def worker_count(self, policy: Policy) -> int | None:
        """None if it follows the policy's server."""
        if policy.limit:
            return None
        return min(self.workers or policy.default_workers or default_workers(), self.episode_count)

    def spec(self, seed: int, sample: int = 0) -> EpisodeSpec:
        limits = self.max_steps, self.max_turns
        problem = self.scenario, self.difficulty
        return EpisodeSpec(seed, self.mode, sample, *problem, *limits, self.price)

    def seed_at(self, position: int) -> int:
        return self.seeds[position // self.samples]

    def specs(self) -> Iterator[EpisodeSpec]:
        return (spec for _, spec in self.jobs())

    def jobs(self, filled: bytes | bytearray = b"") -> Iterator[tuple[int, EpisodeSpec]]:
        """Each position and its episode, except the positions at which `filled` has a 1."""
        for position, (seed, sample) in enumerate(number_samples(self.seeds, self.samples)):
            if not (filled and filled[position]):
                yield position, self.spec(seed, sample)

    def as_params(self, policy: Policy) -> dict[str, Any]:
        params = self.model_dump() | {
            "timeout": self.timeout or DEFAULT_TIMEOUT_S,
            "sampling": self.sampling or None,
            **policy.params(),
            "seeds": format_seeds(self.seeds),
            "workers": self.worker_count(policy),
        }
        return {name: value for name, value in params.items() if value is not None}


def _checked_sampling(given: Any) -> dict[str, Any]:
    try:
        sampling: dict[str, Any] = json.loads(json.dumps(plain(dict(given)), allow_nan=False))
    except (TypeError, ValueError):
        raise InputError(f"--sampling is {given!r:.60}: give names with JSON values") from None
    for name, value in sampling.items():
        if name in _SET_BY_ROLLBOOK:
            fix = "use --samples" if name == "n" else "leave it out"
            raise InputError(f"--sampling {name} is a field that Rollbook sets itself: {fix}")
        if redact_settings({name: value}) != {name: value}:
            raise InputError(
                f"--sampling {name} looks like a secret, and would be stored: leave it out"
            )
        kind, wanted = _SAMPLING_TYPES.get(name, (Any, ""))
        try:
            TypeAdapter(kind).validate_python(value, strict=True)
        except ValidationError:
            raise InputError(f"--sampling {name} is {value!r:.60}: give {wanted}") from None
        if name == "stop" and "" in ([value] if isinstance(value, str) else value):
            raise InputError(f"--sampling stop has an empty text: give {wanted}")
    return sampling


def check_limits(timeout: float | None, workers: int | None = None) -> None:
    limits = {"timeout": timeout, "workers": workers}
    RolloutSettings.from_options({"seeds": [], "mode": "turns", **limits})


def parse_seeds(seeds: str | int | Iterable[int]) -> list[int]:
    """Read text such as `0-99, 200`, or validate integers."""
    try:
        given = _expand(seeds) if isinstance(seeds, str) else seeds
        numbers = given if isinstance(given, Iterable) else [given]
        parsed = [operator.index(seed) for seed in islice(numbers, MAX_SEEDS + 1)]
    except TypeError as error:
        raise InputError(f"--seeds: {error}; {_FIX}") from error
    if not parsed:
        raise InputError(f"--seeds names no seed: {_FIX}")
    if len(parsed) > MAX_SEEDS:
        raise InputError(f"--seeds names more than {MAX_SEEDS:,} seeds: split the run")
    if min(parsed) < 0 or max(parsed) > MAX_INTEGER:
        raise InputError(f"a seed must lie between 0 and {MAX_INTEGER}: change --seeds or --seed")
    return parsed


def _expand(text: str) -> Iterator[int]:
    for item in filter(None, map(str.strip, text.split(","))):
        match = _ITEM.fullmatch(item)
        if match is None:
            raise InputError(f"--seeds: {item!r} is not a seed; {_FIX}")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise InputError(f"--seeds: {item!r} runs backwards; write {last}-{first}")
        yield from range(first, last + 1)


def format_seeds(seeds: Sequence[int]) -> str:
    """The text that `parse_seeds` reads back as the same list, with consecutive seeds as ranges."""
    items: list[str] = []
    for span in consecutive_ranges(seeds):
        items += [f"{span[0]}-{span[-1]}"] if len(span) > 3 else map(str, span)
    return ",".join(items)


def number_samples(seeds: Iterable[int], samples: int) -> Iterator[tuple[int, int]]:
    """Each seed with its sample numbers. A repeated seed continues its count."""
    seen: Counter[int] = Counter()
    for seed in seeds:
        yield from ((seed, seen[seed] + sample) for sample in range(samples))
        seen[seed] += samples
