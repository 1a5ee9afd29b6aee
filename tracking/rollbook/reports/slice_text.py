"""Slices as text: a run's table, and what a reader must know about a split comparison."""

from collections.abc import Iterator, Sequence

from rollbook.analysis.comparison.slices import SliceComparison
from rollbook.analysis.slices import SliceSummary, Slicing
from rollbook.analysis.summary import UNSCORED_COUNT
from rollbook.text import Table, interval, number, one_line, table


def slice_name(value: str | None) -> str:
    return "(missing)" if value is None else one_line(value, 40) or "(empty)"


def slices_cells(slices: Sequence[SliceSummary]) -> Table:
    shown = {"mean_total_reward": "reward", "success_rate": "success"}
    names = [name for name in shown if any(one.summary.metrics[name] is not None for one in slices)]
    rows = [
        [
            slice_name(value),
            f"{summary.tasks:,}",
            *(f"{summary.count(name):,}" for name in ("episode_count", UNSCORED_COUNT)),
            *(
                cell
                for name in names
                for cell in (number(summary.metrics[name]), interval(summary.intervals.get(name)))
            ),
        ]
        for _, value, summary in slices
    ]
    header = [one_line(slices[0].by, 40), "tasks", "episodes", "unscored"]
    header += [cell for name in names for cell in (shown[name], "95% interval")]
    return header, rows, range(1, len(header))


def slices_text(slices: Sequence[SliceSummary]) -> str:
    has_single = any(one.summary.tasks == 1 for one in slices)
    note = "\nA slice with one task says next to nothing about other tasks." * has_single
    return table(*slices_cells(slices)) + note


def slicing_warnings(slicing: Slicing) -> Iterator[str]:
    if not slicing.is_of_tasks:
        yield (
            f"Episodes of one task differ in {slicing.by}, so each run's slice holds the episodes "
            "that happened to have that value, and a difference within a slice may come from that "
            "selection."
        )


def opposite_slices(name: str, slices: Sequence[SliceComparison]) -> Iterator[str]:
    """Points to a column along which the runs clearly move in opposite directions."""
    decided = [one for one in slices if one.verdict in ("better", "worse")]
    if len({one.verdict for one in decided}) == 2:
        ordered = sorted(decided, key=lambda one: one.result.difference or 0)
        first, second = (
            f"{one.verdict} on {slice_name(one.value)} "
            f"({number(one.result.difference, signed=True)})"
            for one in (ordered[-1], ordered[0])
        )
        yield f"{name} is {first} and {second}: --by {slices[0].by} shows each slice."
