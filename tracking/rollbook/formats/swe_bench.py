"""SWE-bench: an agent's trajectories, joined with the reports that say which patches work.

A trajectory has no reward. As in SWE-bench, an instance that was run and is not resolved gets 0.
"""

import os
import re
from collections import defaultdict
from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import lru_cache
from pathlib import Path
from typing import Any, NamedTuple

from rollbook.errors import InputError
from rollbook.files.text import uncompressed_name
from rollbook.formats.conversations import from_responses
from rollbook.formats.source import (
    ONE_MODEL,
    Preview,
    RunHeader,
    RunsAndEpisodes,
    Source,
    document,
    whole_objects,
)
from rollbook.formats.values import abridged, object_at, objects_at, only
from rollbook.records.episode import TOTAL_USAGE, Episode, Turn
from rollbook.records.message import ASSISTANT, TOOL, USER, Message, ToolCall, text_of
from rollbook.records.run import IMPORTED, Run
from rollbook.text import plural

_TESTS = ("FAIL_TO_PASS", "PASS_TO_PASS")
_ENDINGS = ("resolved", "infra_failure", "unresolved", "empty_patch", "error", "ambiguous_failure")
_REPORTS = ("run report", "instance report")
_KNOWN = (None, "mini-swe-agent-1", "mini-swe-agent-1.1")
_KEPT = ("role", "content", "reasoning_content", "tool_calls", "tool_call_id")
_COMMAND = re.compile(r"```(?:bash|mswea_bash_command)[ \t]*\n(.*?)\n```", re.DOTALL)
_RETURN_CODE = re.compile(r"<returncode>(-?\d+)</returncode>")


def read(source: Source) -> RunsAndEpisodes:
    files: dict[str | None, list[Path]] = {}
    for file in source.files:
        files.setdefault(_info(file).kind, []).append(file)

    def objects(kind: str) -> list[dict[str, Any]]:
        return list(source.convert(whole_objects(files.get(kind, ())), dict))

    grades: dict[str, dict[str, Any]] = {}
    for report in objects("run report"):
        grades |= _run_grades(report)
    for file in files.get("instance report", ()):
        for report in source.convert(whole_objects([file]), dict):
            [(name, own)] = ({file.parent.name: report} if "resolved" in report else report).items()
            grades[name] = _instance_grade(own) | grades.get(name, {})
    predictions = [item for own in objects("predictions") for item in own.items()]
    patches = {name: one.get("model_patch") for name, one in predictions}
    trajectories = {_info(file).instance: file for file in files.get("trajectory", ())}

    model = next(filter(None, map(_model_of, source.files)), None)
    _check_one_model(source, map(_model_of, files.get("trajectory", ())))
    _check_one_model(source, (one.get("model_name_or_path") for _, one in predictions))
    label = model.rpartition("/")[2].rpartition("__")[2] if model else source.name
    yield RunHeader(Run(label=label, kind=IMPORTED, env="swe-bench", policy=model))
    ungraded = 0
    for name in sorted({*grades, *patches, *trajectories}):
        fields: dict[str, Any] = {"task": name, "metadata": {}} | grades.get(name, {})
        if grades and name not in grades and name in patches and not patches[name]:
            fields |= {"total_reward": 0.0, "success": False}  # an empty patch gets no report
        ungraded += "total_reward" not in fields
        if name not in trajectories:
            patch = patches.get(name)
            yield Episode(**fields, turns=[Turn(completion=patch)] if patch else [])
            continue
        trajectory = whole_objects([trajectories[name]])
        for own in source.convert(trajectory, lambda one: _trajectory_fields(one, source)):
            yield Episode(**own | fields | {"metadata": fields["metadata"] | own["metadata"]})
    if ungraded:
        source.warn(
            f"{source.path}: no SWE-bench report grades {plural(ungraded, 'instance')}, so they "
            "have no reward. Import their report with them, from a folder that holds both"
        )


def _check_one_model(source: Source, models: Iterable[Any]) -> None:
    """A report grades each instance once, and does not say whose patch that was."""
    if source.columns.get("model", ONE_MODEL) != ONE_MODEL:
        raise InputError(f"--column model: {source.path} takes only {ONE_MODEL}")
    if len(names := sorted(set(map(str, filter(None, models))))) > 1 and not source.columns:
        raise InputError(
            f"{source.path} has the work of several models ({abridged(names, 3)}): give each a "
            f"folder of its own, or give --column model={ONE_MODEL} if they are one model"
        )


