"""Reward functions as an annotator, on what a stored episode keeps of its prompt and row."""

from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from itertools import chain

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Episode
from rollbook.records.message import USER, text_of
from rollbook.records.overflow import CONTEXT_OVERFLOW
from rollbook.records.run import Run
from rollbook.records.values import total
from rollbook.rollout.rewards.inputs import RewardInput
from rollbook.rollout.rewards.scorer import RewardError, Score, Scorer, weighted_terms
from rollbook.scoring.annotators import WAITING_WORKERS, Annotator, Group, Mark, scorer_name
from rollbook.store.selection import EpisodeRow


@dataclass
class Rescorer(Annotator):
    source = "reward"

    rewards: Scorer
    weights: Mapping[str, float]
    runs: Mapping[int, Run]
    """Each episode's run, by the episode's id."""
    rows: Sequence[EpisodeRow]
    """Every episode of those runs, if a reward takes a task's samples together."""
    chat: bool = False
    answer_column: str | None = None
    workers: int = WAITING_WORKERS

    def __post_init__(self) -> None:
        terms = [
            f"{self.weights.get(one.name, 1):g} * "
            + scorer_name(one.given if isinstance(one.given, str) else None, one.function)
            for one in self.rewards.functions
        ]
        signatures = (one.signature for one in self.rewards.functions)
        self._last_only = all(one is None or one.takes_only_last_reply for one in signatures)
        options = ["--chat"] if self.chat else []
        if self.answer_column:
            options.append(f"--answer-column {self.answer_column}")
        self.scorer = " ".join([" + ".join(terms), *options])

    def try_out(self, episode_id: int, episode: Episode) -> None:
        given = self._input(episode_id, episode)
        if self.answer_column and self.answer_column not in given.row:
            raise InputError(
                f"episode {episode_id} has no column {self.answer_column!r}: --answer-column takes "
                f"one of {', '.join(given.row):.200}"
            )
        self.rewards.try_out(given)

    def groups(self, ids: Sequence[int]) -> Sequence[Sequence[int]]:
        """A task's samples in one run and training step, including any beyond `--limit`."""
        if not self.rewards.takes_groups:
            return super().groups(ids)
        by_task: defaultdict[object, list[int]] = defaultdict(list)
        for row in self.rows:
            by_task[row.run_id, row.task, row.train_step].append(row.episode_id)
        wanted = set(ids)
        return [group for group in by_task.values() if not wanted.isdisjoint(group)]

    def batch_size(self) -> int:
        return self.rewards.batch_size

    def mark_groups(self, groups: Sequence[Group]) -> Sequence[Mark | Exception]:
        inputs = []
        for group in groups:
            known = next(episode_id for episode_id, _ in group if episode_id in self.runs)
            inputs.append({at: self._input(known, one) for at, one in group if has_completion(one)})
        try:
            results = self.rewards.score(*(list(group.values()) for group in inputs))
        except InputError as error:  # such as a column that only this row lacks
            raise RollbookError(str(error)) from None
        scores = dict(zip(chain.from_iterable(inputs), results, strict=True))
        return [self._mark_of(scores.get(at)) for at, _ in chain.from_iterable(groups)]

    def _mark_of(self, scores: dict[str, Score] | RewardError | None) -> Mark | Exception:
        if not isinstance(scores, dict):
            return scores or Mark(None, "The episode has no completion.")
        terms = weighted_terms(scores, self.weights)
        listed = ", ".join(f"{name} {value}" for name, value in terms.items())
        return Mark(total(terms.values()), listed if len(terms) > 1 else None)

    def _input(self, episode_id: int, episode: Episode) -> RewardInput:
        params, first = self.runs[episode_id].params, episode.turns[0]
        prompt = first.messages or [{"role": USER, "content": first.prompt or ""}]
        was_text = not first.messages or ("dataset_hash" in params and not params.get("chat"))
        text = text_of(prompt[-1].get("content"))
        row = {"task_id": episode.task, params.get("prompt_column", "prompt"): text}
        if episode.truth is not None:
            row["answer"] = episode.truth
        column = self.answer_column or params.get("answer_column")
        text_prompt = text if was_text and not self.chat else None
        row |= episode.metadata
        given = RewardInput(prompt, row, text_prompt, column, params.get("first_choice"))
        return given.with_replies_of(episode, last_only=self._last_only)


def has_completion(episode: Episode) -> bool:
    """False if the model's last call failed. An episode whose reward failed has one."""
    if not episode.turns:
        return False
    last = episode.turns[-1]
    return last.completion is not None or last.finish_reason == CONTEXT_OVERFLOW
