"""How long to wait before trying a model server again."""

import random
import time
from collections.abc import Mapping
from contextlib import suppress
from email.utils import parsedate_to_datetime

RETRIES = 5
FIRST_PAUSE_S = 0.5
LONGEST_PAUSE_S = 16.0
RATE_LIMIT_WAIT_S = 120.0
"""Limits are per minute, and the other workers may use up the next minute's requests too."""

# Not the global generator, which an environment or a trainer may have seeded.
_jitter = random.SystemRandom()


class Backoff:
    """Exponential backoff for one call. A rate limit is retried for a length of time, and any
    other failure a number of times."""

    def __init__(self) -> None:
        self._pause = FIRST_PAUSE_S
        self._failures = 0
        self._rate_limited_s = 0.0

    def next_pause(self, is_rate_limit: bool, at_least: float) -> float | None:
        """Seconds to wait, or None to give up."""
        pause = max(at_least, self._pause * _jitter.uniform(0.75, 1))
        self._pause = min(2 * self._pause, LONGEST_PAUSE_S)
        if not is_rate_limit:
            self._failures += 1
            return pause if self._failures <= RETRIES else None
        if self._rate_limited_s >= RATE_LIMIT_WAIT_S:
            return None
        self._rate_limited_s += pause
        return pause


def retry_after(headers: Mapping[str, str]) -> float:
    """The seconds that a response asks for, or 0."""
    for name, unit in (("retry-after-ms", 0.001), ("retry-after", 1)):
        with suppress(KeyError, ValueError):
            return max(0.0, float(headers[name]) * unit)
    with suppress(KeyError, ValueError, OverflowError):
        return max(0.0, parsedate_to_datetime(headers["retry-after"]).timestamp() - time.time())
    return 0.0
