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
    """Serve MLflow and the explorer, and print their links.

    If MLFLOW_TRACKING_URI names a server, only the explorer is served here.
    """
    from rollbook.explorer.server import serve_ui
    from rollbook.settings import Home

    def announce(mlflow: str, explorer: str) -> None:
        if mlflow:
            click.echo(mlflow)
        tell(f"The episodes are at {explorer}")

    tell("Starting; Ctrl-C stops it.")
    serve_ui(Home.locate(home), port, announce)


@click.command()
@home_option
def mcp(home: str | None) -> None:
    """Offer read-only tools to a coding agent, over MCP on stdin and stdout.

    The tools are runs, schema, sql, transcript, compare, diagnose and tasks.
    """
    from rollbook.errors import require_extra
    from rollbook.settings import Home

    require_extra("mcp", "mcp", "'rollbook mcp'")
    from .mcp import serve

    serve(Home.locate(home))
