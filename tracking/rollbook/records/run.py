"""The record of a run, its rule of success, its tags, and the filters that find runs."""

import json
import numbers
import re
import secrets
from collections.abc import Collection, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field
from datetime import UTC, datetime
from fnmatch import fnmatchcase
from pathlib import PurePath
from typing import Any, Literal, NamedTuple, Self

from pydantic import BaseModel, Field, ValidationError

from rollbook.errors import InputError
from rollbook.redaction import redact, redact_settings

RunStatus = Literal["running", "finished", "failed", "interrupted"]
LATEST = "latest"
"""Names the newest run, and so cannot be a label."""
BEST = "@best"
"""The suffix that turns a run's name into that of its best checkpoint."""
CHECKPOINTS = "checkpoints"
"""The kind of a run that has no episodes, and only holds the evaluations of one label."""
IMPORTED = "import"
"""The kind of a run whose file does not say how it was made."""
CHECKPOINT = "checkpoint"
"""The kind of a run that evaluates a training's weights at one step."""
TRAINING = "train"
"""The kind of a run whose episodes are a trainer's rollouts, and whose children evaluate it."""
ROLLOUT_KINDS = ("evaluate", "replay", "monitor")
"""The kinds of run that roll out a list of seeds, and so can be resumed."""
TRAIN_SPLIT, EVAL_SPLIT = "train", "eval"
"""A training's splits: the rollouts it learnt from, and those of the trainer's own evaluation."""
STOPPED_EARLY, FORMER_LABELS, FORMER_TAGS = "stopped_early", "former_labels", "former_tags"
"""Keys of a run's provenance."""
PROBE_FINDINGS = "probe_findings"
"""The key in a probe's provenance for its findings, as `--json` has them."""
INFERRED_SUCCESS = "inferred_success"
"""The provenance key of a run whose `success` parameter Rollbook chose, and not the user."""
REWARD_CODE = "reward_code"
"""In a run's provenance: the `RewardVersion` of each reward."""
MIXED_REWARDS = "mixed_rewards"
"""In a run's provenance: the rewards that changed when it was resumed with `--allow-changes`."""
STOPPED_ON = "stopped_on"
"""In the provenance of a training that `stop_on` stopped: the problem, in a sentence."""
RESTARTED_AT = "restarted_at"
"""The provenance key of an imported log whose steps start over: the step that they go back to."""
SERVER_FAULT = "server_fault"
"""The `finish_reason` of a turn that failed in a way that may be temporary, such as an outage."""
NO_SUCCESS = "none"
_RULE = re.compile(r"(.+?)\s*>=\s*([-+]?(?:\d+\.?\d*|\.\d+)(?:e[-+]?\d+)?)", re.IGNORECASE)
_NAMES_SHOWN = 12
NOTE = "note"
"""The tag that holds a run's note."""
_MAX_KEY, _MAX_VALUE = 200, 5000
RESERVED = ("mlflow.", "rollbook.")


def now() -> datetime:
    return datetime.now(UTC)


class EnvTraits(BaseModel):
    """What an environment declared, kept so that analysis never has to load its code."""

    outcomes: dict[str, Literal["flag", "number"]] = Field(default_factory=dict)
    """Outcomes that belong in the summary even if no episode has them."""
    lower_is_better: list[str] = Field(default_factory=list)
    closed_tasks: list[str] | None = None
    """Every task there is, where they are a closed set."""


class EarlyStop(BaseModel):
    """Where `--stop-early` stopped a run. It is stored, so its fields keep their names."""

    against: str
    """The baseline's run id."""
    metric: str
    margin: float | None
    is_decided: bool
    """False if the baseline's tasks ran out first."""
    tasks: int
    """The number of tasks drawn before the decision. Those already running then are stored too."""
    baseline_tasks: int
    last_task: str
    reward_range: tuple[float, float] | None = None
    """The range that the user stated for a metric that is not binary."""


