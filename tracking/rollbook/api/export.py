"""Exporting a stored run to a file."""

from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from rollbook.api.episodes import select_episodes
from rollbook.errors import InputError
from rollbook.formats import DEFAULT_EXPORT, EXPORT_FORMATS
from rollbook.formats.export import Export, open_output
from rollbook.records.run import TRAINING, Run
from rollbook.runs.results import named_run
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.store.runs import with_checkpoints
from rollbook.store.selection import Selection


class Exported(NamedTuple):
    runs: list[Run]
    """The requested run, followed by its checkpoints."""
    episode_count: int
    format: str


def export_run(
    run: str,
    output: StrPath | IO[bytes],
    *,
    format: str | None = None,
    home: StrPath | None = None,
    **filters: Any,
) -> Exported:
    """Write a run and its checkpoints to a file or a binary stream.

    `format` is one of those of `rollbook export`. It defaults to the file's extension, or else to
    `jsonl`. A file whose name ends in `.gz` is compressed. `filters` are those of `episodes`.
    With any, a training's checkpoints are left out, and the file no longer stands for the run.
    """
    target = cast(IO[bytes], output) if hasattr(output, "write") else Path(output)
    name = target.name.lower().removesuffix(".gz") if isinstance(target, Path) else ""
    extension = Path(name).suffix[1:]
    format = format or (extension if extension in EXPORT_FORMATS else DEFAULT_EXPORT)
    if not (form := EXPORT_FORMATS.get(format)):
        raise InputError(f"there is no format {format!r}: use {', '.join(EXPORT_FORMATS)}")
    with Store(Home.locate(home)) as store:
        runs, wanted = with_checkpoints(store, named_run(store, run)), select_episodes(**filters)
        # Held-out episodes must not slip into training data.
        is_rollouts = wanted != Selection() and runs[0].kind == TRAINING
        export = Export(store, runs[:1] if is_rollouts else runs, wanted)
        with open_output(target) as file:
            form.load(form.write)(export, file)
            store.check_runs()  # before the file appears
    return Exported(export.runs, export.episode_count, format)
