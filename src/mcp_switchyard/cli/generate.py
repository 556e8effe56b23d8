"""`import` and `config-schema`, which print a file."""

import json
from pathlib import Path

import click

from mcp_switchyard.cli.common import FILE, as_text


@click.command("import")
@click.argument("file", type=FILE)
def import_(file: Path) -> None:
    """Print a configuration made from a desktop client's JSON. Secrets become variables."""
    import yaml

    from mcp_switchyard.config.desktop import Imported

    imported = Imported(file)
    notes = [*(f"Set {name} to {what}" for name, what in imported.variables.items()), *imported.notes]
    for note in notes:
        click.echo(f"# {as_text(note)}.")
    text = yaml.safe_dump({"upstreams": imported.upstreams}, sort_keys=False, allow_unicode=True, width=1000)
    click.echo(text.encode(), nl=False)


@click.command("config-schema")
def config_schema() -> None:
    """Print the JSON Schema of the configuration file."""
    from mcp_switchyard.config.schema import json_schema

    click.echo(json.dumps(json_schema(), indent=2))
