"""Keeping secrets out of the store, MLflow and the terminal."""

import os
import re
from collections.abc import Iterable
from typing import Any

MASK = "***"
# Shorter values are ordinary words too often to hide wherever they stand.
_MIN_SECRET_LENGTH = 8
_TOKEN = r"(?<!eos.)(?<!bos.)(?<!pad.)(?<!unk.)(?<!stop.)token"  # a tokenizer's are no secret
_SECRET_WORD = rf"(?:(?:api|access|[_-])key|{_TOKEN}|secret|password|passwd|credentials?)"
_VALUE = r"""(?P<secret>"[^"\n]*"|'[^'\n]*'|[^\s"'&;,]+)"""
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
_PATTERNS = [
    re.compile(pattern, re.IGNORECASE)
    for pattern in (
        r"://[^\s:/@]{0,256}:(?P<secret>[^\s/]{1,1024})@",
        r"\b(?:Bearer|Authorization: *(?:Basic|Token)) +(?P<secret>[\w.~+/=-]{6,})",
        # A bare colon counts only in a header, or the module in `door_key:Env` would be one.
        rf"""(?:{_SECRET_WORD}(?:=|": *|: +)|-key:){_VALUE}""",
        rf"(?<![\w-])--?[\w-]{{0,40}}{_SECRET_WORD} +(?!-){_VALUE}",
        rf"[?&]key={_VALUE}",
        r"(?<![\w-])(?:-u|--user) +[^\s:]{1,256}:(?P<secret>\S+)",
        r"(?<![\w/-])(?P<secret>sk-[\w-]{16,}|hf_[a-z0-9]{30,}|gh[pos]_[a-z0-9]{30,})",
    )
]


def secrets_in(text: str) -> list[str]:
    """The values in a command line or URL that look like keys, tokens or passwords."""
    found = (match["secret"] for pattern in _PATTERNS for match in pattern.finditer(text))
    return [secret.strip("\"'") for secret in found if not _is_reference(secret)]


def secrets_in_environment() -> list[str]:
    named = [value for name, value in os.environ.items() if _SECRET_NAME.search(name)]
    urls = [os.environ.get(name, "") for name in ("ROLLBOOK_DATABASE_URL", "MLFLOW_TRACKING_URI")]
    return named + secrets_in(" ".join(urls))


def hide(text: str, secrets: Iterable[str]) -> str:
    """Mask these exact values, and leave all other text as it is."""
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
    return text


def redact(text: str) -> str:
    """Mask the environment's secrets, and whatever looks like one."""
    text = hide(text, secrets_in_environment())
    for pattern in _PATTERNS:
        text = pattern.sub(_mask_match, text)
    return text


def redact_settings(value: Any) -> Any:
    """Redact every text in a plain value, and whatever stands under a secret's name."""
    if isinstance(value, dict):
        return {
            name: MASK if isinstance(item, str) and _is_secret(name) else redact_settings(item)
            for name, item in value.items()
        }
    if isinstance(value, list):
        return [redact_settings(item) for item in value]
    return redact(value) if isinstance(value, str) else value


def _is_secret(name: str) -> bool:
    return bool(_SECRET_NAME.search(name)) or name.lower() == "authorization"


def _is_reference(secret: str) -> bool:
    """`$API_KEY` names a secret without giving it away, and is worth keeping."""
    return bool(re.fullmatch(r'"?\$\{?[A-Za-z_]\w*\}?"?', secret))


def _mask_match(match: re.Match[str]) -> str:
    if _is_reference(match["secret"]):
        return match[0]
    start, end = (position - match.start() for position in match.span("secret"))
    return match[0][:start] + MASK + match[0][end:]
