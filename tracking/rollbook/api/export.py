"""Exporting a stored run to a file."""

from dataclasses import replace
from pathlib import Path
from typing import IO, Any, NamedTuple, cast

from rollbook.api.episodes import check_annotation, select_episodes
from rollbook.errors import InputError
from rollbook.files.text import uncompressed_name
from rollbook.formats import DEFAULT_EXPORT, EXPORT_FORMATS, PAIRS
from rollbook.formats.export import Export, best_episodes, open_output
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
    best_of: bool = False,
    home: StrPath | None = None,
    **filters: Any,
) -> Exported:
    """Write a run and its checkpoints to a file or a binary stream.

    `format` is one of those of `rollbook export`. It defaults to the file's extension, or else to
    `jsonl`. A file whose name ends in `.gz` is compressed. `filters` are those of `episodes`,
    and `best_of` keeps the best of each task's episodes that pass them.
    With any, a training's evaluations are left out, and the file no longer stands for the run.
    """
    target = cast(IO[bytes], output) if hasattr(output, "write") else Path(output)
    name = uncompressed_name(target).lower() if isinstance(target, Path) else ""
    extension = Path(name).suffix[1:]
    format = format or (extension if extension in EXPORT_FORMATS else DEFAULT_EXPORT)
    if not (form := EXPORT_FORMATS.get(format)):
        raise InputError(f"there is no format {format!r}: use {', '.join(EXPORT_FORMATS)}")
    if best_of and form is PAIRS:
        raise InputError("a pair needs the worst episode too: leave out --best-of")
    with Store(Home.locate(home)) as store:
        runs, wanted = with_checkpoints(store, named_run(store, run)), select_episodes(**filters)
        if (wanted != Selection() or best_of or form is PAIRS) and runs[0].kind == TRAINING:
            # Held-out episodes must not slip into training data.
            runs, wanted = runs[:1], replace(wanted, without_trainer_eval=True)
        check_annotation(store, chosen := replace(wanted, run_ids=[one.run_id for one in runs]))
        if best_of and not (wanted := Selection.of_ids(best_episodes(store, chosen))).episode_ids:
            raise InputError("--best-of found no episode with a reward: give fewer filters")
        export = Export(store, runs, wanted)
        with open_output(target) as file:
            form.load(form.write)(export, file)
            store.check_runs()  # before the file appears
    return Exported(export.runs, export.episode_count, format)
