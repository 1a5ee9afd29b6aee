"""One episode for the terminal: only its steps, or the whole conversation."""

import json
import textwrap
from collections.abc import Iterable, Mapping
from typing import Any

from rollbook.records.annotation import Annotation
from rollbook.records.episode import Episode
from rollbook.records.reasoning import THINK_TAGS
from rollbook.reports.timeline import ModelCall, TimelineStep, moves, timeline
from rollbook.text import number, one_line, printable

_OUR_KEYS = (THINK_TAGS, "messages", "last_messages")
_MAX_METADATA = 600


def episode_steps(episode_id: int, episode: Episode) -> str:
    """An episode's result, and a few lines for each step."""
    lines = [_heading(episode_id, episode)]
    lines += [line for move in moves(episode) for line in _move_lines(move)]
    if not episode.steps and episode.status != "error":
        lines.append(
            "  no steps"
            + (": no action could be parsed from the completion" if episode.turns else "")
        )
    return "\n".join(lines)


def transcript(episode_id: int, episode: Episode, annotations: Iterable[Annotation] = ()) -> str:
    """Every message and step, in order."""
    lines = [_heading(episode_id, episode)]
    for call, move in timeline(episode):
        lines += _call_lines(call) if call else []
        lines += _move_lines(move) if move else []
    closing = [f"{name}: {one_line(text)}" for name, text in closing_facts(episode).items()]
    closing += map(_annotation_line, annotations)
    return "\n".join([*lines, "", *closing]).rstrip()


def closing_facts(episode: Episode) -> dict[str, str]:
    metadata = {name: value for name, value in episode.metadata.items() if name not in _OUR_KEYS}
    facts = {
        "Episode-level reward terms": pairs(episode.terms, signed=True),
        "Outcomes": pairs(episode.outcomes),
        "Ground truth": "" if episode.truth is None else _json(episode.truth),
        "Metadata": one_line(_json(metadata), _MAX_METADATA) if metadata else "",
    }
    return {name: text for name, text in facts.items() if text}


def result_text(episode: Episode) -> str:
    results = {"reward": episode.total_reward, "success": episode.success, "score": episode.score}
    return pairs({name: value for name, value in results.items() if value is not None})


def pairs(values: Mapping[str, float | None], *, signed: bool = False) -> str:
    return ", ".join(f"{name} {number(value, signed=signed)}" for name, value in values.items())


def _annotation_line(annotation: Annotation) -> str:
    result = annotation.text or (
        "missing" if annotation.value is None else number(annotation.value)
    )
    reason = ": ".join(filter(None, [annotation.source, annotation.explanation]))
    return one_line(f"Annotation {annotation.name}: {result} ({reason})")


def _json(value: Any) -> str:
    return json.dumps(value, ensure_ascii=False)


def _heading(episode_id: int, episode: Episode) -> str:
    which = [f"task {one_line(str(episode.task), 80)}"]
    if episode.seed is not None:
        which.append(f"seed {episode.seed}, sample {number(episode.sample)}")
    elif episode.sample:
        which.append(f"sample {episode.sample}")
    if episode.train_step is not None:
        which.append(f"training step {episode.train_step}")
    if episode.group is not None:
        which.append(f"group {one_line(episode.group, 80)}")
    heading = f"Episode {episode_id} ({', '.join(which)}): {episode.status}"
    if episode.status == "error":
        return f"{heading}: {one_line(episode.error or 'no reason given')}"
    return ", ".join(filter(None, [heading, result_text(episode)]))


def _move_lines(move: TimelineStep) -> list[str]:
    reward = pairs({"reward": move.step.reward, "total": move.total}, signed=True)
    details = (move.step.info.get("note"), pairs(move.terms, signed=True))
    return [
        f"  step {move.index}: {one_line(move.action, 200)}: {reward}",
        *(f"      {one_line(str(text))}" for text in details if text),
    ]


def _call_lines(call: ModelCall) -> list[str]:
    facts = f" ({one_line(', '.join(call.facts), 200)})" if call.facts else ""
    # The bar stops a model's output from being mistaken for Rollbook's.
    blocks = [
        f"  {one_line(name, 100)}:\n{textwrap.indent(printable(text.strip()), '    | ', bool)}"
        for name, text in (*call.inputs, *call.outputs)
    ]
    return ["", call.title + facts, *blocks]
