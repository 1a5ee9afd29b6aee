"""The options of an import."""

from collections.abc import Mapping
from dataclasses import dataclass

from rollbook.settings import Home


@dataclass(frozen=True)
class ImportOptions:
    home: Home
    label: str | None
    env: str | None
    skip_bad: bool
    dry_run: bool
    mlflow: bool
    tags: Mapping[str, str]
    columns: Mapping[str, str]
