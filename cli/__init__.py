"""The `rollbook` command: parse, call, print.

Commands import their function when they run, so that `--help` stays quick.
"""

import click

from . import audit, compare, demo, look, move, rollouts
from .group import RollbookGroup
from .options import home_option


@click.group(cls=RollbookGroup, context_settings={"help_option_names": ["-h", "--help"]})
@click.version_option(package_name="rollbook")
@home_option
def main(home: str | None) -> None:
    """Track language models that act in RL environments.

    A RUN is a label (its newest run), label@step, an id or its beginning, or 'latest'.
    """


for _command in (
    *(rollouts.evaluate, rollouts.prompt, rollouts.replay, rollouts.monitor),
    *(look.runs, look.show, look.sql, look.ui),
    *(compare.compare, audit.audit),
    *(move.sync, demo.demo),
):
    main.add_command(_command)
