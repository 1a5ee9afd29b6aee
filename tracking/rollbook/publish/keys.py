"""Fitting our names and texts into MLflow's limits, without two names becoming one."""

import hashlib
import posixpath
import re

from rollbook.text import printable

MAX_KEY = 250
MAX_PARAM = 6000
MAX_TAG = 8000


def mlflow_key(name: str) -> str:
    """The name itself if MLflow takes it, else a likeness with a hash: `pass_1-1a2b3c4d`."""
    likeness = re.sub(r"[^\w/. -]", "_", name)
    is_path_like = likeness.startswith(("..", "/")) or posixpath.normpath(likeness) != likeness
    if is_path_like or likeness == ".":
        head, slash, tail = likeness.partition("/")
        likeness = (head.strip(".") or "_") + slash + re.sub(r"[/.]", "_", tail)
    elif likeness == name and len(name) <= MAX_KEY:
        return name
    digest = hashlib.sha256(name.encode(errors="surrogatepass")).hexdigest()[:8]
    return f"{likeness[: MAX_KEY - 9]}-{digest}"


def fit(text: str, limit: int) -> str:
    """A value that MLflow takes. One that is cut says where the whole of it is."""
    text, ending = printable(text), "… (cut; whole in run.json)"
    return text if len(text) <= limit else text[: limit - len(ending)] + ending
