"""One episode as it is printed: its steps alone, or the whole conversation."""

import json
import textwrap
from collections.abc import Iterator, Mapping
from itertools import accumulate

from tracking.episode import Episode, Step, Turn
from tracking.reports.text import number, one_line, printable


def episode_steps(episode_id: int, episode: Episode) -> str:
    """An episode's result, and a few lines for each step."""
    lines = [_episode_heading(episode_id, episode)]
    for index, (step, so_far) in enumerate(_with_totals(episode)):
        lines += _step_lines(index, step, so_far)
    if not episode.steps and episode.status != "error":
        lines.append("  no steps" + (": the completion held no plan" if episode.turns else ""))
    return "\n".join(lines)


def transcript(episode_id: int, episode: Episode) -> str:
    """Everything that was said and done, in order."""
    lines = [_episode_heading(episode_id, episode)]
    steps_by_turn: dict[int | None, list[str]] = {}
    for index, (step, so_far) in enumerate(_with_totals(episode)):
        steps_by_turn.setdefault(episode.turn_index(index), []).extend(
            _step_lines(index, step, so_far)
        )
    for index, turn in enumerate(episode.turns):
        lines += ["", _turn_heading(index, turn)]
        lines += _turn_lines(turn, episode.turns[index - 1] if index else None)
        lines += steps_by_turn.get(index, [])
    lines += [*steps_by_turn.get(None, []), ""]
    closing = {
        "Terms of no step": _pairs(episode.terms, signed=True),
        "Outcomes": _pairs(episode.outcomes),
        "Truth": "" if episode.truth is None else json.dumps(episode.truth, ensure_ascii=False),
    }
    lines += [f"{name}: {one_line(text)}" for name, text in closing.items() if text]
    return "\n".join(lines).rstrip()


def _episode_heading(episode_id: int, episode: Episode) -> str:
    which = [f"task {one_line(str(episode.task), 80)}"]
    if episode.seed is not None:
        which.append(f"seed {episode.seed}, sample {number(episode.sample)}")
    heading = f"Episode {episode_id} ({', '.join(which)}): {episode.status}"
    if episode.status == "error":
        return f"{heading}: {one_line(episode.error or 'no reason given')}"
    figures = {"reward": episode.total_reward, "success": episode.success, "score": episode.score}
    known = [f"{name} {number(value)}" for name, value in figures.items() if value is not None]
    return ", ".join([heading, *known])


def _with_totals(episode: Episode) -> Iterator[tuple[Step, float]]:
    totals = accumulate(step.reward or 0.0 for step in episode.steps)
    return zip(episode.steps, totals, strict=True)


def _step_lines(index: int, step: Step, so_far: float) -> list[str]:
    action = step.action_label or json.dumps(step.action, ensure_ascii=False)
    paid = f"reward {number(step.reward, signed=True)}, total {number(so_far, signed=True)}"
    terms = _pairs({name: value for name, value in step.terms.items() if value != 0}, signed=True)
    details = [f"      {one_line(str(text))}" for text in (step.info.get("note"), terms) if text]
    return [f"  step {index}: {one_line(action, 200)}: {paid}", *details]


def _turn_heading(index: int, turn: Turn) -> str:
    facts = [
        turn.latency_s is not None and f"{turn.latency_s:.2f} s",
        turn.input_tokens is not None and f"{turn.input_tokens} tokens in",
        turn.output_tokens is not None and f"{turn.output_tokens} out",
        turn.finish_reason and f"finish: {one_line(turn.finish_reason, 40)}",
        turn.parsed_ok is False and "could not be parsed",
    ]
    known = ", ".join(fact for fact in facts if isinstance(fact, str) and fact)
    return f"Turn {index}" + (f" ({known})" if known else "")


def _turn_lines(turn: Turn, previous: Turn | None) -> list[str]:
    blocks = [*new_input(turn, previous), ("reasoning", turn.reasoning)]
    blocks.append(("completion", "(empty)" if turn.completion == "" else turn.completion))
    # The bar keeps a model's lines from passing for ours.
    return [
        f"  {one_line(name, 40)}:\n{textwrap.indent(printable(text.strip()), '    | ', bool)}"
        for name, text in blocks
        if text
    ]


def new_input(turn: Turn, previous: Turn | None) -> list[tuple[str, str | None]]:
    """What a turn added to the conversation, as (role, text), without the repeated history."""
    if not turn.messages:
        prompt = turn.prompt or ""
        return [("prompt", prompt.removeprefix(previous.prompt or "") if previous else prompt)]
    messages = turn.messages
    if previous and messages[: len(previous.messages)] == previous.messages:
        messages = messages[len(previous.messages) :]
        if messages and messages[0].get("content") == previous.completion:
            messages = messages[1:]
    return [(str(message.get("role")), str(message.get("content") or "")) for message in messages]


def _pairs(values: Mapping[str, float | None], *, signed: bool = False) -> str:
    return ", ".join(f"{name} {number(value, signed=signed)}" for name, value in values.items())
