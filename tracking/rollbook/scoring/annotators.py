"""What gives an episode an annotation: a pattern, a user's function or a reward function."""

import hashlib
import inspect
import math
import re
from collections.abc import Callable, Iterator, Sequence
from functools import partial
from typing import Any, ClassVar, NamedTuple

from rollbook.errors import InputError, RollbookError
from rollbook.records.annotation import Source
from rollbook.records.episode import Episode
from rollbook.records.values import plain
from rollbook.rollout.concurrency import (
    NeedsMainThread,
    call_without_alarms,
    is_async,
    main_thread_caller,
    resolve,
)
from rollbook.rollout.fingerprint import code_hash, fingerprint
from rollbook.rollout.user_code import (
    load_callable,
    normalize_reference,
    qualified_name,
    source_hash,
)
from rollbook.store.database import Store
from rollbook.store.encoding import unescape
from rollbook.store.episodes import load_episodes
from rollbook.store.own_text import SEPARATOR, OwnText, read_own_texts

_EXCERPT = 200
WAITING_WORKERS = 16
"""The default for a function that may mostly wait."""

Group = Sequence[tuple[int, Any]]
"""Episodes, as the annotator reads them, each after its id."""


class Mark(NamedTuple):
    result: bool | float | str | None
    explanation: str | None = None


class Annotator:
    """A subclass gives `mark`, or else `mark_groups`."""

    source: ClassVar[Source]
    scorer: str
    """Stored with each annotation. A pass skips the episodes that have one from the same scorer."""
    workers: int = 1
    is_costly: ClassVar[bool] = False
    """Then each annotation is stored before its worker goes on."""

    def read(self, store: Store, ids: Sequence[int]) -> Iterator[tuple[int, Any]]:
        """Each id with what `mark` is given: the episode, unless a part of it will do."""
        return load_episodes(store, ids)

    def mark(self, episode_id: int, episode: Any, /) -> Mark:
        """An `InputError` stops the pass. Any other exception costs only this episode's mark."""
        raise NotImplementedError

    def worker_count(self) -> int:
        """How many episodes to mark at once, which may change during a pass."""
        return self.workers

    def groups(self, ids: Sequence[int]) -> Sequence[Sequence[int]]:
        """The sets of episodes that must be marked together, to mark these."""
        return [[one] for one in ids]

    def batch_size(self) -> int:
        """How many groups `mark_groups` should get at once."""
        return 1

    def mark_groups(self, groups: Sequence[Group]) -> Sequence[Mark | Exception]:
        return [self.mark(*one) for group in groups for one in group]

    def close(self) -> None:
        """Cancel any call in progress, and release resources."""


class RegexAnnotator(Annotator):
    source = "regex"

    def __init__(self, pattern: str | re.Pattern[str]) -> None:
        try:
            self._pattern = re.compile(pattern)
        except (re.error, OverflowError, RecursionError, TypeError) as error:
            raise InputError(
                f"--regex {pattern!r:.100} is not a valid pattern ({error}): put a backslash "
                "before any of ( ) [ ] . * + ? that stands for itself"
            ) from None
        flags = self._pattern.flags & ~re.UNICODE
        self.scorer = pattern if isinstance(pattern, str) else f"{pattern.pattern} (flags {flags})"

    def read(self, store: Store, ids: Sequence[int]) -> Iterator[tuple[int, OwnText | None]]:
        return zip(ids, read_own_texts(store, ids, with_examples=False), strict=True)

    def mark(self, episode_id: int, output: OwnText | None) -> Mark:
        if output is None:
            return Mark(None, "The episode has no text by the model.")
        texts = map(unescape, output.text.split(SEPARATOR))
        match = next(filter(None, map(self._pattern.search, texts)), None)
        return Mark(bool(match), match[0][:_EXCERPT] if match else None)


class FunctionAnnotator(Annotator):
    source = "function"

    def __init__(
        self, function: str | Callable[[Episode], Any], workers: int | None = None
    ) -> None:
        is_named = isinstance(function, str)
        self._function: Callable[[Episode], Any] = (
            load_callable(function, "--function") if isinstance(function, str) else function
        )
        name = normalize_reference(str(function)) if is_named else qualified_name(function)
        try:
            inspect.signature(self._function).bind(None)
        except (TypeError, ValueError):
            raise InputError(f"--function {name} must take one argument, the episode") from None
        self.scorer = scorer_name(name, self._function)
        self.workers = workers or (WAITING_WORKERS if is_async(self._function) else 1)

    def mark(self, episode_id: int, episode: Episode) -> Mark:
        call = partial(self._function, episode)
        try:
            result = call_without_alarms(call)
        except NeedsMainThread:
            if not (on_main_thread := main_thread_caller()):
                raise InputError("--function sets an alarm: run it from the main thread") from None
            result = on_main_thread(call)
        result = plain(resolve(result))
        if not isinstance(result, str | int | float | None):
            raise RollbookError(f"it returned {result!r:.60}: return a flag, a number or text")
        return Mark(None if isinstance(result, float) and not math.isfinite(result) else result)


def scorer_name(name: str | None, function: Callable[..., Any]) -> str:
    """It changes with the function, its helpers and their constants, so no old result is reused."""
    code = code_hash(function, with_constants=True)
    # Rollbook's own rewards change with an upgrade.
    code = code or f"{source_hash(function)} {fingerprint(function)}"
    return f"{name or qualified_name(function)} {hashlib.sha256(code.encode()).hexdigest()[:16]}"
