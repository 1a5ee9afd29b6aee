"""What a user's own loop or trainer hands over, checked and made into records."""

from collections.abc import Collection, Mapping
from typing import Any

from pydantic import ValidationError

from rollbook.errors import InputError
from rollbook.records.episode import Episode, describe_invalid
from rollbook.records.run import EnvTraits, Run
from rollbook.redaction import redact


def described(
    run: Run, params: Mapping[str, Any] | None, lower_is_better: Collection[str], **names: object
) -> Run:
    """The run with the user's own names for its environment and policy."""
    facts = {field: str(name) for field, name in names.items() if name is not None}
    lower = [lower_is_better] if isinstance(lower_is_better, str) else sorted(lower_is_better)
    traits = EnvTraits(lower_is_better=lower)
    return run.model_copy(update={**facts, "env_traits": traits, "params": dict(params or {})})


def checked_episode(episode: Episode | Mapping[str, Any]) -> Episode:
    # A record may have been changed since it was checked.
    fields = episode.given_fields() if isinstance(episode, Episode) else episode
    try:
        checked = Episode.model_validate(fields)
    except ValidationError as error:
        raise InputError(describe_invalid(error)) from None
    checked.error = checked.error and redact(checked.error)
    return checked
