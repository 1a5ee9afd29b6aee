"""Which episodes to read."""

from collections.abc import Sequence
from dataclasses import dataclass
from typing import Self


@dataclass(frozen=True)
class Selection:
    """Episodes that meet every condition that is given."""

    run_ids: Sequence[str] = ()
    episode_ids: Sequence[int] | None = None
    """Exactly these, in this order, superseded or not."""
    train_steps: tuple[int, int] | None = None
    """The first and the last."""
    without_trainer_eval: bool = False
    """Leave out the rollouts of a trainer's own evaluation, which it does not learn from."""

    @classmethod
    def of_run(cls, run_id: str) -> Self:
        return cls([run_id])

    @classmethod
    def for_metrics(cls, run_id: str) -> Self:
        """The episodes that a run's metrics are computed from."""
        return cls([run_id], without_trainer_eval=True)

    @classmethod
    def of_ids(cls, episode_ids: Sequence[int]) -> Self:
        return cls(episode_ids=episode_ids)
