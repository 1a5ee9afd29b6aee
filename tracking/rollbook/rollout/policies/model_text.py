"""Rules for the text that goes to a model and comes back, wherever the model runs."""

from typing import Any


def encodable(value: Any) -> Any:
    """Half a surrogate pair, spelt out: neither a tokenizer nor a request's body can hold one."""
    return value.encode(errors="backslashreplace").decode() if isinstance(value, str) else value


def finish_reason(given: str | None, completion: str) -> str | None:
    """`empty` for a reply that says nothing, unless there is a better reason for that."""
    return "empty" if given in ("stop", None) and not completion.strip() else given
