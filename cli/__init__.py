"""The `rollbook` command: parse, call, print.

Commands import their function when they run, so that `--help` stays quick.
"""

import click

from . import (
    annotate,
    compare,
    demo,
    diagnose,
    episodes,
    evidence,
    export,
    imports,
    maintenance,
    organize,
    probe,
    publish,
    rollouts,
    runs,
    sql,
    train,
)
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


for _command in (
    *(rollouts.evaluate, rollouts.prompt, rollouts.replay, rollouts.monitor),
    *(rollouts.resume, train.train),
    *(runs.runs, runs.show, episodes.episodes, episodes.tasks, sql.sql, publish.ui, publish.mcp),
    *(compare.compare, compare.leaderboard, diagnose.diagnose, diagnose.audit, evidence.evidence),
    *(probe.probe, diagnose.scan, annotate.annotate, annotate.review, annotate.rescore),
    *(imports.import_, export.export, publish.sync, maintenance.copy, maintenance.delete),
    maintenance.upgrade,
    *(organize.tag, organize.rename),
    demo.demo,
):
    main.add_command(_command)
