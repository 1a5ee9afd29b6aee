"""The settings of a rollout, with the `--seeds` notation, validated before anything is stored."""

import math
import operator
import os
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from rollbook.errors import InputError
from rollbook.records.episode import MAX_INTEGER
from rollbook.records.spans import consecutive_ranges
from rollbook.rollout.environment import Environment, Mode
from rollbook.rollout.loop import EpisodeSpec
from rollbook.rollout.policies.base import DEFAULT_TIMEOUT_S, Policy, Sampling

_MIN_WORKERS, _MAX_WORKERS = 4, 32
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
    workers: int | None = Field(default=None, ge=1, le=1024)
    timeout: float | None = Field(default=None, gt=0, le=1e6)
    temperature: float | None = Field(default=None, ge=0, allow_inf_nan=False)
    top_p: float | None = Field(default=None, gt=0, le=1)
    max_tokens: int | None = Field(default=None, ge=1)
    max_turns: int | None = Field(default=None, ge=1)
    price: tuple[float, float] | None = None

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
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.max_tokens)

    def worker_count(self, policy: Policy) -> int:
        """By default more than a small machine's cores, since a policy mostly waits."""
        default = policy.default_workers or min(
            max(os.cpu_count() or 1, _MIN_WORKERS), _MAX_WORKERS
        )
        return min(self.workers or default, self.episode_count)

    def spec(self, seed: int, sample: int = 0) -> EpisodeSpec:
        limits = self.max_steps, self.max_turns
        problem = self.scenario, self.difficulty
        return EpisodeSpec(seed, self.mode, sample, *problem, *limits, self.price)

    def specs(self) -> Iterator[EpisodeSpec]:
        return (spec for _, spec in self.jobs())

    def jobs(self, filled: bytes | bytearray = b"") -> Iterator[tuple[int, EpisodeSpec]]:
        """Each position and its episode, except the positions at which `filled` has a 1."""
        for position, (seed, sample) in enumerate(number_samples(self.seeds, self.samples)):
            if not (filled and filled[position]):
                yield position, self.spec(seed, sample)

    def as_params(self, policy: Policy) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {
            "timeout": self.timeout or DEFAULT_TIMEOUT_S,
            **policy.params(),
            "seeds": format_seeds(self.seeds),
            "workers": self.worker_count(policy),
        }


def check_timeout(timeout: float | None) -> float | None:
    return RolloutSettings.from_options({"seeds": [], "mode": "turns", "timeout": timeout}).timeout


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
