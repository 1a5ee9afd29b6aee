"""What episodes used: tokens, money and tool calls, and how often a turn or a call failed."""

from typing import NamedTuple

import numpy as np

from rollbook.analysis import estimates
from rollbook.analysis.estimates import Estimate
from rollbook.records.frame import Flags, Floats, Frame, Integers

COST, TOOL_CALLS, CUTOFF_RATE = "cost", "tool_calls", "length_cutoff_rate"
TOOL_ERROR_RATE = "tool_error_rate"


class Usage(NamedTuple):
    name: str
    values: Floats
    """One for each episode. NaN if it is unknown, or the episode is unscored."""
    trials: Floats | None = None
    """For a rate: how many turns or calls each value is a share of."""

    @property
    def metric(self) -> str:
        return f"mean_{self.name}" if self.trials is None else self.name

    @property
    def is_recorded(self) -> bool:
        """A run without tools has no tool metrics, although it is known to have made 0 calls."""
        return bool(np.any(self.values > 0 if self.name == TOOL_CALLS else ~np.isnan(self.values)))

    def count_unknown(self, unscored: Flags) -> int:
        """An episode with no calls has no share of them, and yet nothing is unknown."""
        has_trials = True if self.trials is None else self.trials != 0
        return int(np.sum(np.isnan(self.values) & has_trials & ~unscored))

    def estimate(self, tasks: Integers) -> Estimate:
        if self.trials is None:
            return estimates.mean_estimate(self.values, tasks)
        return estimates.rate_estimate(self.values, tasks, self.trials)


def usages(columns: Frame) -> dict[str, Usage]:
    def rate(name: str, hits: Floats, trials: Floats) -> Usage:
        return Usage(name, hits / np.where(trials > 0, trials, np.nan), trials)

    # Many logs mark only the results that are errors. Leaving out the rest would give 100%.
    tool_errors = columns.tool_errors
    if not np.isnan(tool_errors).all():
        tool_errors = np.nan_to_num(tool_errors)
    found = [
        Usage("input_tokens", columns.input_tokens),
        Usage("output_tokens", columns.output_tokens),
        Usage(COST, np.where(columns.unscored, np.nan, columns.cost)),
        rate(CUTOFF_RATE, columns.length_cutoffs, columns.finish_reasons),
        Usage(TOOL_CALLS, columns.tool_calls),
        rate(TOOL_ERROR_RATE, tool_errors, columns.tool_calls),
    ]
    return {usage.name: usage for usage in found}