def _run_grades(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """The fields of each submitted instance. One that is in no list of results was never run."""
    grades: dict[str, dict[str, Any]] = {name: {} for name in report.get("submitted_ids") or ()}
    for ending in reversed(_ENDINGS):
        for name in report.get(f"{ending}_ids") or ():
            is_resolved, reason = (
                ending == "resolved",
                object_at(report, "failure_reasons").get(name),
            )
            grades[name] = {"total_reward": float(is_resolved), "success": is_resolved}
            grades[name]["metadata"] = {"result": ending}
            if reason:
                grades[name]["metadata"]["failure_reason"] = reason
            if ending == "infra_failure":
                grades[name] |= {"status": "error", "error": str(reason or ending)}
    return grades


def _instance_grade(report: dict[str, Any]) -> dict[str, Any]:
    outcomes = {"patch_applied": report.get("patch_successfully_applied")}
    for name in _TESTS:
        tests = object_at(object_at(report, "tests_status"), name)
        passed, failed = (len(tests.get(key) or ()) for key in ("success", "failure"))
        outcomes[name.lower()] = passed / (passed + failed) if passed + failed else None
    is_resolved = report["resolved"] is True
    return {"total_reward": float(is_resolved), "success": is_resolved, "outcomes": outcomes}


def detect(preview: Preview) -> bool:
    return _kind(preview.document) is not None


class _FileInfo(NamedTuple):
    kind: str | None
    model: str | None
    instance: str


def _info(file: Path) -> _FileInfo:
    return _read_info(file, file.stat().st_mtime_ns)


def _model_of(file: Path) -> str | None:
    return _info(file).model


def group(files: list[Path]) -> list[tuple[Path, list[Path]]]:
    """Join each report to the nearest trajectories of its model, or to any that lie below it."""
    by_folder: dict[tuple[str | None, Path], list[Path]] = defaultdict(list)
    for file in sorted(files):
        kind = _info(file).kind
        is_in_own_folder = kind == "instance report" or file.parent.name == _info(file).instance
        folder = file.parent.parent if is_in_own_folder else file.parent
        folder = file if kind == "run report" else folder
        by_folder[kind if kind in _REPORTS else None, folder].append(file)
    found = {folder: own for (kind, folder), own in by_folder.items() if kind is None}
    for wanted in _REPORTS:
        reports = {folder: own for (kind, folder), own in by_folder.items() if kind == wanted}
        fits = sorted(
            (
                (fit, report, folder)
                for report, own in reports.items()
                for folder, others in found.items()
                if (fit := _fit(report, folder, others))
            ),
            reverse=True,
        )
        taken: set[Path] = set()
        for fit, report, folder in fits:
            is_tied = sum(f == fit and (r == report or t == folder) for f, r, t in fits) > 1
            if not (is_tied or {report, folder} & taken):
                taken |= {report, folder}
                found[folder] += reports.pop(report)
        found |= reports
    return list(found.items())


def _fit(report: Path, folder: Path, others: list[Path]) -> tuple[bool, int] | None:
    """How well a report fits a folder's files: whether it names their model, and how near it is."""
    names = {model.replace("/", "__") for model in map(_model_of, others) if model}
    is_named = any(report.name == name or report.name.startswith(f"{name}.") for name in names)
    place = report.absolute()
    home = next((one.parent for one in (place, *place.parents) if one.name == "logs"), place.parent)
    if not (is_named or folder.absolute().is_relative_to(home)):
        return None
    return is_named, len(Path(os.path.commonpath([place, folder.absolute()])).parts)


@lru_cache(maxsize=10_000)
def _read_info(file: Path, _modified_at: int) -> _FileInfo:
    members = document(file).members
    kind, model = _kind(members), None
    name = uncompressed_name(file).removesuffix(".json")
    with suppress(KeyError, TypeError):
        if kind == "trajectory":
            model = members["info"]["config"]["model"]["model_name"]
        elif kind == "predictions":
            model = next(iter(members.values()))["model_name_or_path"]
        elif kind == "run report":
            model = name.rpartition(".")[0]
    instance = members.get("instance_id") or name.removesuffix(".traj")
    return _FileInfo(kind, model if isinstance(model, str) else None, str(instance))


def _kind(members: dict[str, Any]) -> str | None:
    first = next(iter(members.values()), None)
    inner = first if isinstance(first, dict) else {}
    is_mini = str(members.get("trajectory_format")).startswith("mini-swe-agent")
    if is_mini or "mini_version" in inner or {"trajectory", "history", "info"} <= members.keys():
        return "trajectory"
    if "resolved_ids" in members:
        return "run report"
    if "patch_successfully_applied" in members or "patch_successfully_applied" in inner:
        return "instance report"
    return "predictions" if {"model_patch", "instance_id"} <= inner.keys() else None


def _trajectory_fields(trajectory: dict[str, Any], source: Source) -> dict[str, Any]:
    if (version := trajectory.get("trajectory_format")) not in _KNOWN:
        source.warn(
            f"{source.path} has the unknown version {version!r:.40}: it is read as {_KNOWN[-1]}, "
            "and anything newer in it is left out"
        )
    info = object_at(trajectory, "info")
    stats, ending = object_at(info, "model_stats"), info.get("exit_status") or "unfinished"
    messages = list((_swe_agent if "history" in trajectory else _mini)(trajectory))
    usage = {
        "cost": stats.get("instance_cost") or None,  # 0 means that the model has no known price
        "input_tokens": stats.get("tokens_sent"),
        "output_tokens": stats.get("tokens_received"),
    }
    metadata = only(info, ("submission", "model_stats", "mini_version", "swe_agent_version"))
    metadata |= {"exit_status": ending, TOTAL_USAGE: usage}
    status = "ok" if str(ending).lower() == "submitted" else "truncated"
    return {"messages": messages, "status": status, "metadata": metadata}


def _mini(trajectory: dict[str, Any]) -> Iterator[Message]:
    is_waiting = False
    for item in objects_at(trajectory, "messages"):
        extra = object_at(item, "extra")
        response = extra["response"] if isinstance(extra.get("response"), dict) else {}
        if "role" not in item:  # a Responses model's whole response, or a result for it
            response = item if "call_id" not in item else {}
            items = objects_at(item, "output") if response else [item]
            item = next(iter(from_responses(items)), {"role": ASSISTANT})
        message, choices = only(item, _KEPT), objects_at(response, "choices")
        facts = {"usage": response.get("usage"), "cost": extra.get("cost") or None}
        facts["finish_reason"] = choices[0].get("finish_reason") if choices else None
        if message["role"] == ASSISTANT:
            commands = _COMMAND.findall(text_of(message.get("content")))
            if is_waiting := len(commands) == 1 and not message.get("tool_calls"):
                message["tool_calls"] = [ToolCall(None, "bash", {"command": commands[0]}).as_dict()]
            yield message | facts
            continue
        if choices:  # a reply that could not be parsed is kept only here
            yield {
                "role": ASSISTANT,
                "content": object_at(choices[0], "message").get("content"),
            } | facts
        code = _RETURN_CODE.search(text_of(message.get("content"))[:2000])
        if message["role"] == TOOL or (message["role"] == USER and is_waiting and code):
            status = extra.get("returncode", code and int(code[1]))
            message |= {"role": TOOL, "is_error": None if status is None else status != 0}
        is_waiting = False
        yield message


def _swe_agent(trajectory: dict[str, Any]) -> Iterator[Message]:
    """With function calling the history has the calls. Otherwise each step's action is one."""
    history = [item for item in objects_at(trajectory, "history") if not item.get("is_demo")]
    has_calls = any(item.get("tool_calls") for item in history)
    for item in history:
        if item.get("role") == ASSISTANT and not has_calls:
            break
        message = only(item, ("role", "content"))
        message |= {key: item[key] for key in ("tool_calls", "thinking_blocks") if item.get(key)}
        if item.get("role") == TOOL and item.get("tool_call_ids"):
            message["tool_call_id"] = item["tool_call_ids"][0]
        yield message
    if has_calls:
        return
    for step in objects_at(trajectory, "trajectory"):
        action = str(step.get("action") or "").strip()
        reply = {"role": ASSISTANT, "content": step.get("response") or step.get("thought")}
        if action:
            call = ToolCall(None, action.split()[0], {"command": action})
            reply["tool_calls"] = [call.as_dict()]
        yield reply
        yield {"role": TOOL if action else USER, "content": step.get("observation")}
