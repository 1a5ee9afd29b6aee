"""File formats. Each has one module with its reader and writer, and one entry in `FORMATS`.

The entries name their functions as text, so that `rollbook --help` can list the formats without
importing them.
"""

from collections.abc import Callable
from importlib import import_module
from typing import Any, NamedTuple, cast


class Format(NamedTuple):
    name: str
    """Shown by `import` and taken by `export --format`. Stored runs keep it, so it is permanent."""
    module: str
    description: str
    detect: str | None = "detect"
    """`detect(preview: Preview) -> bool` says whether a file is in this format."""
    read: str | None = "read"
    """`read(source: Source) -> Parts` yields a `Draft` of each run, followed by its episodes."""
    write: str | None = None
    """`write(export: Export, output: IO[bytes]) -> None` writes stored runs."""

    def load(self, function: str | None) -> Callable[..., Any]:
        """One of the functions above. `other.function` names one in another format's module."""
        module, _, name = str(function).rpartition(".")
        loaded = import_module(f"{__name__}.{module or self.module}")
        return cast(Callable[..., Any], getattr(loaded, name))


# Detection tries these in order. Two have no detector: a CSV file that no other format claims is
# a log, and an evidence folder is recognised by the names of its files.
FORMATS = (
    Format("inspect", "inspect", "Inspect logs (.eval or .json)"),
    TRL := Format("trl", "trl", "TRL's trainer_state.json and completion tables"),
    Format("rollout", "rollout_files", "the JSON files of replay, monitor and evaluate"),
    Format("verifiers", "verifiers", "verifiers' traces.jsonl", "detect_traces", "read_traces"),
    Format(
        *("chat", "chat", "Rollbook's own data as one conversation per line, each message once"),
        *("detect_export", "jsonl.read", "write"),
    ),
    Format("collector", "collector", "rollout collector files", read="jsonl.read", write="write"),
    Format("verifiers", "verifiers", "verifiers' results.jsonl", "detect_results", "read_results"),
    Format("jsonl", "jsonl", "Rollbook's own JSON Lines, with all of a run's data", write="write"),
    CHAT := Format("chat", "chat", "conversations in OpenAI's or Anthropic's shape, one per line"),
    Format("log", "trl", "a JSON Lines training log with a step key", "detect_log", "read_log"),
    CSV_LOG := Format("log", "csv_log", "a CSV training log with a step column", detect=None),
    EVIDENCE := Format("evidence", "evidence_folder", "a training's evidence folder", detect=None),
    Format("csv", "table", "a table with one row per episode", None, None, "write_csv"),
    Format("parquet", "table", "the same table, with typed columns", None, None, "write_parquet"),
)

DEFAULT_EXPORT = "jsonl"
EXPORT_FORMATS = {
    form.name: form
    for form in sorted(FORMATS, key=lambda form: form.name != DEFAULT_EXPORT)
    if form.write
}
