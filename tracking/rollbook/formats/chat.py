"""One conversation per line, under `messages`: other tools' logs, and Rollbook's own export.

An export has all of a run's data, so `jsonl.read` reads it.
"""

from typing import IO, Any

from rollbook.errors import InputError
from rollbook.files.json_files import read_records
from rollbook.formats import conversations, jsonl, packing
from rollbook.formats.export import Export
from rollbook.formats.source import Preview, RunsAndEpisodes, Source, readable
from rollbook.formats.values import (
    identifier,
    is_number,
    is_whole_number,
    object_at,
    parse_json,
    short_id,
    without,
)
from rollbook.records.episode import Episode
from rollbook.records.message import ASSISTANT, USER, Message, role_of

# No standard names these. A bare `id` is left out, since it is usually unique to its line.
_CANDIDATES = {
    "task": (
        "task",
        "task_id",
        "instance_id",
        "example_id",
        "problem_id",
        "task.id",
        "_ng_task_index",
    ),
    "total_reward": ("reward", "total_reward", "score"),
    "sample": ("sample", "trial", "epoch", "_ng_rollout_index"),
    "train_step": jsonl.STEP_KEYS,
    "error": ("error", "_ng_failure_class"),
    **{name: (name,) for name in ("success", "truth", "group", "split")},
}
_CHOSEN = {"reward": "total_reward", "step": "train_step"}
_NESTED = ("metadata", "task")


def detect_export(preview: Preview) -> bool:
    return packing.is_packed(preview.record) or jsonl.version(preview.record) == jsonl.CHAT_VERSION


def write(export: Export, output: IO[bytes]) -> None:
    jsonl.write_runs(export, output, _line, jsonl.CHAT_VERSION)


def _line(episode: Episode) -> list[bytes]:
    return [jsonl.dump(packing.pack(episode)) + b"\n"]


def detect(preview: Preview) -> bool:
    record = preview.record
    return isinstance(parse_json(record.get("messages")), list) or conversations.is_other_shape(
        record
    )


def read(source: Source) -> RunsAndEpisodes:
    keys, models = _survey(source)
    has_turns = False
    for item in models.read(lambda line: _episode(line, keys)):
        has_turns = has_turns or (isinstance(item, Episode) and bool(item.turns))
        yield item
    task, reward = keys.get("task"), keys.get("total_reward")
    is_known = {"task": task == "task", "reward": reward in ("reward", "total_reward")}
    if not all(known or name in source.columns for name, known in is_known.items()):
        source.warn(
            f"{source.path}: tasks are named after {repr(task) if task else 'the first prompt'}, "
            + (f"and the reward is {reward!r}" if reward else "and there are no rewards")
            + ". To choose them, give --column task=KEY and --column reward=KEY"
        )
    if not has_turns:
        source.warn(f"{source.path} has no assistant messages, so its episodes have no turns")


def _values(line: dict[str, Any]) -> dict[str, Any]:
    """The line's values, and those within its metadata and its task, as in `metadata.reward`."""
    objects = [(name, line[name]) for name in _NESTED if isinstance(line.get(name), dict)]
    return {f"{name}.{key}": value for name, own in objects for key, value in own.items()} | line


def _survey(source: Source) -> tuple[dict[str, str], jsonl.Models]:
    """Find the key of each field, and the models.

    A key holds for the whole file, so that a line without a reward never gets its `score` instead.
    """
    types: dict[str, set[type]] = {}
    models = jsonl.Models(source)
    for line in readable(read_records(source.path)):
        for key, value in _values(line).items():
            types.setdefault(key, set()).add(int if is_whole_number(value) else type(value))
        models.note(line)

    def fits(field: str, key: str) -> bool:
        found = types.get(key, set()) - {type(None)}
        if key in ("step", "metadata.step") and "total_reward" not in keys:
            return False  # in a dataset, it is a step of an agent's episode
        if field in ("sample", "train_step"):  # or else it is a name, or a fraction of an epoch
            return found == {int}
        return bool(found if field in ("error", "truth") else found - {dict, list})

    keys: dict[str, str] = {}
    for field, key in without(source.columns, ["model"]).items():
        if not (present := [one for one in (key, f"metadata.{key}") if one in types]):
            raise InputError(f"--column {field}: no line of {source.path} has the key {key!r}")
        keys[_CHOSEN.get(field, field)] = present[0]
    for field, names in _CANDIDATES.items():
        for key in (*names, *(f"metadata.{name}" for name in names)):
            if fits(field, key):
                keys.setdefault(field, key)
    return keys, models


def _episode(line: dict[str, Any], keys: dict[str, str]) -> Episode:
    if packing.is_packed(line):
        raise ValueError("it is from an export, which must be in a file of its own")
    line, scripted = conversations.with_messages(line)
    fields: dict[str, Any] = {}
    values = _values(line)
    for field, key in keys.items():
        if (value := values.get(key)) not in (None, ""):
            fields[field] = identifier(value) if field in ("task", "group") else value
    if error := fields.pop("error", None):
        fields["error"] = str(error)
    if isinstance(components := line.get("reward_components"), dict):  # NeMo Gym's, unweighted
        fields["outcomes"] = {name: v for name, v in components.items() if is_number(v)}
    rest = without(line, ("messages", "system", *keys.values()))
    if isinstance(rest.get("metadata"), dict):
        rest = without(rest, ["metadata"]) | object_at(rest, "metadata")
    fields["metadata"] = rest
    if line["messages"] == [] and "task" in fields and "total_reward" in fields:
        return Episode(**fields)  # it was graded after it failed to start
    episode = conversations.chat_episode(line, fields, scripted)
    if "task" not in fields and not scripted:
        episode.task = _task_after_greeting(episode.messages) or episode.task
    return episode


def _task_after_greeting(messages: list[Message]) -> str | None:
    """If the assistant speaks first, its prompt is the same for every task."""
    roles = list(map(role_of, messages))
    if USER in roles and ASSISTANT in roles[: roles.index(USER)]:
        return f"prompt-{short_id(messages[: roles.index(USER) + 1])}"
    return None
