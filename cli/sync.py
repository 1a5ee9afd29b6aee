"""The command that brings MLflow up to date."""

import click

from .options import echo_json, home_option, json_option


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
