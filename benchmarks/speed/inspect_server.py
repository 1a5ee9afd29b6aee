"""A dataset against a model server in Inspect AI. It runs in Inspect's own environment, and
prints how many samples it completed."""

import sys

from inspect_ai import Task, eval
from inspect_ai.dataset import FieldSpec, json_dataset
from inspect_ai.model import get_model
from inspect_ai.scorer import match


def main(path: str, url: str, in_flight: int) -> None:
    """With no number `in_flight`, it has its default settings."""
    task = Task(json_dataset(path, FieldSpec(input="prompt", target="answer")), scorer=match())
    model = get_model("openai-api/loopback/mock", base_url=url, api_key="none")
    limits = {"max_connections": in_flight} if in_flight else {}
    [log] = eval(task, model=model, display="none", log_realtime=False, **limits)
    print(log.results.completed_samples)


if __name__ == "__main__":
    main(sys.argv[1], sys.argv[2], int(sys.argv[3]))
