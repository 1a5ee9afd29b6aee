"""Keeping secrets out of the store, MLflow and the terminal."""

import json
import os
import re
from collections.abc import Iterable
from typing import Any
from urllib.parse import quote, quote_plus, unquote, unquote_plus

MASK = "***"
# Shorter values are ordinary words too often to hide wherever they stand.
_MIN_SECRET_LENGTH = 8
_TOKEN = r"(?<!eos.)(?<!bos.)(?<!pad.)(?<!unk.)(?<!stop.)token"  # a tokenizer's are no secret
_SECRET_WORD = rf"(?:(?:api|access|[_-])key|{_TOKEN}|secret|password|passwd|credentials?)"
_VALUE = r"""(?P<secret>"[^"\n]*"|'[^'\n]*'|[^\s"'&;,]+)"""
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
_URL_VARIABLES = ("ROLLBOOK_DATABASE_URL", "MLFLOW_TRACKING_URI")
_IN_QUERY = re.compile(r"password=([^&]+)", re.IGNORECASE)
# Up to the last @, as people do not always escape what they should.
_AFTER_USER = re.compile(r"(?:[\w+]+:/+)?+[^:]*:(.+)@", re.DOTALL)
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
    urls = [os.environ.get(name, "") for name in _URL_VARIABLES]
    in_urls = [form for url in urls for found in _passwords(url) for form in _spellings(found)]
    return [*filter(None, named), *in_urls, *secrets_in(" ".join(urls))]


def hide(text: str, secrets: Iterable[str]) -> str:
    """Mask these exact values, and leave all other text as it is.

    A short one is masked only where a password stands: in a URL, or after that word.
    """
    for secret in sorted(secrets, key=len, reverse=True):
        if len(secret) >= _MIN_SECRET_LENGTH:
            text = text.replace(secret, MASK)
        elif secret and secret in text:
            exact = re.escape(secret)
            in_url = rf"(:|%3A){exact}(?=@|%40)"
            named = rf"""((?i:password)["']? ?[=:] ?["']?){exact}(?!\w)"""
            text = re.sub(f"{in_url}|{named}", rf"\1\2{MASK}", text)
    return text


def redact(text: str) -> str:
    """Mask the environment's secrets, and whatever looks like one."""
    text = _hide_misread(hide(text, secrets_in_environment()))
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


def _passwords(url: str) -> list[str]:
    after_user = _AFTER_USER.match(_IN_QUERY.sub("", url).strip())
    return [*_IN_QUERY.findall(url), *(after_user.groups() if after_user else ())]


def _spellings(password: str) -> set[str]:
    """As it was written, as it is meant, and as a library would write it again."""
    meant = {unquote(password), unquote_plus(password)}
    again = {
        form
        for one in meant
        for form in (
            *(quote(one, safe, errors="replace") for safe in ("", " +", " +/")),
            quote_plus(one, errors="replace"),
            repr(one)[1:-1],
            json.dumps(one)[1:-1],
        )
    }
    return {password, *meant, *again}


def _hide_misread(text: str) -> str:
    """What follows a bare @ in a password is taken for the host, the port and the database, and
    an error repeats those."""
    for name in _URL_VARIABLES:
        for password in _passwords(_IN_QUERY.sub("", os.environ.get(name, ""))):
            for piece in re.findall(r"[^\W_]+", password.partition("@")[2]):
                text = re.sub(rf"(%[0-9A-F]{{2}}|(?<![^\W_])){piece}(?![^\W_])", MASK, text)
    return text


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
