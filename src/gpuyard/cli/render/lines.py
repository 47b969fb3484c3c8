"""Lines of a report: wrapped, indented, and with nothing in them that a terminal would obey."""

import textwrap
from collections.abc import Iterable, Iterator

import click
from rich.text import Text

from gpuyard.cli.render.output import console

WIDTH = 80


def printable(text: str) -> str:
    """Messages and labels come from the cluster, where anyone may have written an escape."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else " " if c.isspace() else "?" for c in text)


def wrapped(text: str, indent: int = 0, style: str = "", *, lead: str = "") -> Iterator[Text]:
    """`lead` takes the place of the first line's indent. Names are never split, for copying."""
    text, first = printable(text), lead.ljust(indent)
    if len(first) + len(text) <= WIDTH:
        yield Text(first + text, style)
        return
    for line in textwrap.wrap(
        text,
        WIDTH,
        initial_indent=first,
        subsequent_indent=" " * indent,
        break_long_words=False,
        break_on_hyphens=False,
    ):
        yield Text(line, style)


def show(lines: Iterable[Text]) -> None:
    out = console()
    if out.is_terminal:
        for line in lines:
            out.print(line, soft_wrap=True)
    else:
        click.echo("\n".join(line.plain.rstrip() for line in lines))
