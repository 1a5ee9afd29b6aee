"""Commands that bring MLflow up to date, and serve it."""

import click

from .options import echo_json, home_option, json_option, tell


@click.command()
@json_option
@home_option
def sync(as_json: bool, home: str | None) -> None:
    """Publish the runs that MLflow lacks."""
    from rollbook.api.sync import sync
    from rollbook.text import plural

    published, unchanged = sync(home)
    if as_json:
        groups = {"published": published, "unchanged": unchanged}
        echo_json({name: [run.run_id for run in group] for name, group in groups.items()})
    else:
        click.echo(
            f"Published {plural(len(published), 'run')}; {len(unchanged)} already up to date."
        )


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
