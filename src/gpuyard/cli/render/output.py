"""The output helpers of all commands. Results go to standard output, progress to standard error."""

import sys

import click
import msgspec
from rich.console import Console

from gpuyard.errors import UsageError

output_option = click.option(
    "-o",
    "--output",
    type=click.Choice(["text", "json"]),
    default="text",
    show_default=True,
    help="Output format.",
)


def console(*, stderr: bool = False) -> Console:
    """Returns a console that interprets no markup, since strings may hold users' text."""
    return Console(stderr=stderr, markup=False, emoji=False, highlight=False)


def print_json(value: object) -> None:
    click.echo(msgspec.json.format(msgspec.json.encode(value)))


def confirm() -> None:
    """Asks the user to confirm, and raises unless the answer is yes."""
    if not sys.stdin.isatty():
        raise UsageError("There is no terminal to ask on.", "Pass --yes to go ahead.")
    click.confirm("Go ahead?", abort=True, err=True)
