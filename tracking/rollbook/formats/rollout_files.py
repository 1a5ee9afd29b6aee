"""The files of the rollout commands: `replay`, `monitor` and `evaluate`."""

from typing import Any

from rollbook.formats import collector, stellarator_trace
from rollbook.formats.conversations import as_messages
from rollbook.formats.drafts import Draft, Parts
from rollbook.formats.source import Source
from rollbook.formats.values import (
    as_object,
    flag,
    integer,
    is_number,
    moment,
    object_at,
    objects_at,
    only,
    without,
)
from rollbook.records.episode import Episode, Step, Turn
from rollbook.records.run import Run

_RUN_KEYS = ("label", "env", "policy")
_NOT_PARAMS = {*_RUN_KEYS, "created_at_utc", "run_id", "episodes", "trace", "summary", "seeds"}
_TRACE_FIELDS = Episode.model_fields.keys() - {"turns", "steps", "metadata"}
_STEP_KEYS = {"step", "action_label", "reward", "episode_total_reward"}
_ENTRY_KEYS = {
    *("seed", "sample", "status", "error", "trace", "actions", "parsed_action_count"),
    *("messages", "prompt", "completion", "later_completions", "parsed_turns"),
}


def recognises(members: dict[str, Any]) -> bool:
    has_results = "trace" in members or isinstance(members.get("episodes"), list)
    return has_results and bool({"created_at_utc", "summary", "actions"} & members.keys())


def read(source: Source) -> Parts:
    document = source.document
    source.damaged(document.damage)
    head = document.members
    [first] = head.get("episodes") or [{}]
    is_evaluation = "completion_command" in head or (isinstance(first, dict) and "trace" in first)
    kind = "replay" if "trace" in head else "evaluate" if is_evaluation else "monitor"
    params = without(head, _NOT_PARAMS)
    if kind != "evaluate":
        params = {"source": None, "actions": []} | params
    command, plan = head.get("completion_command"), head.get("source")
    named: dict[str, Any] = {"label": kind, "policy": command or (plan and f"file:{plan}")}
    named |= {key: value for key, value in only(head, _RUN_KEYS).items() if value}
    draft = Draft(
        Run(**named, kind=kind, params=params),
        moment(head.get("created_at_utc")),
        claims=object_at(head, "summary"),
        stamp=[named, head.get("run_id")],
        origin_id=head["run_id"] if isinstance(head.get("run_id"), str) else None,
    )

    def episode(entry: dict[str, Any]) -> Episode:
        if kind == "evaluate":
            return _evaluated(entry)
        actions, seed = params["actions"], only(head, ["seed"])
        return _traced(seed | entry, [Turn(parsed_ok=bool(actions))], actions)

    entries = (
        [(str(source.path), head["trace"])] if kind == "replay" else document.items("episodes")
    )
    stand_ins = 0
    for index, made in enumerate(source.convert(entries, episode)):
        if index == 0:
            yield draft
        if stellarator_trace.is_stellarators(made.metadata):
            stellarator_trace.note_environment(draft.run, made)
            stand_ins += made.outcomes.get("evaluation_failed") is True
        elif collector.is_colliders(made):
            draft.run.env = draft.run.env or collector.ENV
        yield made
    if stand_ins and (claim := draft.claims.pop("mean_final_feasibility", None)) is not None:
        source.warn(
            f"{source.path} says that mean_final_feasibility is {claim!r:.40}, counting 1e6 for a "
            f"failed design: Rollbook leaves the {stand_ins} failed out of that mean"
        )


def _evaluated(entry: dict[str, Any]) -> Episode:
    actions = entry.get("actions") or []
    first = only(entry, ("prompt", "completion"))
    first["messages"] = as_messages(entry.get("messages"), "user")
    said = [first, *({"completion": text} for text in entry.get("later_completions") or ())]
    turns = [Turn(**fields) for fields in said] if any(first.values()) else []
    answered = [turn for turn in turns if turn.completion is not None]
    count = integer(entry.get("parsed_action_count", len(actions)), "parsed_action_count") or 0
    if "parsed_turns" in entry:
        for turn, parsed in zip(turns, entry["parsed_turns"], strict=False):
            turn.parsed_ok = flag(parsed, "parsed_turns")
    elif count == 0 or count >= len(answered):  # otherwise there is no telling which were parsed
        for turn in answered:
            turn.parsed_ok = count > 0
    trace = only(entry, _TRACE_FIELDS) | as_object(entry["trace"], "'trace'")
    return _traced(without(entry, _ENTRY_KEYS) | trace, turns, actions)


def _traced(trace: dict[str, Any], turns: list[Turn], actions: list[Any]) -> Episode:
    items = objects_at(trace, "steps")
    is_plan = len(turns) == 1
    # In a closed loop the list leaves out the actions that stood in for an unparsed completion.
    taken = iter(actions if is_plan or all(t.parsed_ok is not None for t in turns[:-1]) else ())
    steps = []
    for index, item in enumerate(items):
        turn = 0 if is_plan else index if index < len(turns) else None
        is_listed = turn is None or turns[turn].parsed_ok
        steps.append(_step(item, turn, next(taken, None) if is_listed else None))
    fields = only(trace, _TRACE_FIELDS)
    metadata = without(trace, {*_TRACE_FIELDS, "steps", "episode_id"})
    if stellarator_trace.is_stellarators(trace):
        fields = stellarator_trace.complete(trace, steps) | fields
    elif "discovered" in (outcomes := object_at(trace, "outcomes")):
        fields = {"success": outcomes["discovered"]} | fields
    return Episode(**fields, metadata=metadata, turns=turns, steps=steps)


def _step(item: dict[str, Any], turn: int | None, action: Any) -> Step:
    breakdown = object_at(item, "reward_breakdown")
    if stellarator_trace.is_stellarators(item):
        terms, info = stellarator_trace.terms(breakdown), without(item, _STEP_KEYS)
    else:
        terms = {name: paid for name, paid in breakdown.items() if paid is None or is_number(paid)}
        info = without(item, _STEP_KEYS | ({"reward_breakdown"} if terms == breakdown else set()))
    fields = only(item, ("action_label", "reward"))
    return Step(**fields, turn=turn, action=action, terms=terms, info=info)
