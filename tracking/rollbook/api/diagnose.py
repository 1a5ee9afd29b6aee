"""`diagnose`: what went wrong in a training, and what to try. It only reads the store."""

import math

from rollbook.analysis.diagnosis import Diagnosis
from rollbook.reports.diagnosis_text import diagnosis_text, overview_text
from rollbook.results.diagnosis import diagnose_run
from rollbook.results.training import Training
from rollbook.runs.results import RunResult, locate_runs, resolve_runs
from rollbook.settings import StrPath
from rollbook.store.database import Store


class DiagnosisResult(Diagnosis):
    """A diagnosis, which prints as `rollbook diagnose` does."""

    def __repr__(self) -> str:
        return diagnosis_text(self)


def diagnose(run: str | RunResult, *, home: StrPath | None = None) -> DiagnosisResult:
    """Tell what changed in a training, when, why, and what to try.

    The run is a training with rollouts, a log of metrics alone, or a series of checkpoints. It
    may still be running.
    """
    place, references = locate_runs([run], home)
    with Store(place) as store:
        [found], warnings = resolve_runs(store, references)
        result = Training(store, found, max_scanned=math.inf).diagnosis
    return DiagnosisResult(**vars(result.model_copy(update={"warnings": tuple(warnings)})))


def overview(training: RunResult) -> str:
    """Its curves and problems, for `show`. No text is read, so that it is quick."""
    with Store(training.home) as store:
        return overview_text(diagnose_run(store, training.run, None))
