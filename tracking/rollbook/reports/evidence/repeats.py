"""What to say when a checkpoint's step was evaluated more than once."""

from collections.abc import Sequence

from rollbook.records.run import Run


def repeated_step(newest: Run, older: Sequence[Run]) -> str:
    return (
        f"{newest.name} was evaluated {len(older) + 1} times. Tables and charts use only the "
        f"newest, run {newest.run_id}, and leave out {', '.join(run.run_id for run in older)}."
    )
