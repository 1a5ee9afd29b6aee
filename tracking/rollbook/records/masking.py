"""An episode without the secrets that turned up in it."""

import pickle
from collections.abc import Collection
from functools import cache
from typing import Any

from rollbook.records.episode import Episode, Record, Turn
from rollbook.records.prompts import PromptLog
from rollbook.records.run import Run
from rollbook.records.values import plain, replace_leaves
from rollbook.redaction import Secret, hide, secrets_in, secrets_in_settings


def secrets_of_run(run: Run) -> list[Secret]:
    """Those in a run's names and settings, before these are masked."""
    return [*secrets_in(f"{run.env}\n{run.policy}"), *secrets_in_settings(plain(run.params))]


def mask_secrets(episode: Episode, secrets: Collection[Secret]) -> Episode:
    """The episode itself if it has none of them, and otherwise a copy with every text masked."""
    if not (secrets and _has_any(episode, secrets)):
        return episode
    hide_text = cache(lambda text: hide(text, secrets))
    prompts, messages = PromptLog(), {}

    def mask(value: Any) -> Any:
        return replace_leaves(value, lambda leaf: hide_text(leaf) if type(leaf) is str else leaf)

    def masked(record: Record, **done: Any) -> Any:
        fields = {name: mask(value) for name, value in vars(record).items() if name not in done}
        return record.model_copy(update=fields | done)

    def masked_turn(turn: Turn) -> Any:
        """Each turn repeats the history, which the copies must share too."""
        for message in turn.messages:
            if id(message) not in messages:
                messages[id(message)] = mask(message)
        own, text = [messages[id(message)] for message in turn.messages], turn.prompt
        return masked(turn, messages=own, prompt=text and prompts.add(hide(text, secrets), own))

    turns, steps = list(map(masked_turn, episode.turns)), list(map(masked, episode.steps))
    result: Episode = masked(episode, turns=turns, steps=steps, status=episode.status)
    return result


def _has_any(episode: Episode, secrets: Collection[Secret]) -> bool:
    """A pickle holds each text once, as it is, and is made far sooner than a walk in Python."""
    turns = episode.turns
    fields = vars(episode) | {"turns": [*map(vars, turns)], "steps": [*map(vars, episode.steps)]}
    # A lazy prompt is kept in pieces, and a secret may lie across two of them.
    whole = (turn.prompt or "" for turn in turns if not turn.messages or turn is turns[-1])
    pickled = pickle.dumps(fields)
    if found := [one for one in secrets if one.value.encode(errors="surrogatepass") in pickled]:
        text = pickled.decode(errors="replace")  # a short one counts only where a password stands
        if hide(text, found) != text or not all(one.value.isascii() for one in found):
            return True
    return any(hide(prompt, secrets) != prompt for prompt in whole)
