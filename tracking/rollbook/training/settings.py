"""The settings of `rollbook train`, validated before a model is loaded."""

from typing import Any, Self

from pydantic import Field

from rollbook.errors import InputError
from rollbook.records.tags import checked_tags
from rollbook.rollout.environment import Mode
from rollbook.rollout.settings import Options

SCRATCH = "scratch"


class TrainSettings(Options):
    env: str | None = None
    task_options: dict[str, Any] = Field(default_factory=dict)
    """The dataset, rewards, tools and the like, as `EnvConfig.saved`."""
    model: str
    label: str = "grpo"
    tags: dict[str, str] = Field(default_factory=dict)
    scenario: str | None = None
    difficulty: str | None = None
    mode: Mode | None = None
    max_steps: int | None = None
    seeds: str = "0-999"
    steps: int = Field(default=100, ge=1)
    group_size: int = Field(default=8, ge=2)
    groups: int = Field(default=4, ge=1)
    learning_rate: float | None = Field(default=None, gt=0, allow_inf_nan=False)
    temperature: float = Field(default=1.0, gt=0, allow_inf_nan=False)
    max_tokens: int = Field(default=256, ge=1)
    seed: int = Field(default=0, ge=0, lt=2**32)
    grpo: dict[str, Any] = Field(default_factory=dict)
    eval_seeds: str | None = None
    eval_every: int | None = Field(default=None, ge=1)
    eval_samples: int = Field(default=1, ge=1)
    warm_start: str | None = None
    warm_start_steps: int = Field(default=2400, ge=1)

    @classmethod
    def check(cls, **options: Any) -> Self:
        settings = cls.from_options(options | {"tags": checked_tags(options.get("tags"))})
        if settings.model == SCRATCH and not settings.warm_start:
            raise InputError("--model scratch is untrained: give --warm-start POLICY to imitate")
        return settings
