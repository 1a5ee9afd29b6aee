"""One of verl's dumps as episodes: the rollouts of one step."""

import re
from collections import Counter
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.files.json_files import read_records
from rollbook.formats.hashing import part_hash, short_id
from rollbook.formats.shared.conversations import turns_after
from rollbook.formats.shared.shapes import tagged_reply, tagged_results
from rollbook.formats.shared.source import SOURCE_PART, Source
from rollbook.formats.shared.values import flag, identifier, number, without
from rollbook.records.episode import Episode
from rollbook.records.message import ASSISTANT, USER, Message
from rollbook.records.run import TRAIN_SPLIT

_FIXED = ("input", "output", "score", "step", "gts", "reward", "uid", "request_id")
_UID = re.compile(r"(.+)_(\d+)_(\d+)")
# With ChatML, the roles survive as bare lines when the special tokens are removed.
_ROLE = re.compile(r"(?:^|\n)(system|user|assistant)\n")
_RESULTS = re.compile(
    r"\n?user\n(<tool_response>.*?</tool_response>)\n?(?:assistant\n|$)", re.DOTALL
)
_FLAGS = {"True": True, "False": False}  # the older trainer writes NumPy's as text
_LARGEST_GROUP = 64


def read_dump(source: Source, part: str, file: Path, step: int | None) -> list[Episode]:
    """`step` is None for a validation, which has no groups."""
    origin = [part, part_hash(file)]
    episodes: dict[object, Episode] = {}
    for uid, episode in source.convert(read_records(file), lambda line: _episode(source, line)):
        if uid and uid[1].startswith("pad"):  # V1 fills a batch with dummy rows
            continue
        episode.metadata[SOURCE_PART] = origin
        if uid and step is not None and episode.group is None:
            episode.group = uid[1]
        if earlier := uid and episodes.get((uid[1], uid[2])):  # a piece of an agent's episode
            episode.turns, episode.task = earlier.turns + episode.turns, earlier.task
        episodes[(uid[1], uid[2]) if uid else len(episodes)] = episode
    found = list(episodes.values())
    if "success" not in source.columns:
        _set_success(found)
    sizes = Counter(episode.task for episode in found)
    is_one_text = len(sizes) == 1 and len(found) > _LARGEST_GROUP
    if is_one_text and "task" not in source.columns:
        source.warn(
            f"{file.parent}: all rollouts of a step have one prompt, as when only images differ, "
            "so tasks are unknown. Have the reward function return an id, and give --column "
            "task=KEY"
        )
    for episode in found if step is not None else ():
        episode.train_step, episode.split = step, TRAIN_SPLIT
        if episode.group is None and not is_one_text:  # a group's rows need not be adjacent
            episode.group = f"{step}-{episode.task}"
    return found


def _episode(source: Source, line: dict[str, Any]) -> tuple[re.Match[str] | None, Episode]:
    for field, key in source.columns.items():
        if field != "split" and key not in line:
            raise InputError(f"--column {field}: {source.path} has {', '.join(line)}, not {key!r}")
    chosen = {field: line[key] for field, key in source.columns.items() if field != "split"}
    reward = chosen.get("reward", line["reward"] if "reward" in line else line["score"])
    extras = {
        k: _FLAGS.get(v, v) if isinstance(v, str) else v for k, v in without(line, _FIXED).items()
    }
    if line.get("reward", line["score"]) != line["score"]:
        extras["raw_score"] = line["score"]  # before a length penalty
    outcomes = {k: v for k, v in extras.items() if isinstance(v, int | float)}
    outcomes = without(outcomes, [source.columns.get("task", ""), source.columns.get("group", "")])
    episode = Episode(
        task=identifier(chosen.get("task", f"prompt-{short_id(line['input'], line.get('gts'))}")),
        group=identifier(chosen.get("group")),
        total_reward=number(reward, "the reward"),
        success=flag(chosen.get("success"), "success"),
        outcomes={k: v if isinstance(v, bool) else float(v) for k, v in outcomes.items()},
        truth=line.get("gts"),
        metadata=without(extras, outcomes),
        **_conversation(str(line["input"]), str(line["output"])),
    )
    return _UID.fullmatch(str(line.get("uid"))), episode


def _set_success(episodes: list[Episode]) -> None:
    values = [episode.outcomes.get("acc") for episode in episodes]
    if all(value in (0, 1, None) for value in values):
        for episode, value in zip(episodes, values, strict=True):
            episode.success = None if value is None else bool(value)


def _conversation(prompt: str, output: str) -> dict[str, Any]:
    """Splitting the text is a guess, so the first turn keeps the prompt exactly as it was."""
    opening, *pieces = _ROLE.split(prompt)
    if opening or pieces[-2:-1] != [ASSISTANT]:
        asked: list[Message] = [{"role": USER, "content": prompt}]
    else:
        pairs = zip(pieces[:-2:2], pieces[1:-2:2], strict=True)
        asked = [{"role": role, "content": text} for role, text in pairs]
    if "<tool_call>" not in output:
        return {"turns": [{"messages": asked, "prompt": prompt, "completion": output}]}
    written: list[Message] = []
    for index, text in enumerate(_RESULTS.split(output)):
        if index % 2:
            written += tagged_results(USER, text)
        elif text or not written:
            written.append(tagged_reply(text))
    fields = turns_after(len(asked), asked + written)
    fields["turns"][0].prompt = prompt
    return fields
