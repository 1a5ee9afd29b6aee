"""Whole numbers as the ranges that they form."""

from collections.abc import Iterable, Iterator
from itertools import groupby

Span = tuple[int, int]
"""A start and a stop, as of a slice."""


def consecutive_ranges(numbers: Iterable[int]) -> Iterator[range]:
    """Each row of numbers that count up by one, in the order given."""
    for _, pairs in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        row = [number for _, number in pairs]
        yield range(row[0], row[-1] + 1)


def merge_spans(spans: Iterable[Span]) -> list[Span]:
    """The same numbers in the same order, in as few spans as possible."""
    merged: list[Span] = []
    for start, stop in spans:
        if merged and merged[-1][1] == start:
            merged[-1] = merged[-1][0], stop
        elif start < stop:
            merged.append((start, stop))
    return merged


def slice_spans(spans: Iterable[Span], first: int, last: int) -> Iterator[Span]:
    """The slice `[first:last]` of the numbers that the spans stand for."""
    for start, stop in spans:
        length = stop - start
        if first < length and last > 0:
            yield start + max(first, 0), start + min(last, length)
        first, last = first - length, last - length
