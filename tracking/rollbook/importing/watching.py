"""`import --watch`: looking at folders again and again, until their job ends or Ctrl-C."""

import logging
from collections.abc import Sequence
from contextlib import ExitStack, closing, suppress
from dataclasses import dataclass, field
from pathlib import Path
from time import monotonic, sleep

from rollbook.errors import InputError
from rollbook.formats import Format
from rollbook.formats.source import Source
from rollbook.importing.finding import Search
from rollbook.importing.following import Follower
from rollbook.importing.importer import Importer
from rollbook.importing.results import ImportResult
from rollbook.importing.staging import choose_columns, source_folders
from rollbook.publish.live import LivePublisher
from rollbook.publish.publisher import Publisher
from rollbook.text import one_line

POLL_S = 1.0
_PAUSE_FACTOR = 10  # so that looking at a large folder takes a small share of a core

log = logging.getLogger("rollbook")


@dataclass
class _Watched:
    source: Source
    follower: Follower
    seen: dict[str, tuple[int, int]] = field(default_factory=dict)
    """Each part's size and time at the last look."""
    taken: dict[str, tuple[int, int]] = field(default_factory=dict)

    def look(self, form: Format) -> bool:
        """Take the parts that have not changed since the last look. Returns whether all is done."""
        progress = form.load(form.parts)(self.source)
        before, self.seen = self.seen, {}
        for name, file in progress.parts.items():
            stat = file.stat()
            state = self.seen[name] = stat.st_size, stat.st_mtime_ns
            # A metrics file never rests, and is read again whenever it has grown.
            is_settled = before.get(name) == state or name in progress.logs
            if is_settled and self.taken.get(name) != state:
                self.taken[name] = state
                if self.follower.take(self.source, name, file) and name not in progress.logs:
                    log.info("Stored %s", one_line(name))
        return bool(progress.has_ended) and self.seen.items() <= self.taken.items()


def watch_folders(importer: Importer, paths: Sequence[Path]) -> ImportResult:
    for path in (path for path in paths if path.is_file() and path.name[0].isdigit()):
        raise InputError(f"--watch follows folders: give {path.parent}")
    log.info("Watching %s. Ctrl-C stops.", ", ".join(map(str, paths)))
    watched: list[_Watched] = []
    with ExitStack() as stack:
        publisher = stack.enter_context(Publisher(importer.home)) if importer.mlflow else None
        with suppress(KeyboardInterrupt), LivePublisher(importer.home, publisher) as live:
            while True:
                began = monotonic()
                with suppress(FileNotFoundError):  # it was replaced meanwhile: look again
                    ended = [
                        _watched(importer, source, form, watched, stack).look(form)
                        for source, form in _sources(importer, paths)
                    ]
                    # A folder of jobs may get another.
                    if ended and all(ended) and all(one.source.path in paths for one in watched):
                        break
                live.publish_soon([run.run_id for one in watched for run in one.follower.open_runs])
                sleep(max(POLL_S, min(_PAUSE_FACTOR * (monotonic() - began), 30 * POLL_S)))
        found = [run for one in watched for run in one.follower.finish(one.source)]
        if publisher and found:
            importer.publish(found, publisher)
    failures = [] if found else [f"no verl dump or Harbor trial appeared in {paths[0]}"]
    return ImportResult(found, failures, [], dry_run=False)


def _sources(importer: Importer, paths: Sequence[Path]) -> list[tuple[Source, Format]]:
    search = Search(importer.skip_bad, importer.home.path)  # whose failures are half-written files
    for path in paths:
        search.add(path)
    return [
        (source, form) for source, form in search.sources() if form.parts and _has_episodes(source)
    ]


def _has_episodes(source: Source) -> bool:
    """A metrics file alone waits for the dumps that it belongs to."""
    return source.path.is_dir()


def _watched(
    importer: Importer, source: Source, form: Format, watched: list[_Watched], stack: ExitStack
) -> _Watched:
    choose_columns(source, form, importer.columns)
    for one in watched:
        if set(source_folders(source)).intersection(source_folders(one.source)):
            source.warnings, one.source = one.source.warnings, source
            return one
    follower = Follower(importer, form, is_watching=True)
    stack.enter_context(closing(follower)).find_stored(source)
    watched.append(_Watched(source, follower))
    return watched[-1]
