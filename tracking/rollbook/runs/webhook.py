"""A script that posts its input to the address in an environment variable, and prints any failure.

It needs only the standard library, so that it starts at once.
"""

import base64
import os
import sys
import time
from urllib.error import HTTPError
from urllib.parse import unquote, urlsplit
from urllib.request import HTTPRedirectHandler, Request, build_opener

_TIMEOUT_S = 10
_PAUSES_S = (0, 2, 10)


class _NoRedirects(HTTPRedirectHandler):
    """A redirect would lead to a host that the user did not name."""

    def redirect_request(self, *_: object) -> None:
        return None


def post(address: str, body: bytes) -> str:
    """Why it failed, in words that leave the address out; empty if it was taken."""
    parts, headers = urlsplit(address.strip()), {"Content-Type": "application/json"}
    login, _, host = parts.netloc.rpartition("@")
    if login:
        headers["Authorization"] = f"Basic {base64.b64encode(unquote(login).encode()).decode()}"
    for pause in _PAUSES_S:
        time.sleep(pause)
        try:
            request = Request(parts._replace(netloc=host).geturl(), body, headers)
            build_opener(_NoRedirects).open(request, timeout=_TIMEOUT_S).close()
        except HTTPError as error:
            failure = f"HTTP {error.code}"
            if error.code != 429 and error.code < 500:
                break
        except TimeoutError:  # it was sent, and a second try could post it twice
            return "no answer"
        except Exception as error:
            failure = type(getattr(error, "reason", error)).__name__
        else:
            return ""
    return failure


if __name__ == "__main__":
    print(post(os.environ[sys.argv[1]], sys.stdin.buffer.read()))
