"""verl: its rollout dumps become a training, and each validation dump a checkpoint.

Nothing in a dump says which of the two it is, or which training it belongs to. The folders do.
"""

import os
import re
from collections import Counter, defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import numpy as np

from rollbook.analysis.estimates import mean
from rollbook.analysis.metric_names import REWARD
from rollbook.errors import InputError
from rollbook.files.json_files import read_records
from rollbook.formats.conversations import tagged_reply, tagged_results, turns_after
from rollbook.formats.logs import with_standard_names
from rollbook.formats.source import (
    SOURCE_PART,
    Preview,
    Progress,
    RunHeader,
    RunsAndEpisodes,
    Source,
    disagrees,
    readable,
)
from rollbook.formats.values import (
    flag,
    identifier,
    integer,
    is_number,
    number,
    object_at,
    short_id,
    without,
)
from rollbook.records.episode import Episode
from rollbook.records.message import ASSISTANT, USER, Message
from rollbook.records.run import (
    CHECKPOINT,
    INFERRED_SUCCESS,
    TRAIN_SPLIT,
    TRAINING,
    Metric,
    Run,
    SuccessRule,
)

_METRICS, _SCORE = "metrics", "critic/score/mean"
_ACCURACY = "acc"
_VALIDATION = re.compile(r"(?<![a-z])(val|valid|validation|eval|test)s?(?![a-z])")
_GENERIC = re.compile(
    r"((val|valid|validation|eval|test|train|training|rollout|data|dump|log|dir|generation)s?[_-]?)+"
)
_FIXED = ("input", "output", "score", "step", "gts", "reward", "uid")
_UID = re.compile(r"(.+)_(\d+)_(\d+)")
# With ChatML, the roles survive as bare lines when the special tokens are removed.
_ROLE = re.compile(r"(?:^|\n)(system|user|assistant)\n")
_RESULTS = re.compile(
    r"\n?user\n(<tool_response>.*?</tool_response>)\n?(?:assistant\n|$)", re.DOTALL
)
_FLAGS = {"True": True, "False": False}  # the older trainer writes NumPy's as text
_LARGEST_GROUP = 64


def detect(preview: Preview) -> bool:
    record = preview.record
    is_log = record.keys() == {"step", "data"} and isinstance(record["data"], dict)
    return is_log or _is_dump(record)


def parts(source: Source) -> Progress:
    """verl writes a dump in place, so one that does not end in a newline is still growing."""

    def is_whole(file: Path) -> bool:
        with file.open("rb") as opened:
            opened.seek(max(file.stat().st_size - 1, 0))
            return opened.read() == b"\n"

    found = {name: file for name, _, file in _files(source) if is_whole(file)}
    return Progress(found, logs=[name for name in found if name.startswith(_METRICS)])


def read(source: Source) -> RunsAndEpisodes:
    files = _files(source)
    training = RunHeader(Run(label=source.name, kind=TRAINING))
    yield training

    def wanted(kind: str) -> Iterator[tuple[str, int, Path]]:
        return (one for one in files if one[0].startswith(kind) and source.wants(one[0]))

    means: dict[int, float | None] = {}
    for name, step, file in wanted("train/"):
        episodes = _read_dump(source, name, file, step)
        _infer_success(episodes, [training.run], source)
        if (reward := _mean([one.total_reward for one in episodes])) is not None:
            training.metrics.append(Metric(REWARD, reward, step))
        means[step] = _mean([one.total_reward for one in episodes if one.turns[-1].completion])
        yield from episodes
    dumped = {step for name, step, _ in files if name.startswith("train/")}
    for _, _, file in wanted(_METRICS):
        logged = _logged(source, file, means)
        training.metrics += [m for m in logged if m.name != REWARD or m.step not in dumped]
    for name, step, file in wanted("validation/"):
        episodes = _read_dump(source, name, file, None)
        run = Run(label=source.name, kind=CHECKPOINT, checkpoint_step=step)
        _infer_success(episodes, [training.run, run], source)
        yield RunHeader(run, parent=training)
        yield from episodes


def _infer_success(episodes: list[Episode], runs: list[Run], source: Source) -> None:
    """Take `acc` as the success while it is only ever 0 or 1.

    After any other value the runs' rule is `none`, and the import removes the earlier flags.
    """
    values = [episode.outcomes.get(_ACCURACY) for episode in episodes]
    if "success" in source.columns or not source.infers_success or set(values) <= {None}:
        return
    source.infers_success = all(value in (0, 1, None) for value in values)
    for run in runs:
        run.params["success"] = str(SuccessRule(_ACCURACY if source.infers_success else None))
        run.provenance[INFERRED_SUCCESS] = True
    if source.infers_success:
        for episode, value in zip(episodes, values, strict=True):
            episode.success = None if value is None else bool(value)


def _files(source: Source) -> list[tuple[str, int, Path]]:
    """The part's name, the step and the path of each file, in the order of the steps."""
    found = []
    for file in source.files:
        if (step := _dump_step(file)) is None:
            found.append((f"{_METRICS}/{file.name}", 0, file))
            continue
        chosen = source.columns.get("split")
        is_held_out = chosen != "train" if chosen else _is_validation(file)
        found.append((f"{'validation' if is_held_out else 'train'}/{step}", step, file))
    return sorted(found, key=lambda one: one[1])


