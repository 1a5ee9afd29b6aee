"""`rescore`: another reward for stored episodes, with no new rollout."""

from collections.abc import Mapping
from contextlib import closing
from dataclasses import asdict, dataclass
from typing import Any

from rollbook.analysis.rescoring import Rescored, compare_rewards
from rollbook.api.annotating import annotating, tally_text
from rollbook.errors import InputError
from rollbook.reports.annotation_text import rescoring_text
from rollbook.rollout.datasets.environment import checked_weights
from rollbook.rollout.rewards.scorer import RewardsLike, Scorer, name_rewards
from rollbook.rollout.settings import check_timeout
from rollbook.runs.results import RunResult
from rollbook.scoring.passes import Tally, run_pass
from rollbook.scoring.rescoring import Rescorer, has_completion
from rollbook.settings import StrPath
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection
from rollbook.text import one_line


@dataclass(frozen=True, repr=False)
class RescoreResult:
    name: str
    """Of the annotation that keeps the new rewards."""
    tally: Tally
    runs: tuple[Rescored, ...]

    def as_dict(self) -> dict[str, Any]:
        """What `--json` prints."""
        return {"name": self.name, "runs": list(map(_run_json, self.runs))} | asdict(self.tally)

    def __repr__(self) -> str:
        heading = f"Rescored as the annotation {one_line(self.name)}: {tally_text(self.tally)}."
        return f"{heading}\n\n{rescoring_text(self.runs)}"


def rescore(
    *runs: str | RunResult,
    reward: RewardsLike,
    name: str | None = None,
    weight: Mapping[str, float] | None = None,
    answer_column: str | None = None,
    chat: bool = False,
    limit: int | None = None,
    timeout: float | None = None,
    home: StrPath | None = None,
    mlflow: bool = True,
) -> RescoreResult:
    """Run reward functions on the stored completions and columns, and keep their weighted sum as
    an annotation. `reward` is as for `evaluate`, and the rest are `rollbook rescore`'s options."""
    if not (rewards := name_rewards(reward)):
        raise InputError("give the new reward with --reward")
    name = name or (next(iter(rewards)) if len(rewards) == 1 else "rescored")
    weights = checked_weights(weight or {}, rewards)
    scorer = Scorer(rewards, check_timeout(timeout))
    with closing(scorer), annotating(runs, home, mlflow) as target:
        target.check_name(name)
        store, owners = target.store, target.sample(limit)
        rescorer = Rescorer(scorer, weights, owners, chat, answer_column)
        episodes = read_episodes(store, Selection.of_ids(list(owners)))
        if not (first := next((item for item in episodes if has_completion(item[1])), None)):
            raise InputError(f"no episode of {target.runs[0].name!r} has a completion to score")
        rescorer.try_out(*first)
        tally = run_pass(store, target.selection, list(owners), name, rescorer)
        return RescoreResult(name, tally, tuple(compare_rewards(store, target.runs, name)))


def _run_json(one: Rescored) -> dict[str, Any]:
    fields = one._asdict() | {
        "mean_before": one.mean_before.value,
        "mean_after": one.mean_after.value,
        "changed_most": [change._asdict() for change in one.changed_most],
    }
    del fields["run"]
    return {"run_id": one.run.run_id, "label": one.run.name} | fields
