"""Reward functions as an annotator, on what a stored episode keeps of its prompt and row."""

from collections.abc import Mapping
from dataclasses import dataclass

from rollbook.errors import InputError, RollbookError
from rollbook.records.episode import Episode
from rollbook.records.message import USER, text_of
from rollbook.records.overflow import CONTEXT_OVERFLOW
from rollbook.records.run import Run
from rollbook.records.values import total
from rollbook.rollout.rewards.inputs import RewardInput
from rollbook.rollout.rewards.scorer import Scorer, weighted_terms
from rollbook.scoring.annotators import Annotator, Mark, scorer_name

_WORKERS = 4


@dataclass
class Rescorer(Annotator):
    source = "reward"
    workers = _WORKERS

    rewards: Scorer
    weights: Mapping[str, float]
    runs: Mapping[int, Run]
    """Each episode's run, by the episode's id."""
    chat: bool = False
    answer_column: str | None = None

    def __post_init__(self) -> None:
        terms = [
            f"{self.weights.get(one.name, 1):g} * "
            + scorer_name(one.given if isinstance(one.given, str) else None, one.function)
            for one in self.rewards.functions
        ]
        options = ["--chat"] * self.chat + [f"--answer-column {self.answer_column}"] * bool(
            self.answer_column
        )
        self.scorer = " ".join([" + ".join(terms), *options])

    def try_out(self, episode_id: int, episode: Episode) -> None:
        given = self._input(episode_id, episode)
        if self.answer_column and self.answer_column not in given.row:
            raise InputError(
                f"episode {episode_id} has no column {self.answer_column!r}: --answer-column takes "
                f"one of {', '.join(given.row):.200}"
            )
        self.rewards.try_out(given)

    def mark(self, episode_id: int, episode: Episode) -> Mark:
        if not has_completion(episode):
            return Mark(None, "The episode has no completion.")
        try:
            scores = self.rewards.score(self._input(episode_id, episode))
        except InputError as error:  # such as a column that only this row lacks
            raise RollbookError(str(error)) from None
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
        return RewardInput(prompt, row | episode.metadata, text_prompt, column).with_replies_of(
            episode
        )


def has_completion(episode: Episode) -> bool:
    """False if the model's last call failed. An episode whose reward failed has one."""
    if not episode.turns:
        return False
    last = episode.turns[-1]
    return last.completion is not None or last.finish_reason == CONTEXT_OVERFLOW
