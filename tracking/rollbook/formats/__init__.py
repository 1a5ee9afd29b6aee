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
    """`read(source: Source)` yields a `RunHeader` for each run, followed by its episodes."""
    write: str | None = None
    """`write(export: Export, output: IO[bytes]) -> None` writes stored runs."""
    group: str | None = None
    """`group(files: list[Path]) -> list[tuple[Path, list[Path]]]` sorts the detected files into
    sources. Each is the path that names it, and its files."""
    claim: str | None = None
    """`claim(folder: Path) -> list[Path]` gives the files to read if the whole folder is of this
    format, so that no other file in it is looked at."""
    parts: str | None = None
    """`parts(source: Source) -> Progress` is for a folder that another program is still filling."""
    columns: tuple[str, ...] = ()
    """What `--column` can choose."""

    def load(self, function: str | None) -> Callable[..., Any]:
        """One of the functions above. `other.function` names one in another format's module."""
        module, _, name = str(function).rpartition(".")
        loaded = import_module(f"{__name__}.{module or self.module}")
        return cast(Callable[..., Any], getattr(loaded, name))


# Detection tries these in order. Three have no detector, since `importing/finding.py` recognises
# them by other means: console output, a CSV log and an evidence folder.
FORMATS = (
    Format("inspect", "inspect", "Inspect logs (.eval or .json)"),
    TRL := Format(
        "trl", "trl", "TRL's trainer_state.json and completion tables", columns=("reward",)
    ),
    Format("rollout", "rollout_files", "the JSON files of replay, monitor and evaluate"),
    Format(
        "harbor",
        "harbor",
        "Harbor's job and trial folders",
        group="group",
        claim="claim",
        parts="parts",
        columns=("reward",),
    ),
    Format(
        "atif", "harbor", "ATIF trajectories, as Harbor writes them", "detect_atif", "read_atif"
    ),
    Format(
        "swe-bench",
        "swe_bench",
        "mini-swe-agent's and SWE-agent's trajectories, and SWE-bench's reports",
        group="group",
        columns=("model",),
    ),
    Format("tau2", "tau", "tau2-bench's results", "detect_tau2", "read_tau2", group="group_tau2"),
    Format("tau-bench", "tau", "tau-bench's results", "detect_tau", "read_tau"),
    Format(
        "lm-eval",
        "lm_eval",
        "lm-evaluation-harness's results and samples",
        group="group",
        columns=("reward",),
    ),
    Format(
        "verl",
        "verl",
        "verl's rollout and validation dumps, and its metrics file",
        group="group",
        parts="parts",
        columns=("reward", "task", "group", "success", "split"),
    ),
    Format("verifiers", "verifiers", "verifiers' traces.jsonl", "detect_traces", "read_traces"),
    Format(
        "chat",
        "chat",
        "Rollbook's own data as one conversation per line, each message once",
        detect="detect_export",
        read="jsonl.read",
        write="write",
    ),
    Format("collector", "collector", "rollout collector files", read="jsonl.read", write="write"),
    Format("verifiers", "verifiers", "verifiers' results.jsonl", group="group"),
    Format(
        "jsonl",
        "jsonl",
        "Rollbook's own JSON Lines, with all of a run's data",
        write="write",
        columns=("model",),
    ),
    CHAT := Format(
        "chat",
        "chat",
        "conversations, one per line: OpenAI, Responses, Anthropic or ShareGPT",
        columns=("reward", "task", "step", "group", "success", "model"),
    ),
    Format("log", "logs", "a JSON Lines training log with a step key, such as Tinker's"),
    CSV_LOG := Format("log", "logs", "a CSV training log with a step column", None, "read_csv"),
    CONSOLE := Format("console", "console", "the console output of TRL or verl", detect=None),
    EVIDENCE := Format("evidence", "evidence_folder", "a training's evidence folder", detect=None),
    Format("csv", "table", "a table with one row per episode", None, None, "write_csv"),
    Format("parquet", "table", "the same table, with typed columns", None, None, "write_parquet"),
    PAIRS := Format(
        "pairs", "export", "preference pairs for TRL's DPOTrainer", None, None, "write_pairs"
    ),
)

DEFAULT_EXPORT = "jsonl"
EXPORT_FORMATS = {
    form.name: form
    for form in sorted(FORMATS, key=lambda form: form.name != DEFAULT_EXPORT)
    if form.write
}
