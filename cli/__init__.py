"""The `rollbook` command: parse, call, print.

Commands import their function when they run, so that `--help` stays quick.
"""

import click

from . import annotate, compare, demo, diagnose, files, maintenance, rollouts, runs, train
from .group import RollbookGroup
from .options import home_option


@click.group(cls=RollbookGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rollbook")
@home_option
def main(home: str | None) -> None:
    """Track language models that act in RL environments.

    RUN is a label (meaning its newest run), LABEL@STEP, a run id or a prefix of one, or 'latest'.
    RUN@best is the best checkpoint of a training or a checkpoint series.
    """


main.add_section("Run a model", rollouts.evaluate, train.train, rollouts.resume, demo.demo)
main.add_section("Read runs", runs.runs, runs.show, runs.episodes, runs.tasks, runs.sql, runs.ui)
main.add_section("Compare models", compare.compare, compare.leaderboard)
main.add_section(
    "Check a training or a reward",
    diagnose.diagnose,
    diagnose.probe,
    diagnose.audit,
    diagnose.scan,
)
main.add_section("Score stored episodes", annotate.annotate, annotate.review, annotate.rescore)
main.add_section(
    "Exchange data",
    files.import_,
    files.export,
    train.evidence,
    maintenance.sync,
    runs.mcp,
)
main.add_section("Try an environment", rollouts.prompt, rollouts.replay, rollouts.monitor)
main.add_section(
    "Maintain the store",
    maintenance.tag,
    maintenance.rename,
    maintenance.delete,
    maintenance.copy,
    maintenance.upgrade,
)
