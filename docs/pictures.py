"""Makes the manual's pictures: python -m docs.pictures

Each is a page as a first visit shows it. The four "checkpoints" of the report are scripted: the
collider's heuristic, with fewer and fewer random slips.
"""

import random
import shutil
import subprocess
import sys
import tempfile
from collections.abc import Callable
from contextlib import chdir
from pathlib import Path
from urllib.parse import urljoin

from playwright.sync_api import Page

import rollbook
from collider_lab import ColliderEnvironment
from tests.conftest import ROOT
from tests.manual import README, follow
from tests.mlflow_ui import open_page, running_ui

IMAGES = ROOT / "docs" / "images"
WIDTH = 1180
SLIPS = {0: 0.25, 100: 0.22, 200: 0.1, 300: 0.03}


def slipping(share: float) -> Callable[..., str]:
    def policy(messages: list[dict[str, str]], seed: int, sample: int, turn: int) -> str:
        if random.Random(f"{seed}/{sample}/{turn}").random() < share:
            return ColliderEnvironment.policies["random"](seed, sample, turn)
        return ColliderEnvironment.policies["heuristic"](messages)

    return policy


def save(page: Page, name: str, height: int) -> None:
    page.set_viewport_size({"width": WIDTH, "height": height})
    page.screenshot(path=IMAGES / name, animations="disabled")


def training(page: Page) -> None:
    shutil.copytree(ROOT / "examples", ".", dirs_exist_ok=True, ignore=shutil.ignore_patterns(".*"))
    subprocess.run([sys.executable, "scripted_training.py"], check=True)
    Path("weights/0/model").mkdir(parents=True)  # or the page would say that they are gone
    with running_ui(".rollbook") as link:
        page.goto(urljoin(link, "/rollbook/"))
        page.get_by_role("link", name="grpo", exact=True).click()
        page.get_by_text("It must be one of").first.wait_for()
        save(page, "explorer.png", 935)


def first_steps(page: Page) -> None:
    follow(README.read_text())
    with running_ui(".rollbook") as link:
        page.goto(urljoin(link, "/rollbook/"))
        for label in ("before", "after"):
            page.get_by_label(f"Compare {label}").check()
        page.get_by_role("button", name="Compare the ticked").click()
        page.locator("a[data-pair]").first.click()
        page.wait_for_url("**/compare/task*")
        save(page, "transcripts.png", 430)

        page.goto(link)
        page.get_by_role("link", name="before", exact=True).wait_for()
        page.get_by_role("button", name="Close", exact=True).click()  # MLflow's assistant
        save(page, "mlflow.png", 480)


def report(page: Page) -> None:
    for step, share in SLIPS.items():
        options = {"seeds": "0-39", "samples": 2, "checkpoint_step": step, "mlflow": False}
        rollbook.evaluate("collider", slipping(share), label="scripted", **options)
    rollbook.compare("scripted").save_report(file := Path("comparison.html").absolute())
    page.goto(file.as_uri())
    save(page, "comparison.png", 835)


def main() -> None:
    for pictures in (training, first_steps, report):
        with tempfile.TemporaryDirectory() as folder, chdir(folder), open_page(WIDTH) as page:
            pictures(page)


if __name__ == "__main__":
    main()
