"""A run's artifacts: its settings, its episodes and its reward chart."""

import logging
from collections.abc import Generator
from contextlib import closing
from itertools import count
from pathlib import Path
from typing import IO, Any, NamedTuple

from xopen import xopen

from rollbook.analysis.summary import Summary
from rollbook.errors import first_line
from rollbook.files.strict_json import strict_json
from rollbook.formats.jsonl import episode_line
from rollbook.formats.rollout_files import STEMS, Entry, file_entry, write_rollout_file
from rollbook.records.episode import Episode
from rollbook.records.run import Run
from rollbook.reports.timeline import without_history
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes, read_step_rewards, read_step_terms
from rollbook.store.selection import Selection
from rollbook.text import printable

EPISODE_TABLE = "episodes.json"
FIGURE = "reward_by_step.png"
PATTERNS = (
    *("run.json", EPISODE_TABLE, FIGURE, "traces/episodes.jsonl", "traces/episode-*.json"),
    "traces/episodes-*.jsonl.zst",
    *(f"{stem}_*Z.json" for stem in STEMS.values()),
)
"""Match every file that `write_artifacts` can write."""
# Beyond these MLflow's artifact browser stalls; traces/episodes.jsonl always has every episode.
MAX_SINGLE_TRACES = 100
MAX_TABLE_ROWS = 10_000
LARGE_BYTES, PART_BYTES = 100_000_000, 200_000_000
_MAX_CELL, _LINES = 1000, "episodes.jsonl"

log = logging.getLogger("rollbook")


def write_artifacts(store: Store, run: Run, summary: Summary, folder: Path) -> bool:
    """Return whether every file could be written."""
    results = {"metrics": summary.metrics, "intervals": summary.intervals}
    record = run.model_dump(exclude={"mlflow_run_id"}) | results
    (folder / "run.json").write_text(strict_json(record, indent=2))
    if not summary.count("episode_count"):
        return True
    with closing(_write_episodes(store, run, folder)) as entries:
        if run.kind in STEMS and not store.home.compresses_artifacts:
            write_rollout_file(store, run, summary, folder, entries)
        for _ in entries:  # write any that were not consumed above
            pass
    try:
        _write_figure(store, run, summary, folder / FIGURE)
    except Exception as error:  # the rest of the run is still worth publishing
        warn_of_missing(run, FIGURE, first_line(error))
        return False
    return True


def warn_of_missing(run: Run, artifact: str, reason: str) -> None:
    message = "run %s is published without %s (%s): 'rollbook sync' tries again"
    log.warning(message, run.run_id, artifact, reason)


class _Forms(NamedTuple):
    """An episode as each artifact has it. None where that has no room for it."""

    episode_id: int
    line: bytes
    single: str | None
    row: dict[str, Any] | None
    entry: Entry | None


def _forms(kind: str, is_compressed: bool, place: int, episode_id: int, episode: Episode) -> _Forms:
    short = without_history(episode)
    has_single = place < MAX_SINGLE_TRACES and not is_compressed
    has_row = place < (MAX_SINGLE_TRACES if is_compressed else MAX_TABLE_ROWS)
    return _Forms(
        episode_id,
        episode_line(short),
        strict_json(short.model_dump(), indent=2) if has_single else None,
        _table_row(episode_id, episode) if has_row else None,
        file_entry(kind, place, episode_id, episode)
        if kind in STEMS and not is_compressed
        else None,
    )


def _write_episodes(store: Store, run: Run, folder: Path) -> Generator[Entry, None, None]:
    """Yield each episode's entry in the run's file, so that the store is read only once."""
    traces, is_compressed = folder / "traces", store.home.compresses_artifacts
    traces.mkdir()
    rows: list[dict[str, Any]] = []
    with closing(_Parts(traces)) if is_compressed else (traces / _LINES).open("wb") as lines:
        for place, stored in enumerate(read_episodes(store, Selection.of_run(run.run_id))):
            forms = _forms(run.kind, is_compressed, place, *stored)
            lines.write(forms.line)
            if forms.single:
                (traces / f"episode-{forms.episode_id}.json").write_text(forms.single)
            rows += [forms.row] if forms.row else []
            if forms.entry:
                yield forms.entry
    if not is_compressed and (size := (traces / _LINES).stat().st_size) > LARGE_BYTES:
        log.warning(
            "run %s has %s MB of episodes, and its artifacts hold them again: set "
            "ROLLBOOK_ARTIFACTS=compressed to publish them as compressed parts",
            *(run.run_id, f"{size / 1e6:,.0f}"),
        )
    # The layout of MLflow's log_table, which itself would append each time that it is called.
    columns = list(dict.fromkeys(name for row in rows for name in row))
    data = [[row.get(name) for name in columns] for row in rows]
    (folder / EPISODE_TABLE).write_text(strict_json({"columns": columns, "data": data}))


class _Parts:
    """Lines in numbered Zstandard files, each small enough to upload and download on its own."""

    def __init__(self, folder: Path) -> None:
        self._paths = (folder / f"episodes-{number:05d}.jsonl.zst" for number in count())
        self._file: IO[bytes] | None = None
        self._size = 0

    def write(self, line: bytes) -> None:
        if self._file is None or self._size > PART_BYTES:
            self.close()
            self._file, self._size = xopen(next(self._paths), "wb", threads=0), 0
        self._size += self._file.write(line)

    def close(self) -> None:
        if self._file:
            self._file.close()


def _table_row(episode_id: int, episode: Episode) -> dict[str, Any]:
    """The UI shows only the first four columns until it is asked for more."""
    row: dict[str, Any] = {"episode_id": episode_id, "task": episode.task}
    results = {name: getattr(episode, name) for name in ("total_reward", "success", "score")}
    results |= {f"outcome/{printable(name)}": value for name, value in episode.outcomes.items()}
    texts = {
        "actions": "; ".join(step.action_label or "" for step in episode.steps),
        "last_completion": episode.turns[-1].completion if episode.turns else None,
        "error": episode.error,
    }
    row |= dict.fromkeys(results) if episode.status == "error" else results
    row |= {name: getattr(episode, name) for name in ("status", "seed", "sample")}
    row |= {"step_count": len(episode.steps), **texts}
    return {
        name: printable(value[:_MAX_CELL]) if isinstance(value, str) else value
        for name, value in row.items()
    }


def _write_figure(store: Store, run: Run, summary: Summary, path: Path) -> None:
    from rollbook.reports.figures.reward_by_step import reward_by_step  # Matplotlib loads slowly

    counted = summary.count("episode_count") - summary.count("unscored_episode_count")
    rewards, terms = read_step_rewards(store, run.run_id), read_step_terms(store, run.run_id)
    reward_by_step(run.name, counted, rewards, terms).savefig(path)
