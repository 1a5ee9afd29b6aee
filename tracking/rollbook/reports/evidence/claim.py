"""Telling an evidence folder of ours from an older one, whose files we could not make again."""

from pathlib import Path

from rollbook.errors import InputError, writing_to
from rollbook.records.run import Run
from rollbook.reports.evidence.folder import FILE_NAMES

_MARK = ".rollbook-evidence"


def claim_folder(folder: Path, run: Run) -> None:
    """Make it this run's, with nothing left in it of another's."""
    mark = folder / _MARK
    with writing_to(folder, "--output-dir"):
        there = [folder / name for name in FILE_NAMES if (folder / name).is_file()]
        if there and not mark.exists():
            raise InputError(
                f"{folder} holds evidence that Rollbook did not write, such as {there[0].name}: "
                "move it, or choose another --output-dir"
            )
        folder.mkdir(parents=True, exist_ok=True)
        if not mark.exists() or mark.read_bytes() != run.run_id.encode():
            for path in there:
                path.unlink(missing_ok=True)
            mark.write_bytes(run.run_id.encode())
