"""Keeping secrets out of the store, MLflow and the terminal."""

import json
import os
import re
from collections.abc import Iterable
from functools import lru_cache
from typing import Any, NamedTuple
from urllib.parse import quote, quote_plus, unquote, unquote_plus

MASK = "***"
# Shorter values are ordinary words too often to hide wherever they stand.
_MIN_SECRET_LENGTH = 8
_TOKEN = r"(?<!eos.)(?<!bos.)(?<!pad.)(?<!unk.)(?<!stop.)token"  # a tokenizer's are no secret
_SECRET_WORD = rf"(?:(?:api|access|[_-])key|{_TOKEN}|secret|password|passwd|credentials?)"
_VALUE = r"""(?P<secret>"[^"\n]*"|'[^'\n]*'|[^\s"'&;,]+)"""
_SECRET_NAME = re.compile(rf"{_SECRET_WORD}$", re.IGNORECASE)
# Other names that end in "key" or "token" are as often settings: `prompt_key`, `mask_token`.
_CREDENTIAL_NAME = re.compile(
    r"(?:(?:api|access|secret|private|auth|bearer|licen[cs]e|master|admin|hf|hub)[_-]?(?:key|token)"
    r"|(?<![\w-])-{0,2}token|secret|password|passwd|credentials?)$",
    re.IGNORECASE,
)
_KEY_NAME = re.compile(r"(?:key|token)$", re.IGNORECASE)
_WORD = r"(?!\w*(?i:secret|passw))(?:[A-Z]?[a-z]{1,14}|[A-Z]{1,14})"
# A column's name, a special token or punctuation.
_SETTING_VALUE = re.compile(rf"{_WORD}\d?(?:[_. ](?:{_WORD}\d?|\d))*:?|<\S+>|\[\w+\]|[\W_]*")
WEBHOOK_VARIABLE = "ROLLBOOK_WEBHOOK_URL"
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
        rf"""(?:(?P<name>{_SECRET_WORD})(?:=|": *|: +)|-key:){_VALUE}""",
        rf"(?<![\w-])--?[\w-]{{0,40}}(?P<name>{_SECRET_WORD}) +(?!-){_VALUE}",
        rf"[?&]key={_VALUE}",
        r"(?<![\w-])(?:-u|--user) +[^\s:]{1,256}:(?P<secret>\S+)",
        r"(?<![\w/-])(?P<secret>sk-[\w-]{16,}|hf_[a-z0-9]{30,}|gh[pos]_[a-z0-9]{30,})",
    )
]


class Secret(NamedTuple):
    value: str
    name: str = ""
    """The variable or option that it was given as."""

    @property
    def is_placeholder(self) -> bool:
        """Local servers take any key, so people set a word such as `anything`."""
        return bool(_KEY_NAME.search(self.name) and re.fullmatch(_WORD, self.value))


def secrets_in(text: str) -> list[Secret]:
    """The values in a command line or URL that look like keys, tokens or passwords."""
    matches = (match for pattern in _PATTERNS for match in pattern.finditer(text))
    return [secret for match in matches if (secret := _matched_secret(match))]


def secrets_in_environment() -> tuple[Secret, ...]:
    return _secrets_in_variables(tuple(os.environ.items()))


@lru_cache(maxsize=1)
def _secrets_in_variables(variables: tuple[tuple[str, str], ...]) -> tuple[Secret, ...]:
    urls = [value for name, value in variables if name in _URL_VARIABLES]
    in_urls = [form for url in urls for found in _passwords(url) for form in _spellings(found)]
    webhook = dict(variables).get(WEBHOOK_VARIABLE, "").strip()
    # Whoever knows a webhook's address can post to it, and a log may have only its path.
    path = webhook.partition("://")[2].partition("/")[2]
    in_urls += [part for part in (webhook, path) if len(part) >= 2 * _MIN_SECRET_LENGTH]
    named = secrets_in_settings(dict(variables))
    return tuple({*named, *map(Secret, in_urls), *secrets_in(" ".join(urls))})


def secrets_in_settings(value: Any, name: str = "") -> list[Secret]:
    """What stands under a secret's name in a plain value, and the passwords of its URLs.

    Other text is not searched: a prompt may say `password: ...` as a part of its task.
    """
    if isinstance(value, dict):
        return [one for key, item in value.items() for one in secrets_in_settings(item, key)]
    if isinstance(value, list):
        return [one for item in value for one in secrets_in_settings(item)]
    if _is_secret(name, value):
        bare = value.removeprefix("Bearer ")
        return [Secret(form, name) for form in _spellings(bare)]
    # Named as a key, since a word such as `postgres` is as often a placeholder there.
    found = _PATTERNS[0].finditer(value) if isinstance(value, str) else ()
    return [Secret(form, "key") for match in found for form in _spellings(match["secret"])]


def hide(text: str, secrets: Iterable[Secret], *, placeholders: bool = False) -> str:
    """Mask these exact values, and leave all other text as it is.

    A short one is masked only where a password stands: in a URL, or after that word. A
    placeholder is masked only after a secret's name, unless `placeholders` is set.
    """
    found = (secret for secret in secrets if secret.value and secret.value in text)
    for secret in sorted(found, key=lambda secret: len(secret.value), reverse=True):
        exact = re.escape(secret.value)
        if len(secret.value) < _MIN_SECRET_LENGTH:
            label = "password"
        elif secret.is_placeholder and not placeholders:
            label = _SECRET_WORD
        else:
            text = text.replace(secret.value, MASK)
            continue
        in_url = rf"(:|%3A){exact}(?=@|%40)"
        named = rf"""((?i:{label})["']? ?[=:] ?["']?){exact}(?!\w)"""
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
            name: MASK if _is_secret(name, item) else redact_settings(item)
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


def _is_secret(name: str, value: Any) -> bool:
    if not isinstance(value, str):
        return False
    if not _SECRET_NAME.search(name):
        return name.lower() == "authorization"
    return bool(_CREDENTIAL_NAME.search(name)) or not _SETTING_VALUE.fullmatch(value)


def _matched_secret(match: re.Match[str]) -> Secret | None:
    if _is_reference(match["secret"]):
        return None
    value = match["secret"].strip("\"'")
    if not match.groupdict().get("name"):
        return Secret(value)
    end = match.end("name")
    name = match.string[max(0, end - 40) : end]  # the pattern matches only the name's last word
    return Secret(value, name) if _is_secret(name, value) else None


def _is_reference(secret: str) -> bool:
    """`$API_KEY` names a secret without giving it away, and is worth keeping."""
    return bool(re.fullmatch(r'"?\$\{?[A-Za-z_]\w*\}?"?', secret))


def _mask_match(match: re.Match[str]) -> str:
    if _matched_secret(match) is None:
        return match[0]
    start, end = (position - match.start() for position in match.span("secret"))
    return match[0][:start] + MASK + match[0][end:]
