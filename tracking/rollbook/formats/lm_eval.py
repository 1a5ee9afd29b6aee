"""lm-evaluation-harness: a run for each task or group that was asked for."""

import re
from collections import defaultdict
from collections.abc import Generator, Iterator
from pathlib import Path
from typing import Any

from rollbook.errors import InputError
from rollbook.files.json_files import read_records
from rollbook.files.text import uncompressed_name
from rollbook.formats.conversations import ModelCall, as_messages, episode_fields
from rollbook.formats.source import (
    Preview,
    RunHeader,
    RunsAndEpisodes,
    Source,
    document,
    whole_object,
)
from rollbook.formats.values import (
    abridged,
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


def read(source: Source) -> RunsAndEpisodes:
    results = whole_object(source.path) if _is_results(source.path) else {}
    samples = {_task_name(file): file for file in source.files[bool(results) :]}
    scores, members = object_at(results, "results"), object_at(results, "group_subtasks")
    within = {task for tasks in members.values() for task in tasks}
    for top in dict.fromkeys(name for name in (*scores, *samples) if name not in within):
        leaves = list(dict.fromkeys(_leaves(top, members, set())))
        header = _header(source, results, top)
        header.metrics = [
            Metric(f"lm_eval/{task}/{name.replace(',', '/')}", value, 0)
            for task in dict.fromkeys([top, *leaves])
            for name, value in object_at(scores, task).items()
            if is_number(value)
        ]
        yield header
        if missing := [task for task in leaves if task not in samples]:
            source.warn(
                f"{source.path} has no samples of {abridged(missing, 3)}, so only their metrics "
                "are imported: run lm-eval with --log_samples for episodes"
            )
        rewards: set[str | None] = set()
        is_whole = not missing
        for task in (task for task in leaves if task in samples):
            reward, is_trimmed = yield from _episodes(source, samples[task], results, header.run)
            rewards.add(reward)
            is_whole &= not is_trimmed
        if None in rewards and len(rewards) > 1 and "reward" not in source.columns:
            raise InputError(
                f"{source.path}: only some tasks of {top} have exactly one metric. List one for "
                "each task, as in --column 'reward=acc_norm exact_match'"
            )
        if rewards == {None} and is_whole:
            for key, value in object_at(scores, top).items():
                header.reported_metrics[f"mean_{_outcome_name(key)}"] = value
        if len(rewards) == 1 and (reward := rewards.pop()) and is_whole:
            key = ",".join(reward.rsplit("/", 1)) if "/" in reward else f"{reward},{_NO_FILTER}"
            header.reported_metrics["mean_total_reward"] = object_at(scores, top).get(key)


def _header(source: Source, results: dict[str, Any], task: str) -> RunHeader:
    model = results.get("model_name") or None
    params = only(object_at(results, "config"), _SETTINGS) | only(results, ["lm_eval_version"])
    params["num_fewshot"] = object_at(results, "n-shot").get(task)
    version = object_at(results, "versions").get(task)
    run = Run(label=model or source.name, kind=IMPORTED, env=task, policy=model, params=params)
    run.env_version = None if version is None else str(version)
    return RunHeader(run, timestamp(results.get("date")), key=task)


def _episodes(
    source: Source, file: Path, results: dict[str, Any], run: Run
) -> Generator[Episode, None, tuple[str | None, bool]]:
    """Yield a task's episodes, and return their reward's name and whether some are missing.

    A document has a line for each filter, far apart in the file, so the file is read twice.
    """
    task = _task_name(file)
    config = object_at(object_at(results, "configs"), task)
    filters = [one.get("name") for one in config.get("filter_list") or ()]
    outcomes: dict[Any, dict[str, Any]] = defaultdict(dict)
    answers: dict[Any, dict[str, Any]] = defaultdict(dict)

    def note(line: dict[str, Any]) -> None:
        doc = identifier(line["doc_id"])
        at = len(answers[doc])
        name = line.get("filter") or (filters[at] if at < len(filters) else str(at or _NO_FILTER))
        answers[doc][name] = line.get("filtered_resps")
        for metric in line.get("metrics") or without(line, _FIXED):
            key, value = metric if name == _NO_FILTER else f"{metric}/{name}", line.get(metric)
            outcomes[doc][key] = number_or_none(value) if isinstance(value, str) else value

    for _ in source.convert(read_records(file), note):
        pass
    reward = _reward_name(source, task, outcomes)
    is_flag = all(own.get(reward or "") in (0, 1, None) for own in outcomes.values())
    stated = object_at(object_at(results, "n-samples"), task).get("effective")
    if is_trimmed := isinstance(stated, int) and len(answers) < stated:
        source.warn(
            f"{file} has {len(answers):,} of the {stated:,} documents that were evaluated: it was "
            "trimmed, and its means are of those alone"
        )
    higher = object_at(object_at(results, "higher_is_better"), task)
    names = next(iter(outcomes.values()), ())
    lower = {name for name in names if higher.get(name.partition("/")[0]) is False}
    run.env_traits.lower_is_better = sorted({*run.env_traits.lower_is_better, *lower})

    def episode(line: dict[str, Any]) -> Episode:
        doc = identifier(line["doc_id"])
        made = _episode(line, task, outcomes.pop(doc), reward, is_flag)
        if len(answers[doc]) > 1:
            made.metadata["filtered_resps_by_filter"] = answers[doc]
        return made

    firsts = (
        (place, line)
        for place, line in read_records(file)
        if isinstance(line, dict) and isinstance(line.get("doc_id"), int | float | str)
        if identifier(line["doc_id"]) in outcomes
    )
    yield from source.convert(firsts, episode)
    return reward, is_trimmed


def _episode(
    line: dict[str, Any], task: str, values: dict[str, Any], reward: str | None, is_flag: bool
) -> Episode:
    numbers = {name: v for name, v in values.items() if isinstance(v, int | float)}
    value = numbers.get(reward or "")
    doc = line.get("doc") if isinstance(line.get("doc"), dict) else {"doc": line.get("doc")}
    metadata = (doc or {}) | without(values, numbers) | {"subtask": task}
    metadata |= only(line, ["filtered_resps"]) | {TASK_CHECKSUM: line.get("doc_hash")}
    requests = [_in_order(one) for one in _in_order(line.get("arguments") or [])]
    if len(requests) > 1 and all(len(one) > 1 and isinstance(one[1], str) for one in requests):
        metadata["continuations"] = [one[1] for one in requests]  # the options that were scored
    return Episode(
        task=f"{task}/{identifier(line['doc_id'])}",
        total_reward=value,
        success=bool(value) if is_flag and value is not None else None,
        outcomes={name: float(one) for name, one in numbers.items()},
        truth=line.get("target"),
        metadata=metadata,
        **(_turns(requests, line["resps"]) if requests else {}),
    )


def _turns(requests: list[list[Any]], responses: list[Any]) -> dict[str, Any]:
    """A turn for each response. With `repeats`, a request has several, and one score for all."""
    first = responses[0][0]
    if not isinstance(first, str | list) or len(requests[0]) < 2:  # a perplexity
        return {"turns": [{"prompt": str(requests[0][0])}]}
    if isinstance(first, list):  # nothing is generated, so the likeliest option is the answer
        best = max(range(len(responses)), key=lambda at: float(responses[at][0][0]))
        pairs = [(requests[best][0], str(requests[best][1]))]
    else:
        both = zip(requests, responses, strict=False)
        pairs = [(request[0], str(text)) for request, texts in both for text in texts]
    if all(isinstance(prompt, str) for prompt, _ in pairs):
        return {"turns": [{"prompt": prompt, "completion": text} for prompt, text in pairs]}
    calls = []
    for prompt, text in pairs:  # a chat API's messages, as a list of one JSON text
        given = parse_json(prompt[0]) if isinstance(prompt[0], str) else prompt
        calls.append(ModelCall(as_messages(given, USER), {"role": ASSISTANT, "content": text}, {}))
    return episode_fields(calls, ())


def _in_order(given: Any) -> list[Any]:
    """A list, which newer files write as an object with the keys `arg_0`, `arg_1` and so on."""
    if not isinstance(given, dict):
        return list(given)
    return [given[key] for key in sorted(given, key=lambda key: (len(key), key))]


def _reward_name(source: Source, task: str, outcomes: dict[Any, dict[str, Any]]) -> str | None:
    values = (item for own in outcomes.values() for item in own.items())
    names = list(dict.fromkeys(name for name, value in values if isinstance(value, int | float)))
    if (chosen := source.columns.get("reward")) and names:
        # Several names, since a file's tasks may have no metric in common.
        spelt = map(_outcome_name, chosen.split())
        if not (found := [name for name in (chosen, *spelt) if name in names]):
            raise InputError(
                f"--column reward: {task} has {', '.join(names)}, not {chosen!r}. For tasks with "
                "different metrics, list one for each, as in 'reward=acc_norm exact_match'"
            )
        return found[0]
    if not names:
        source.warn(f"{task} has no metric that is one number a document, so it has no reward")
    elif len(names) > 1:
        source.warn(
            f"{source.path} has the metrics {', '.join(names)}. Each is an outcome, and none is "
            "the reward: give one to compare's --metric, or import with --column reward=NAME"
        )
    return names[0] if len(names) == 1 else None


def _outcome_name(key: str) -> str:
    return key.replace(",", "/").removesuffix(f"/{_NO_FILTER}")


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
