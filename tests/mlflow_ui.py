"""The real `rollbook ui`, and a real browser."""

import os
import subprocess
from contextlib import contextmanager
from urllib.parse import urlsplit

from playwright.sync_api import sync_playwright

from tests import programs
from tests.conftest import ROLLBOOK


@contextmanager
def running_ui(home, **settings):
    """Yields the link that the command prints."""
    command = [ROLLBOOK, "ui", "--port", "0", "--home", home]
    variables = {k: v for k, v in os.environ.items() if k != "MLFLOW_TRACKING_URI"}
    variables |= settings
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, env=variables) as process:
        try:
            link = process.stdout.readline().strip()
            assert link.startswith("http://127.0.0.1:")
            yield link
        finally:
            process.terminate()


@contextmanager
def open_page(width=1500, height=950):
    """A page whose `outside` lists what it tried to fetch beyond loopback. None of it is sent."""
    with sync_playwright() as playwright:
        browser = playwright.chromium.launch(executable_path=programs.chromium())
        page = browser.new_page(viewport={"width": width, "height": height})
        page.set_default_timeout(90_000)
        page.outside = []
        page.route(
            lambda url: urlsplit(url).hostname not in (None, "127.0.0.1"),
            lambda route: (page.outside.append(route.request.url), route.abort()),
        )
        yield page
        browser.close()
