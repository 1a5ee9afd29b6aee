"""lm-evaluation-harness: a run for each task or group that was asked for."""

import re
from collections import defaultdict
from collections.abc import Iterator
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.files.json_files import read_records
from rollbook.files.text import uncompressed_name
from rollbook.formats.conversations import as_messages, turns_after
from rollbook.formats.source import (
    Draft,
    Parts,
    Preview,
    Source,
    document,
    whole_object,
)
from rollbook.formats.values import (
    identifier,
    is_number,
    number_or_none,
    object_at,
    only,
    parse_json,
    timestamp,
    without,
)
from rollbook.records.episode import TASK_CHECKSUM, Episode
from rollbook.records.message import ASSISTANT, USER
from rollbook.records.run import IMPORTED, Metric, Run

_STAMP = re.compile(r"_?(\d{4}-\d\d-\d\dT[\d.-]*\d)")
_FIXED = {"doc_id", "doc", "target", "arguments", "resps", "filtered_resps", "filter", "metrics"}
_FIXED |= {"doc_hash", "prompt_hash", "target_hash"}
_SETTINGS = ("model", "model_args", "limit", "gen_kwargs", "random_seed", "fewshot_seed")
_NO_FILTER = "none"


def detect(preview: Preview) -> bool:
    is_results = {"results", "configs", "n-shot"} <= preview.document.keys()
    return is_results or {"doc_id", "resps"} <= preview.record.keys()


def group(files: list[Path]) -> list[tuple[Path, list[Path]]]:
    """A folder holds many runs, whose files share a time stamp. Naming one file gives them all."""
    found: dict[tuple[Path, str], list[Path]] = {}
    for file in files:
        stamp = _STAMP.search(file.name)
        if (key := (file.parent, stamp[1] if stamp else file.name)) not in found:
            siblings = file.parent.glob(f"*_{key[1]}.json*") if stamp else ()
            found[key] = sorted({file, *siblings}, key=lambda one: (not _is_results(one), one))
    return [(own[0], own) for own in found.values()]


def read(source: Source) -> Parts:
    results = whole_object(source.path) if _is_results(source.path) else {}
    samples = {_task_name(file): file for file in source.files[bool(results) :]}
    scores, members = object_at(results, "results"), object_at(results, "group_subtasks")
    within = {task for tasks in members.values() for task in tasks}
    for top in dict.fromkeys(name for name in (*scores, *samples) if name not in within):
        leaves = list(dict.fromkeys(_leaves(top, members, set())))
        draft = _draft(source, results, top)
        draft.metrics = [
            Metric(f"lm_eval/{task}/{name.replace(',', '/')}", value, 0)
            for task in dict.fromkeys([top, *leaves])
            for name, value in object_at(scores, task).items()
            if is_number(value)
        ]
        yield draft
        if missing := [task for task in leaves if task not in samples]:
            source.warn(
                f"{source.path} has no samples of {', '.join(missing[:3])}"
                f"{f' and {len(missing) - 3} more' * (len(missing) > 3)}, so only their figures "
                "are imported: run lm-eval with --log_samples for episodes"
            )
        for task in (task for task in leaves if task in samples):
            yield from _episodes(
                source, samples[task], results, draft if leaves == [task] else None
            )


def _draft(source: Source, results: dict[str, Any], task: str) -> Draft:
    model = results.get("model_name") or None
    params = only(object_at(results, "config"), _SETTINGS) | only(results, ["lm_eval_version"])
    params["num_fewshot"] = object_at(results, "n-shot").get(task)
    version = object_at(results, "versions").get(task)
    run = Run(label=model or source.name, kind=IMPORTED, env=task, policy=model, params=params)
    run.env_version = None if version is None else str(version)
    return Draft(run, timestamp(results.get("date")), key=task, identity=task)


def _episodes(
    source: Source, file: Path, results: dict[str, Any], draft: Draft | None
) -> Iterator[Episode]:
    """A document has a line for each filter, far apart in the file, so it is read twice."""
    task = _task_name(file)
    config = object_at(object_at(results, "configs"), task)
    filters = [one.get("name") for one in config.get("filter_list") or ()]
    outcomes: dict[Any, dict[str, Any]] = defaultdict(dict)
    lines: dict[Any, int] = defaultdict(int)

    def note(line: dict[str, Any]) -> None:
        doc = identifier(line["doc_id"])
        at, lines[doc] = lines[doc], lines[doc] + 1
        name = line.get("filter") or (filters[at] if at < len(filters) else str(at or _NO_FILTER))
        for metric in line.get("metrics") or without(line, _FIXED):
            outcomes[doc][metric if name == _NO_FILTER else f"{metric}/{name}"] = _value(
                line.get(metric)
            )

    for _ in source.convert(read_records(file), note):
        pass
    reward = _reward_name(source, task, outcomes)
    is_flag = all(own.get(reward or "") in (0, 1, None) for own in outcomes.values())
    stated = object_at(object_at(results, "n-samples"), task).get("effective")
    if isinstance(stated, int) and len(lines) < stated:
        source.warn(
            f"{file} has {len(lines):,} of the {stated:,} documents that were evaluated: it was "
            "trimmed, and its means are of those alone"
        )
    elif draft and reward:
        key = reward.replace("/", ",") if "/" in reward else f"{reward},{_NO_FILTER}"
        draft.claims["mean_total_reward"] = object_at(object_at(results, "results"), task).get(key)
    if draft:
        higher, names = (
            object_at(object_at(results, "higher_is_better"), task),
            next(iter(outcomes.values()), ()),
        )
        lower = [name for name in names if higher.get(name.partition("/")[0]) is False]
        draft.run.env_traits.lower_is_better = lower

    def episode(line: dict[str, Any]) -> Episode:
        doc = identifier(line["doc_id"])
        return _episode(line, task, outcomes.pop(doc), reward, is_flag)

    firsts = (
        (place, line)
        for place, line in read_records(file)
        if isinstance(line, dict) and isinstance(line.get("doc_id"), int | float | str)
        if identifier(line["doc_id"]) in outcomes
    )
    yield from source.convert(firsts, episode)


