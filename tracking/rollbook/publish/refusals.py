"""What a server's refusals mean: wait and try again, do without a feature, or lack a permission."""

import re
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from functools import partial
from typing import Any, TypeVar

from rollbook.publish.watchdog import Watchdog

T = TypeVar("T")
_PAUSES_S = (1, 2, 4, 8, 16, 32)  # a rate limit usually lasts a minute
_RATE_LIMITED = re.compile(
    r"too many 429|(code|status):? 429|REQUEST_LIMIT_EXCEEDED", re.IGNORECASE
)
_FORBIDDEN = re.compile(r"(code|status):? 403|PERMISSION_DENIED|Permission denied$")
_MISSING = re.compile(
    r"(code|status):? (404|405|501)|ENDPOINT_NOT_FOUND|NOT_IMPLEMENTED|not supported"
)


def with_retry(watchdog: Watchdog, call: Callable[..., T], *args: Any, **options: Any) -> T:
    """MLflow's own retries are off, since they would also wait minutes for a dead server."""
    for pause in _PAUSES_S:
        try:
            return call(*args, **options)
        except Exception as error:
            if not _RATE_LIMITED.search(_described(error)):
                raise
        with watchdog.paused():
            time.sleep(pause)
    return call(*args, **options)


class RetryingClient:
    """An `MlflowClient` whose every call is made `with_retry`."""

    def __init__(self, client: Any, watchdog: Watchdog) -> None:
        self._client, self._watchdog = client, watchdog

    def __getattr__(self, name: str) -> Any:
        found = getattr(self._client, name)
        return partial(with_retry, self._watchdog, found) if callable(found) else found


@contextmanager
def if_supported() -> Iterator[None]:
    """For traces and logged models, which older servers and some stores lack."""
    try:
        yield
    except NotImplementedError:
        pass
    except Exception as error:
        if not _MISSING.search(_described(error)):
            raise


def is_forbidden(error: Exception) -> bool:
    return not isinstance(error, OSError) and bool(_FORBIDDEN.search(_described(error)))


def _described(error: Exception) -> str:
    return f"{getattr(error, 'error_code', '')} {error}"
