"""Episodes through MLflow's own tracing, into a local SQLite database. It prints the seconds
that they took and how many arrived."""

import json
import sys
import time
from pathlib import Path
from typing import Any

import mlflow


def trace(episode: dict[str, Any]) -> None:
    """A span for the episode, and one for each turn and each step."""
    with mlflow.start_span("episode", "AGENT") as root:
        root.set_inputs({name: episode[name] for name in ("task", "seed", "sample", "truth")})
        for turn, step in zip(episode["turns"], episode["steps"], strict=True):
            with mlflow.start_span("turn", "CHAT_MODEL") as span:
                span.set_inputs({"messages": turn["messages"]})
                span.set_outputs(turn["completion"])
            with mlflow.start_span("step", "TOOL") as span:
                span.set_inputs({name: step[name] for name in ("observation", "action")})
                span.set_outputs({name: step[name] for name in ("reward", "terms", "done")})
        results = ("total_reward", "success", "score", "outcomes")
        root.set_outputs({name: episode[name] for name in results})


def main(file: Path) -> None:
    first, *episodes = json.loads(file.read_text())
    mlflow.set_tracking_uri("sqlite:///tracing.db")
    experiment = mlflow.set_experiment("tracing").experiment_id
    trace(first)  # whatever it loads on first use is not counted
    mlflow.flush_trace_async_logging()
    began = time.perf_counter()
    for episode in episodes:
        trace(episode)
    mlflow.flush_trace_async_logging()
    seconds = time.perf_counter() - began
    found = mlflow.search_traces(locations=[experiment], return_type="list", include_spans=False)
    print(json.dumps([seconds, len(found) - 1]))


if __name__ == "__main__":
    main(Path(sys.argv[1]))