class Run(BaseModel):
    """One evaluation, replay or training."""

    run_id: str = Field(default_factory=lambda: secrets.token_hex(6))
    label: str
    kind: str
    """The command or function that made it, such as `evaluate`."""
    env: str | None = None
    env_version: str | None = None
    env_traits: EnvTraits = Field(default_factory=EnvTraits)
    policy: str | None = None
    status: RunStatus = "running"
    error: str | None = None
    """Why a failed run stopped."""
    parent_run_id: str | None = None
    """The training, or checkpoint series, that this evaluation belongs to."""
    checkpoint_step: int | None = None
    checkpoint_path: str | None = None
    """Where the weights that were evaluated are saved."""
    mlflow_run_id: str | None = None
    created_at: datetime = Field(default_factory=now)
    finished_at: datetime | None = None
    params: dict[str, Any] = Field(default_factory=dict)
    """The settings, with secrets masked."""
    provenance: dict[str, Any] = Field(default_factory=dict)
    """Package versions, and the git commit of the working directory."""
    tags: dict[str, str] = Field(default_factory=dict)

    def as_dict(self) -> dict[str, Any]:
        """The keys that `--json` prints."""
        return self.model_dump(exclude={"env_traits"}) | {STOPPED_EARLY: bool(self.early_stop)}

    @property
    def early_stop(self) -> EarlyStop | None:
        with suppress(ValidationError):
            return EarlyStop.model_validate(self.provenance.get(STOPPED_EARLY))
        return None

    @property
    def source(self) -> str:
        """The name of its dataset or environment, or else of the file that it came from."""
        file = self.provenance.get("imported_from")
        return self.env or (PurePath(file).name if isinstance(file, str) else "unnamed")

    @property
    def name(self) -> str:
        """What to call it on a command line."""
        step = self.checkpoint_step
        return self.label if step is None else f"{self.label}@{step}"


def new_run(label: str, kind: str, checkpoint_step: int | None = None) -> Run:
    """Make a run, refusing a label or a step that could not name it on a command line."""
    if not isinstance(label, str) or not label.strip() or label == LATEST:
        raise InputError(f"a run cannot be called {label!r}: choose another --label")
    step = checkpoint_step
    if step is not None and not (isinstance(step, numbers.Integral) and 0 <= step < 10**18):
        raise InputError(f"--checkpoint-step is {step!r}: give a training step, from 0")
    return Run(label=label, kind=kind, checkpoint_step=step and int(step))


def parents_first(runs: Iterable[Run]) -> list[Run]:
    """An order in which runs can be made again elsewhere: parents, then children, oldest first."""
    return sorted(runs, key=lambda run: (bool(run.parent_run_id), run.created_at))


class Metric(NamedTuple):
    """One metric of a run: at a training step, or with no step if it sums up the whole run."""

    name: str
    value: float | None
    step: int | None = None


def planned_steps(run: Run) -> int | None:
    """A training's `max_steps`, or None if it is unknown, as with the -1 of Transformers."""
    steps = run.params.get("max_steps")
    is_known = run.kind == TRAINING and isinstance(steps, int | float) and 1 <= steps < 10**18
    return int(steps) if is_known and steps else None


def overlaps_training(checkpoint: Run) -> bool:
    return checkpoint.params.get("held_out") is False


def held_out(parent: Run, checkpoints: Sequence[Run]) -> bool | None:
    """Whether the checkpoints' tasks were kept out of training; None if that is unknown."""
    if any(map(overlaps_training, checkpoints)):
        return False
    return True if checkpoints and parent.kind == TRAINING else None


class RewardVersion(NamedTuple):
    """What tells whether a reward was edited."""

    python: str
    code: str
    values: dict[str, str | None]
    """A hash of each value that it reads. None for one that changes by itself, such as a cache."""

    def changed_values(self, other: Self) -> list[str]:
        ours, theirs = self.values, other.values
        pairs = {name: (ours.get(name, ""), theirs.get(name, "")) for name in ours | theirs}
        return sorted(
            name for name, pair in pairs.items() if None not in pair and pair[0] != pair[1]
        )

    def without(self, names: Iterable[str]) -> Self:
        return self._replace(values=self.values | dict.fromkeys(names))

    def change_from(self, other: Self) -> str | None:
        """What differs, in words. Two versions of Python make different bytecode of one text."""
        if self.python != other.python:
            return None
        names = self.changed_values(other) if self.code == other.code else [""]
        return next((f"its value {name}" if name else "its code" for name in names), None)


