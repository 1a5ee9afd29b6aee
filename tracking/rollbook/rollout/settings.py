"""What to play, checked before anything is recorded."""

import os
from collections.abc import Iterator
from typing import Any, Self

from pydantic import BaseModel, ConfigDict, Field, ValidationError

from rollbook.errors import InputError
from rollbook.rollout.environment import Environment, Mode
from rollbook.rollout.loop import EpisodeSpec
from rollbook.rollout.policies.base import DEFAULT_TIMEOUT_S, Policy, Sampling
from rollbook.rollout.seeds import format_seeds, number_samples, parse_seeds

_MIN_WORKERS, _MAX_WORKERS = 4, 32


def describe_bad_option(error: ValidationError) -> str:
    """The first field that is wrong, as the option of the same name."""
    problem = error.errors()[0]
    option = "--" + str(problem["loc"][0]).replace("_", "-")
    if problem["type"] == "missing":
        return f"give {option}"
    if problem["type"] == "extra_forbidden":  # only Python can pass one
        return f"there is no option {problem['loc'][0]!r}: check the spelling"
    return f"{option} is {problem['input']!r}: {problem['msg'].replace('Input', 'it')}"


class RolloutSettings(BaseModel):
    """The options of the same names on the command line."""

    model_config = ConfigDict(frozen=True, extra="forbid")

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

    @classmethod
    def check(cls, env: Environment, seeds: Any, **options: Any) -> Self:
        """Settings that this environment can play. An option that is None takes its default."""
        given = {name: value for name, value in options.items() if value is not None}
        offered = {"mode": env.modes, "scenario": env.scenarios, "difficulty": env.difficulties}
        for name, choices in offered.items():
            if name in given and given[name] not in choices:
                cure = f"use {' or '.join(choices)}" if choices else "leave it out"
                raise InputError(f"--{name}: this environment has no {given[name]!r}; {cure}")
        try:
            return cls(seeds=parse_seeds(seeds), **{"mode": env.modes[0], **given})
        except ValidationError as error:
            raise InputError(describe_bad_option(error)) from None

    @property
    def episode_count(self) -> int:
        return len(self.seeds) * self.samples

    @property
    def sampling(self) -> Sampling:
        return Sampling(self.temperature, self.top_p, self.max_tokens)

    def worker_count(self, policy: Policy) -> int:
        """By default more than a small machine's cores, since a policy mostly waits."""
        usual = policy.usual_workers or min(max(os.cpu_count() or 1, _MIN_WORKERS), _MAX_WORKERS)
        return min(self.workers or usual, self.episode_count)

    def specs(self) -> Iterator[EpisodeSpec]:
        return (spec for _, spec in self.jobs())

    def jobs(self, filled: bytes | bytearray = b"") -> Iterator[tuple[int, EpisodeSpec]]:
        """Each episode after its position, but for the positions at which `filled` has a 1."""
        shared = (self.scenario, self.difficulty, self.max_steps)
        for position, (seed, sample) in enumerate(number_samples(self.seeds, self.samples)):
            if not (filled and filled[position]):
                yield position, EpisodeSpec(seed, self.mode, sample, *shared)

    def as_params(self, policy: Policy) -> dict[str, Any]:
        return self.model_dump(exclude_none=True) | {
            "timeout": self.timeout or DEFAULT_TIMEOUT_S,
            **policy.params(),
            "seeds": format_seeds(self.seeds),
            "workers": self.worker_count(policy),
        }
