"""How commands print: results on standard output, progress on standard error."""

import click
import msgspec
from rich.console import Console

output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="Output format.",
)


def console(*, stderr: bool = False) -> Console:
    """A console that prints strings as they are, since they may hold users' text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))