class SuccessRule(NamedTuple):
    """An episode succeeds if this reward, before weighting, is at least the threshold."""

    name: str | None
    """The reward's name, or None if the run has no success rule."""
    threshold: float = 1.0

    @classmethod
    def parse(cls, text: object) -> Self | None:
        """Parse `NAME>=X` or `none`. Returns None for any other text."""
        if not isinstance(text, str):
            return None
        if text.strip().lower() == NO_SUCCESS:
            return cls(None)
        match = _RULE.fullmatch(text.strip())
        return cls(match[1], float(match[2])) if match else None

    @classmethod
    def check(cls, text: object, names: Collection[str]) -> Self:
        if (rule := cls.parse(text)) is None or not (rule.name is None or rule.name in names):
            raise InputError(
                f"--success is {text!r}: give none, or 'NAME>=X' in quotes, where NAME is "
                f"{' or '.join(list(names)[:_NAMES_SHOWN])}"
            )
        return rule

    def holds(self, value: float | None) -> bool | None:
        if self.name is None or value is None or value != value:
            return None
        return value >= self.threshold

    def __str__(self) -> str:
        return NO_SUCCESS if self.name is None else f"{self.name} >= {self.threshold:.15g}"


def checked_tags(given: Mapping[str, object] | None) -> dict[str, str]:
    """The tags as text, with secrets masked."""
    if not isinstance(given, Mapping | None):
        raise InputError("tags must be a dictionary, such as {'recipe': 'grpo'}")
    tags = {}
    for key, value in (given or {}).items():
        if not isinstance(key, str) or not key.strip() or len(key) > _MAX_KEY:
            raise InputError(f"--tag {key!r:.60}: give a name of 1 to {_MAX_KEY} characters")
        if key.startswith(RESERVED):
            raise InputError(f"--tag {key}: {' and '.join(RESERVED)} are reserved; rename it")
        if len(text := _as_text(value)) > _MAX_VALUE:
            raise InputError(f"--tag {key} is over {_MAX_VALUE:,} characters long: shorten it")
        tags[key] = redact(text)
    return dict(redact_settings(tags))


@dataclass(frozen=True)
class RunFilter:
    """The runs that meet every condition."""

    tags: Mapping[str, object] = field(default_factory=dict)
    params: Mapping[str, object] = field(default_factory=dict)
    """A checkpoint also has the parameters of its training."""
    label: str | None = None
    """`label` and `env` are each a name, or a pattern with `*`."""
    env: str | None = None

    def apply(self, runs: Iterable[Run]) -> list[Run]:
        """`runs` must include the parents of any checkpoints."""
        by_id = {run.run_id: run for run in runs}
        return [r for r in by_id.values() if self._matches(r, by_id.get(r.parent_run_id or ""))]

    def _matches(self, run: Run, parent: Run | None) -> bool:
        params = (parent.params if parent else {}) | run.params
        return (
            all(run.tags.get(key) == _as_text(value) for key, value in self.tags.items())
            and all(key in params and _is_equal(params[key], v) for key, v in self.params.items())
            and _is_named(run.label, self.label)
            and _is_named(run.env or "", self.env)
        )


def _is_named(name: str, pattern: str | None) -> bool:
    return pattern is None or name == pattern or fnmatchcase(name, pattern)


def _is_equal(stored: Any, given: object) -> bool:
    return bool(stored == given or _as_text(stored) == _as_text(given))


def _as_text(value: object) -> str:
    return json.dumps(value) if isinstance(value, bool | None) else str(value)