def _logged(source: Source, file: Path, means: dict[int, float | None]) -> list[Metric]:
    def metrics(line: dict[str, Any]) -> list[Metric]:
        step = integer(line["step"], "step")
        values = {name: float(v) for name, v in object_at(line, "data").items() if is_number(v)}
        return [Metric(name, value, step) for name, value in with_standard_names(values).items()]

    lines = source.convert(read_records(file), metrics)
    logged = list({(one.name, one.step): one for own in lines for one in own}.values())
    wrong = [m for m in logged if m.name == _SCORE and disagrees(m.value, means.get(m.step or 0))]
    if wrong:
        source.warn(
            f"{file}: at step {wrong[0].step}, {_SCORE} is {wrong[0].value:.6g} and the dump's "
            f"mean is {means[wrong[0].step or 0]:.6g}. A reward function that returns its own "
            "'score' leaves a length penalty out of the dump; or else the files are of different "
            "trainings"
        )
    return logged


def _mean(values: list[float | None]) -> float | None:
    return mean(np.array(values, dtype=np.float64))


def _is_dump(record: dict[str, Any]) -> bool:
    return {"input", "output", "score", "step"} <= record.keys() and isinstance(
        record["input"], str
    )


def _dump_step(file: Path) -> int | None:
    """The step of a dump, or None for a metrics file."""
    if numbered := re.fullmatch(r"(\d{1,18})\.jsonl", file.name):
        return int(numbered[1])
    first = _first_line(file)
    return int(first["step"]) if _is_dump(first) else None


def _is_validation(file: Path) -> bool:
    """Only validation has a step 0, and a `reward` beside its `score`."""
    folder = file.absolute().parent
    name = folder.name.lower()
    if (folder / "0.jsonl").exists() or (_VALIDATION.search(name) and _GENERIC.fullmatch(name)):
        return True
    # A training's reward function may return a key of that name too.
    is_rollouts = "rollout" in name or "train" in name
    return not is_rollouts and ("reward" in _first_line(file) or bool(_VALIDATION.search(name)))


def group(files: list[Path]) -> list[tuple[Path, list[Path]]]:
    """Each folder of rollouts takes the validations and the metrics file that are nearest to it."""
    by_kind: dict[str, dict[Path, list[Path]]] = defaultdict(lambda: defaultdict(list))
    for file in sorted(files):
        if _dump_step(file) is None:
            by_kind["metrics"][file].append(file)
        else:
            kind = "validation" if _is_validation(file) else "train"
            by_kind[kind][file.parent if file.name[0].isdigit() else file].append(file)
    trainings = by_kind["train"]
    for kind in ("validation", "metrics"):
        others = list(trainings)
        for place, own in by_kind[kind].items():
            nearest = _nearest(place, others)
            if nearest and _nearest(nearest, list(by_kind[kind])) == place:
                trainings[nearest] += own
            else:
                trainings[place] = own
    return [(_naming_path(folder), own) for folder, own in trainings.items()]


def _nearest(place: Path, others: list[Path]) -> Path | None:
    """The path that shares the most names with `place`, as `rollouts/a` does with `val/a`.

    None if two tie.
    """

    def words(path: Path) -> set[str]:
        return {part.removesuffix(".jsonl") for part in path.resolve().parts}

    scores = [len(words(place) & words(other)) for other in others]
    is_clear = scores and scores.count(max(scores)) == 1
    return others[scores.index(max(scores))] if is_clear else None


def _naming_path(folder: Path) -> Path:
    """The path that names a training: not a folder such as `rollouts`, but the one above it."""
    is_generic = _GENERIC.fullmatch(folder.resolve().name.lower())
    return Path(os.path.normpath(folder / "..")) if is_generic else folder


def _first_line(file: Path) -> dict[str, Any]:
    return next(readable(read_records(file)), {})


def _read_dump(source: Source, part: str, file: Path, step: int | None) -> list[Episode]:
    """The episodes of one dump. `step` is None for a validation, which has no groups."""
    origin = [part, source.hash_part(file)]
    episodes: dict[object, Episode] = {}
    # A validation dump's `reward` is verl's own. In a training's it is only a key that was logged.
    key = "reward" if step is None else "score"
    for uid, episode in source.convert(read_records(file), lambda row: _episode(source, row, key)):
        if uid and uid[1].startswith("pad"):  # V1 fills a batch with dummy rows
            continue
        episode.metadata[SOURCE_PART] = origin
        if uid and step is not None and episode.group is None:
            episode.group = uid[1]
        if earlier := uid and episodes.get((uid[1], uid[2])):  # a piece of an agent's episode
            episode.turns, episode.task = earlier.turns + episode.turns, earlier.task
        episodes[(uid[1], uid[2]) if uid else len(episodes)] = episode
    found = list(episodes.values())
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


def _episode(
    source: Source, line: dict[str, Any], reward_key: str
) -> tuple[re.Match[str] | None, Episode]:
    for field, key in source.columns.items():
        if field != "split" and key not in line:
            raise InputError(f"--column {field}: {source.path} has {', '.join(line)}, not {key!r}")
    chosen = {field: line[key] for field, key in source.columns.items() if field != "split"}
    reward = chosen.get("reward", line.get(reward_key, line["score"]))
    extras = {
        k: _FLAGS.get(v, v) if isinstance(v, str) else v for k, v in without(line, _FIXED).items()
    }
    if line.get("reward", line["score"]) != line["score"]:
        # Whichever of the two was not the reward, such as the score before a length penalty.
        other = "score" if reward_key == "reward" else "reward"
        extras[f"raw_{other}"] = line[other]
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
