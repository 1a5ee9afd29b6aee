"""The command that shows what Rollbook is for."""

import shlex
import shutil
import sys
from itertools import chain

import click

from .options import home_option, mlflow_option


@click.command()
@mlflow_option
@home_option
def demo(mlflow: bool, home: str | None) -> None:
    """Evaluate, compare, audit and query on the real stellarator, and catch a reward hack."""
    from fusion_lab.demo import tell_story

    from . import demo_hacking

    for heading, text in chain(tell_story(home, mlflow), demo_hacking.tell_story(home)):
        click.secho(heading, bold=True)
        click.echo(text and f"\n{text}\n")
    if mlflow:
        program = "rollbook" if shutil.which("rollbook") else sys.argv[0]
        command = [program, "ui", *(["--home", home] if home else [])]
        click.echo(f"To browse these runs in MLflow: {shlex.join(command)}")
