"""A run's artifacts: its settings, its episodes and its reward chart."""

import logging
from collections.abc import Generator
from contextlib import closing
from pathlib import Path
from typing import Any

from rollbook.analysis.summary import Summary
from rollbook.errors import first_line
from rollbook.files.strict_json import strict_json
from rollbook.formats.jsonl import episode_line
from rollbook.formats.rollout_files import STEMS, write_rollout_file
from rollbook.records.episode import Episode
from rollbook.records.run import Run
from rollbook.reports.timeline import without_history
from rollbook.store.columns import read_step_rewards, read_step_terms
from rollbook.store.database import Store
from rollbook.store.reader import read_episodes
from rollbook.store.selection import Selection
from rollbook.text import printable

EPISODE_TABLE = "episodes.json"
FIGURE = "reward_by_step.png"
PATTERNS = (
    *("run.json", EPISODE_TABLE, FIGURE, "traces/episodes.jsonl", "traces/episode-*.json"),
    *(f"{stem}_*Z.json" for stem in STEMS.values()),
)
"""Match every file that `write_artifacts` can write."""
# Beyond these MLflow's artifact browser stalls; traces/episodes.jsonl always has every episode.
MAX_SINGLE_TRACES = 100
MAX_TABLE_ROWS = 10_000
_MAX_CELL = 1000

log = logging.getLogger("rollbook")


def write_artifacts(store: Store, run: Run, summary: Summary, folder: Path) -> bool:
    """Return whether every file could be written."""
    results = {"metrics": summary.metrics, "intervals": summary.intervals}
    record = run.model_dump(exclude={"mlflow_run_id"}) | results
    (folder / "run.json").write_text(strict_json(record, indent=2))
    if not summary.count("episode_count"):
        return True
    with closing(_write_episodes(store, run, folder)) as episodes:
        if run.kind in STEMS:
            write_rollout_file(store, run, summary, folder, episodes)
        for _ in episodes:  # write any that were not consumed above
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


def _write_episodes(
    store: Store, run: Run, folder: Path
) -> Generator[tuple[int, Episode], None, None]:
    """Yield each episode after writing it, so that the store is read only once."""
    traces = folder / "traces"
    traces.mkdir()
    rows: list[dict[str, Any]] = []
    with (traces / "episodes.jsonl").open("wb") as lines:
        episodes = read_episodes(store, Selection.of_run(run.run_id))
        for index, (episode_id, episode) in enumerate(episodes):
            short = without_history(episode)
            lines.write(episode_line(short))
            if index < MAX_SINGLE_TRACES:
                single = traces / f"episode-{episode_id}.json"
                single.write_text(strict_json(short.model_dump(), indent=2))
            if index < MAX_TABLE_ROWS:
                rows.append(_table_row(episode_id, episode))
            yield episode_id, episode
    # The layout of MLflow's log_table, which itself would append each time that it is called.
    columns = list(dict.fromkeys(name for row in rows for name in row))
    data = [[row.get(name) for name in columns] for row in rows]
    (folder / EPISODE_TABLE).write_text(strict_json({"columns": columns, "data": data}))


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

    counted = summary.count("episode_count") - summary.count("error_episode_count")
    rewards, terms = read_step_rewards(store, run.run_id), read_step_terms(store, run.run_id)
    reward_by_step(run.name, counted, rewards, terms).savefig(path)
