"""The `--seeds` notation."""

import operator
import re
from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from itertools import islice

from rollbook.errors import InputError
from rollbook.ranges import consecutive_ranges
from rollbook.records.episode import MAX_INTEGER

MAX_SEEDS = 10_000_000
_ITEM = re.compile(r"\+?([0-9]{1,30})(?:\s*-\s*([0-9]{1,30}))?")
_FIX = "give non-negative integers or ranges, as in 0-99,200"


def parse_seeds(seeds: str | int | Iterable[int]) -> list[int]:
    """Read text such as `0-99, 200`, or validate integers."""
    try:
        given = _expand(seeds) if isinstance(seeds, str) else seeds
        numbers = given if isinstance(given, Iterable) else [given]
        parsed = [operator.index(seed) for seed in islice(numbers, MAX_SEEDS + 1)]
    except TypeError as error:
        raise InputError(f"--seeds: {error}; {_FIX}") from error
    if not parsed:
        raise InputError(f"--seeds names no seed: {_FIX}")
    if len(parsed) > MAX_SEEDS:
        raise InputError(f"--seeds names more than {MAX_SEEDS:,} seeds: split the run")
    if min(parsed) < 0 or max(parsed) > MAX_INTEGER:
        raise InputError(f"a seed must lie between 0 and {MAX_INTEGER}: change --seeds or --seed")
    return parsed


def _expand(text: str) -> Iterator[int]:
    for item in filter(None, map(str.strip, text.split(","))):
        match = _ITEM.fullmatch(item)
        if match is None:
            raise InputError(f"--seeds: {item!r} is not a seed; {_FIX}")
        first, last = int(match[1]), int(match[2] or match[1])
        if last < first:
            raise InputError(f"--seeds: {item!r} runs backwards; write {last}-{first}")
        yield from range(first, last + 1)


def format_seeds(seeds: Sequence[int]) -> str:
    """The text that `parse_seeds` reads back as the same list, with consecutive seeds as ranges."""
    items: list[str] = []
    for span in consecutive_ranges(seeds):
        items += [f"{span[0]}-{span[-1]}"] if len(span) > 3 else map(str, span)
    return ",".join(items)


def number_samples(seeds: Iterable[int], samples: int) -> Iterator[tuple[int, int]]:
    """Each seed with its sample numbers. A repeated seed continues its count."""
    seen: Counter[int] = Counter()
    for seed in seeds:
        yield from ((seed, seen[seed] + sample) for sample in range(samples))
        seen[seed] += samples
