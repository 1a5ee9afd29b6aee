"""The settings of a rollout, validated before anything is stored."""

import math
import os
from collections.abc import Iterator
from contextlib import suppress
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError, field_validator

from rollbook.errors import InputError
from rollbook.rollout.environment import Environment, Mode
from rollbook.rollout.loop import EpisodeSpec
from rollbook.rollout.policies.base import DEFAULT_TIMEOUT_S, Policy, Sampling
from rollbook.rollout.seeds import format_seeds, number_samples, parse_seeds

_MIN_WORKERS, _MAX_WORKERS = 4, 32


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
