"""The files of the evidence folder: how each is made, or why it cannot be."""

import io
import json
from collections.abc import Callable, Iterable, Iterator
from functools import partial
from pathlib import Path
from typing import TYPE_CHECKING, Literal, NamedTuple

from tracking.analysis.quantities import Played
from tracking.analysis.training import Training
from tracking.errors import InputError, first_line, writing_to
from tracking.files import replacing
from tracking.reports.collector_file import collector_record
from tracking.reports.evidence import tables
from tracking.reports.evidence.metrics import before_after_metrics
from tracking.reports.strict_json import strict_json
from tracking.store.episodes import iter_episodes

if TYPE_CHECKING:
    from tracking.reports.evidence.pictures import Draw

Parts = Literal["all", "tables", "curves"]
Recipe = Callable[[], Iterable[bytes]] | str
"""What gives a file's bytes, or why there are none."""

REPORT = "report.html"
_OPTION = "--output-dir"
_NO_LOG = "the run has no logged update"
_NO_ROLLOUTS = "the run has no training rollouts"
_NO_EVALUATION = "no checkpoint has been evaluated"
_NO_PAIR = "it takes the episodes of two checkpoints"


class Written(NamedTuple):
    files: list[Path]
    left_out: dict[str, str]
    """Why each file that the run's data cannot give is missing."""
    failed: dict[str, str]
    """What went wrong with each of the others."""


def write_folder(training: Training, folder: Path, parts: Parts) -> Written:
    """A file that is not made is removed, since an older one would pass for this run's."""
    makers = {"tables": [_tables], "curves": [_curves], "all": [_tables, _curves, _ends]}
    if parts not in makers:
        raise InputError(f"parts is {parts!r}: use {', '.join(makers)}")
    recipes = {name: recipe for maker in makers[parts] for name, recipe in maker(training)}
    left_out = {name: recipe for name, recipe in recipes.items() if isinstance(recipe, str)}
    if parts == "all":
        recipes[REPORT] = partial(_report, training, left_out)
    written = Written([], left_out, {})
    with writing_to(folder, _OPTION):
        folder.mkdir(parents=True, exist_ok=True)
    for name, recipe in recipes.items():
        path = folder / name
        if not isinstance(recipe, str):
            try:
                with replacing(path, _OPTION) as file:
                    file.writelines(recipe())
                written.files.append(path)
                continue
            except InputError:
                raise
            except Exception as error:  # one picture must not cost the other files
                written.failed[name] = first_line(error)
        with writing_to(path, _OPTION):
            if path.is_file():
                path.unlink(missing_ok=True)
    return written


def _tables(training: Training) -> Iterator[tuple[str, Recipe]]:
    for name, make, rows, lack in (
        ("training_log", tables.training_log, training.log, _NO_LOG),
        ("reward_components", tables.reward_components, training.components.rows, _NO_ROLLOUTS),
        ("checkpoint_evals", tables.checkpoint_evals, training.evaluations.rows, _NO_EVALUATION),
    ):
        yield f"{name}.csv", partial(map, make, [training]) if rows else lack


def _curves(training: Training) -> Iterator[tuple[str, Recipe]]:
    from tracking.reports.evidence import pictures  # Matplotlib, which the tables do without

    for name, draw, lack in (
        ("training_curve", pictures.training_curve(training), _NO_LOG),
        ("reward_components", pictures.reward_components(training), _NO_ROLLOUTS),
        ("checkpoint_progression", pictures.checkpoint_progression(training), _NO_EVALUATION),
    ):
        yield f"{name}.png", partial(_png, draw) if draw else lack


def _ends(training: Training) -> Iterator[tuple[str, Recipe]]:
    from tracking.reports.evidence import pictures
    from tracking.reports.evidence.samples import sample_trajectories

    ends, checkpoints = training.before_after, training.checkpoints
    first = [played for played in checkpoints[:1] if ends or not played.run.checkpoint_step]
    last = [played for played in checkpoints[-1:] if played not in first]
    for name, found, when in (("pre", first, "before"), ("post", last, "after")):
        lack = f"no checkpoint {when} training has episodes"
        yield f"{name}_eval.jsonl", partial(_lines, training, found[0]) if found else lack
    names = (
        *("before_after_metrics.json", "before_after_summary.png"),
        *("reward_distribution.png", "sample_trajectories.md"),
    )
    if ends is None:
        yield from ((name, _NO_PAIR) for name in names)
        return
    summary = pictures.before_after_summary(training, ends)
    spread = pictures.reward_distribution(training, ends)
    recipes: tuple[Recipe, ...] = (
        lambda: [strict_json(before_after_metrics(training, ends), indent=2).encode(), b"\n"],
        partial(_png, summary) if summary else "the checkpoints have no figure to show",
        partial(_png, spread) if spread else "the checkpoints have no rewards to show",
        (lambda: [sample_trajectories(training, ends)])
        if ends.candidate.tasks
        else "no task has a reward both before and after",
    )
    yield from zip(names, recipes, strict=True)


def _lines(training: Training, played: Played) -> Iterator[bytes]:
    for _, episode in iter_episodes(training.store, played.run.run_id):
        yield json.dumps(collector_record(episode)).encode() + b"\n"


def _png(draw: "Draw") -> list[bytes]:
    picture = io.BytesIO()
    draw().savefig(picture, format="png", dpi=200, metadata={"Software": None})
    return [picture.getvalue()]


def _report(training: Training, left_out: dict[str, str]) -> list[bytes]:
    from tracking.reports.html.evidence_report import evidence_report

    return [evidence_report(training, left_out).encode()]
