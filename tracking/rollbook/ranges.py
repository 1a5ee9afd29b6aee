"""Whole numbers as the ranges that they form."""

from collections.abc import Iterable, Iterator
from itertools import groupby


def consecutive_ranges(numbers: Iterable[int]) -> Iterator[range]:
    """Each row of numbers that count up by one, in the order given."""
    for _, pairs in groupby(enumerate(numbers), key=lambda pair: pair[1] - pair[0]):
        row = [number for _, number in pairs]
        yield range(row[0], row[-1] + 1)