def _value(given: Any) -> Any:
    return number_or_none(given) if isinstance(given, str) else given


def _episode(
    line: dict[str, Any], task: str, values: dict[str, Any], reward: str | None, is_flag: bool
) -> Episode:
    numbers = {name: v for name, v in values.items() if isinstance(v, int | float)}
    value = numbers.get(reward or "")
    doc = line.get("doc") if isinstance(line.get("doc"), dict) else {"doc": line.get("doc")}
    metadata = (doc or {}) | without(values, numbers) | {"subtask": task}
    metadata |= only(line, ["filtered_resps"]) | {TASK_CHECKSUM: line.get("doc_hash")}
    return Episode(
        task=f"{task}/{identifier(line['doc_id'])}",
        total_reward=value,
        success=bool(value) if is_flag and value is not None else None,
        outcomes={name: float(one) for name, one in numbers.items()},
        truth=line.get("target"),
        metadata=metadata,
        **_exchange(line),
    )


def _exchange(line: dict[str, Any]) -> dict[str, Any]:
    requests = [_in_order(one) for one in _in_order(line.get("arguments") or [])]
    if not requests:
        return {}
    answers = [one[0] for one in line["resps"]]
    is_choice = isinstance(answers[0], list) and len(requests[0]) > 1
    # In multiple choice nothing is generated, so the likeliest option stands for the answer.
    at = max(range(len(answers)), key=lambda n: float(answers[n][0])) if is_choice else 0
    prompt, completion = requests[at][0], str(requests[at][1] if is_choice else answers[0])
    if not isinstance(answers[0], str | list) or requests[at][1:] == []:  # a perplexity
        return {"turns": [{"prompt": str(prompt)}]}
    if isinstance(prompt, list):  # a chat API's messages, as one JSON text
        prompt = parse_json(prompt[0]) if isinstance(prompt[0], str) else prompt
    if isinstance(prompt, str):
        return {"turns": [{"prompt": prompt, "completion": completion}]}
    asked = as_messages(prompt, USER)
    return turns_after(len(asked), [*asked, {"role": ASSISTANT, "content": completion}])


def _in_order(given: Any) -> list[Any]:
    """A list, which newer files write as an object with the keys `arg_0`, `arg_1` and so on."""
    if not isinstance(given, dict):
        return list(given)
    return [given[key] for key in sorted(given, key=lambda key: (len(key), key))]


def _reward_name(source: Source, task: str, outcomes: dict[Any, dict[str, Any]]) -> str | None:
    values = (item for own in outcomes.values() for item in own.items())
    names = list(dict.fromkeys(name for name, value in values if isinstance(value, int | float)))
    if chosen := source.columns.get("reward"):
        if (chosen := chosen.replace(",", "/").removesuffix(f"/{_NO_FILTER}")) not in names:
            raise InputError(f"--column reward: {task} has {', '.join(names)}, not {chosen!r}")
        return chosen
    if not names:
        source.warn(f"{task} has no metric that is one number a document, so it has no reward")
    elif len(names) > 1:
        others = " or ".join(names[1:])
        source.warn(
            f"{source.path}: the reward is {names[0]}; --column reward=NAME chooses {others}"
        )
    return names[0] if names else None


def _leaves(name: str, members: dict[str, Any], seen: set[str]) -> Iterator[str]:
    if name not in seen:
        seen.add(name)
        below = members.get(name) or ()
        yield from (
            (leaf for one in below for leaf in _leaves(one, members, seen)) if below else [name]
        )


def _task_name(file: Path) -> str:
    stem = Path(uncompressed_name(file)).stem
    return _STAMP.sub("", stem).removeprefix("samples_")


def _is_results(file: Path) -> bool:
    if file.name.startswith(("results_", "samples_")):
        return file.name.startswith("results_")
    return "results" in document(file).members
