"""Makes the README's pictures: python -m docs.pictures

The four "checkpoints" are scripted: the collider's heuristic, with fewer and fewer random slips.
"""

import random
import re
import tempfile
from collections.abc import Callable
from pathlib import Path

import rollbook
from collider_lab import ColliderEnvironment
from tests.mlflow_ui import open_page, running_ui

IMAGES = Path(__file__).parent / "images"
SLIPS = {0: 0.25, 100: 0.22, 200: 0.1, 300: 0.03}
METRICS = ("mean_total_reward", "success_rate", "mean_n_steps")


def slipping(share: float) -> Callable[..., str]:
    def policy(messages: list[dict[str, str]], seed: int, sample: int, turn: int) -> str:
        if random.Random(f"{seed}/{sample}/{turn}").random() < share:
            return ColliderEnvironment.policies["random"](seed, sample, turn)
        return ColliderEnvironment.policies["heuristic"](messages)

    return policy


def main() -> None:
    with tempfile.TemporaryDirectory() as home, open_page(1180, 835) as page:
        for step, share in SLIPS.items():
            options = {"seeds": "0-39", "samples": 2, "checkpoint_step": step, "home": home}
            rollbook.evaluate("collider", slipping(share), label="scripted", **options)
        report = Path(home, "comparison.html")
        rollbook.compare("scripted", home=home).save_report(report)
        page.goto(report.as_uri())
        page.screenshot(path=IMAGES / "comparison.png")

        with running_ui(home) as link:
            page.set_viewport_size({"width": 1240, "height": 520})
            page.goto(link)
            page.get_by_role("button", name="Close", exact=True).click()  # MLflow's assistant
            parent = page.get_by_role("gridcell", name=re.compile(r" scripted$"))
            parent.get_by_role("button").click()
            page.get_by_role("link", name="scripted@300").wait_for()
            page.get_by_role("button", name="Columns").click()
            for column in (*METRICS, "Dataset", "Source", "Models"):
                page.get_by_placeholder("Search columns").fill(column)
                page.locator("[class*=tree-title]", has_text=re.compile(f"^{column}$")).click()
            page.get_by_role("heading", name="Runs").click()
            page.get_by_placeholder("Search columns").wait_for(state="hidden")
            page.screenshot(path=IMAGES / "mlflow.png", animations="disabled")


if __name__ == "__main__":
    main()
