"""The base of results that have an HTML report, and `Comparison`, which `compare` returns."""

import hashlib
import logging
import tempfile
from abc import ABC, abstractmethod
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

from rollbook.files.text import replacing
from rollbook.records.run import Run
from rollbook.reports.comparison_text import comparison_text
from rollbook.results.comparison import ComparisonResult
from rollbook.settings import Home, StrPath
from rollbook.store.database import Store
from rollbook.text import one_line, paragraphs

FOLDER = "reports"

log = logging.getLogger("rollbook")


class Report(NamedTuple):
    kind: str
    html: str
    runs: Sequence[Run]
    settings: object
    """Distinguishes it from other reports on the same runs."""

    @property
    def file_name(self) -> str:
        about = ascii([self.settings, *(run.run_id for run in self.runs)])
        return f"{self.kind}-{hashlib.sha256(about.encode()).hexdigest()[:8]}.html"


class Reportable(ABC):
    """A result that has a report."""

    home: Home

    def save_report(self, path: StrPath) -> None:
        """Write the report: one HTML file that works offline."""
        with Store(self.home) as store, replacing(Path(path), "--output") as file:
            file.write(self._report(store).html.encode())
            store.check_runs()  # before the file appears

    def publish_report(self) -> str | None:
        """Add the report to the MLflow artifacts of its runs, and return its path among them.

        If MLflow cannot be reached, that is a warning and the result is None.
        """
        from rollbook.publish.publisher import Publisher, PublishError
        from rollbook.publish.sync import sync

        with (
            Publisher(self.home) as publisher,
            Store(self.home, write=True) as store,
            tempfile.TemporaryDirectory(prefix="rollbook-") as folder,
        ):
            publisher.connect()
            report = self._report(store)
            file = Path(folder, report.file_name)
            file.write_bytes(report.html.encode())
            try:
                for run in report.runs:
                    current = sync(store, run, publisher)
                    publisher.attach(str(current.mlflow_run_id), file, FOLDER)
            except PublishError as error:
                log.warning("%s. The report is not published: try again later", error)
                return None
        return f"{FOLDER}/{file.name}"

    @abstractmethod
    def _report(self, store: Store) -> Report: ...


class Comparison(ComparisonResult, Reportable):
    """Candidates against a baseline. It prints as `rollbook compare` does."""

    home: Home
    """Where the runs are stored."""

    @property
    def text(self) -> str:
        return comparison_text(self)

    def __repr__(self) -> str:
        warnings = "\n".join(f"Warning: {one_line(warning)}" for warning in self.warnings)
        return paragraphs(self.text, warnings)

    def _report(self, store: Store) -> Report:
        from rollbook.reports.pages.saved import comparison_report

        runs = [run for side in (self.baseline, *self.candidates) for run in side.runs]
        settings = (self.metric, self.by) if self.by else self.metric
        return Report("compare", comparison_report(store, self), runs, settings)

    def _repr_html_(self) -> str:
        from rollbook.reports.pages.saved import comparison_html

        with Store(self.home) as store:
            return comparison_html(store, self)
