"""The phrases that the checks' sentences share."""

import numpy as np

from rollbook.analysis.audit.pool import Outcome, Pool, Series
from rollbook.text import plural

NO_TERMS = "No episode has reward terms: record each step's `terms`."


def amount(value: float) -> str:
    return f"{round(value, 9) + 0.0:.3g}" if abs(value) < 100 else f"{value:,.6g}"


def scope(pool: Pool, cell_count: int) -> str:
    return f"within {plural(cell_count, pool.within)}" if pool.within else "across tasks"


def sides(outcome: Outcome) -> tuple[str, str]:
    """What to call the worse episodes and the better ones."""
    if outcome.name == "success":
        return "failed", "successful"
    return "lower-scoring", "higher-scoring"


def title(series: Series) -> str:
    return repr(series.name) + (f" (split {series.split!r})" if series.split else "")


def no_contrast(pool: Pool) -> str:
    """Why better episodes cannot be compared with worse ones."""
    if np.isnan(pool.success).all() and np.isnan(pool.score).all():
        return "No episode has an outcome: record `success` or `score`."
    subject = f"No {pool.within} has episodes that" if pool.within else "No two episodes"
    return f"{subject} differ in success or score: add --samples, or a run of another policy."


def too_few(what: str) -> str:
    return f"Too few {what} to tell: add --samples, or a run of another policy."
