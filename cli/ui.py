"""The command that serves MLflow."""

import click

from .options import home_option, tell


@click.command()
@click.option(
    "--port", type=click.IntRange(0, 65535), help="On 127.0.0.1.  [default: 5000, or a free one]"
)
@home_option
def ui(port: int | None, home: str | None) -> None:
    """Start the MLflow UI, and print the link to the runs."""
    from rollbook.publish.server import serve_ui
    from rollbook.settings import Home

    tell("Starting MLflow; Ctrl-C stops it.")
    serve_ui(Home.locate(home), port, click.echo)
