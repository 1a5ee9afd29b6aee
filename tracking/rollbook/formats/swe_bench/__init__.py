"""SWE-bench: an agent's trajectories, joined with the reports that say which patches work.

A trajectory has no reward. As in SWE-bench, every submitted instance that is not resolved counts
as 0, whatever went wrong.
"""

from pathlib import Path
from typing import Any

from rollbook.formats.shared.source import Draft, Parts, Source, whole_objects
from rollbook.formats.shared.values import object_at
from rollbook.formats.swe_bench.files import detect as detect
from rollbook.formats.swe_bench.files import group as group
from rollbook.formats.swe_bench.files import instance_id, kind_of, model_of
from rollbook.formats.swe_bench.trajectories import trajectory_fields
from rollbook.records.episode import Episode, Turn
from rollbook.records.run import IMPORTED, Run
from rollbook.text import plural

_TESTS = ("FAIL_TO_PASS", "PASS_TO_PASS")
_ENDINGS = ("resolved", "unresolved", "empty_patch", "error", "infra_failure", "ambiguous_failure")


def read(source: Source) -> Parts:
    files: dict[str | None, list[Path]] = {}
    for file in source.files:
        files.setdefault(kind_of(file), []).append(file)

    def objects(kind: str) -> list[dict[str, Any]]:
        return list(source.convert(whole_objects(files.get(kind, ())), dict))

    grades: dict[str, dict[str, Any]] = {}
    for report in objects("run report"):
        grades |= _run_grades(report)
    for file in files.get("instance report", ()):
        for report in source.convert(whole_objects([file]), dict):
            [(name, own)] = ({file.parent.name: report} if "resolved" in report else report).items()
            grades[name] = _instance_grade(own) | grades.get(name, {})
    patches = {k: v.get("model_patch") for own in objects("predictions") for k, v in own.items()}
    trajectories = {instance_id(file): file for file in files.get("trajectory", ())}

    model = next(filter(None, map(model_of, source.files)), None)
    if len(models := set(map(model_of, trajectories.values())) - {None}) > 1:
        source.warn(f"{source.path} has trajectories of {len(models)} models, merged into one run")
    label = model.rpartition("/")[2].rpartition("__")[2] if model else source.name
    yield Draft(Run(label=label, kind=IMPORTED, env="swe-bench", policy=model))
    for name in sorted({*grades, *patches, *trajectories}):
        fields: dict[str, Any] = {"task": name, "metadata": {}} | grades.get(name, {})
        if grades and name not in grades and name in patches and not patches[name]:
            fields |= {"total_reward": 0.0, "success": False}  # an empty patch gets no report
        if name not in trajectories:
            patch = patches.get(name)
            yield Episode(**fields, turns=[Turn(completion=patch)] if patch else [])
            continue
        for own in source.convert(
            whole_objects([trajectories[name]]), lambda one: trajectory_fields(one, source)
        ):
            yield Episode(**fields | own | {"metadata": fields["metadata"] | own["metadata"]})
    if ungraded := [
        n for n in {*patches, *trajectories} - grades.keys() if not grades or patches.get(n, True)
    ]:
        source.warn(
            f"{source.path}: no SWE-bench report grades {plural(len(ungraded), 'instance')}, so "
            "they have no reward. Import the report with them, from a folder that holds both"
        )


def _run_grades(report: dict[str, Any]) -> dict[str, dict[str, Any]]:
    """Of the submitted instances: `total_instances` is the whole dataset, even for a slice."""
    endings = {name: kind for kind in _ENDINGS[::-1] for name in report.get(f"{kind}_ids") or ()}
    grades: dict[str, dict[str, Any]] = {}
    for name in report.get("submitted_ids") or endings:
        is_resolved = endings.get(name) == "resolved"
        grades[name] = {"total_reward": float(is_resolved), "success": is_resolved}
        grades[name]["metadata"] = {"result": endings.get(name, "incomplete")}
    return grades


def _instance_grade(report: dict[str, Any]) -> dict[str, Any]:
    outcomes = {"patch_applied": report.get("patch_successfully_applied")}
    for name in _TESTS:
        tests = object_at(object_at(report, "tests_status"), name)
        passed, failed = (len(tests.get(key) or ()) for key in ("success", "failure"))
        outcomes[name.lower()] = passed / (passed + failed) if passed + failed else None
    is_resolved = report["resolved"] is True
    return {"total_reward": float(is_resolved), "success": is_resolved, "outcomes": outcomes}
