"""Parses YAML and JSON into `Document` trees, in which every value knows its file and line.

Scalars get the types that kubectl and Helm give them, so `off` is false and `580.10` is a number.
Keys are always strings.
"""

import re
from collections.abc import Iterable, Iterator
from typing import Any

import msgspec
import yaml
from msgspec.structs import replace

from gpuyard.errors import GpuyardError

MAX_DEPTH = 50
MAX_VALUES = 100_000

KeyPath = tuple[str | int, ...]

_LOADER = getattr(yaml, "CSafeLoader", yaml.SafeLoader)
_KEYWORDS = {
    spelling: value
    for value, words in {True: "true yes on y", False: "false no off n", None: "null ~"}.items()
    for word in words.split()
    for spelling in (word, word.title(), word.upper())
} | {"": None}
# Longer runs of digits fit no 64-bit number, and stay text.
_INTEGERS = {
    8: re.compile(r"[-+]?0o?[0-7]{1,22}"),
    10: re.compile(r"[-+]?[0-9]{1,20}"),
    16: re.compile(r"[-+]?0[xX][0-9a-fA-F]{1,16}"),
}
_FLOAT = re.compile(r"[-+]?(\.[0-9]{1,99}|[0-9]{1,99}(\.[0-9]{0,99})?)([eE][-+]?[0-9]{1,2})?")
_HARMLESS_TAGS = {f"tag:yaml.org,2002:{name}" for name in ("str", "map", "seq")} | {None, "!"}
# Programs that quote every scalar mark booleans, numbers and nulls with these tags.
_TYPE_TAGS = {
    f"tag:yaml.org,2002:{name}": kind
    for name, kind in {"bool": bool, "int": int, "float": float, "null": type(None)}.items()
}


class Document(msgspec.Struct, frozen=True):
    """A YAML document, or any value within one, with its position in the file.

    The `line` of a mapping's value is the line of its key.
    """

    file: str
    line: int
    value: Any = None
    children: dict[str | int, "Document"] = {}
    raw: str = ""  # A scalar's text, before it is given a type.
    block_line: int = 0  # Where the text of a `|` block begins.

    def at(self, *path: str | int) -> "Document":
        """Returns the value at `path`.

        If there is none, the result has the value None and the line of the nearest parent.
        """
        found = self
        for step in path:
            found = found.children.get(step) or Document(found.file, found.line)
        return found

    @property
    def place(self) -> str:
        """The position as `file:line`, for messages."""
        return f"{self.file}:{self.line}"


def parse(source: bytes | str, file: str, outer: Document | None = None) -> list[Document]:
    """Returns the documents that are not empty. PyYAML decodes bytes as UTF-8 or UTF-16.

    If the source is a string within another document, `outer` is that string.
    """
    return _Parser(file, outer).parse(source.encode() if isinstance(source, str) else source)


def _scalar_value(text: str) -> Any:
    """Returns the boolean, null, number or string that kubectl reads an unquoted scalar as."""
    if text in _KEYWORDS:
        return _KEYWORDS[text]
    digits = text if text.startswith("_") else text.replace("_", "")
    for base, pattern in _INTEGERS.items():
        if pattern.fullmatch(digits):
            return int(digits, base)
    return float(digits) if _FLOAT.fullmatch(digits) else text


class _Parser:
    """Builds Documents from PyYAML's events.

    PyYAML's own composer has no limits on size or depth, and accepts repeated keys.
    """

    def __init__(self, file: str, outer: Document | None = None) -> None:
        self._file = file
        self._outer = outer
        self._events: Iterator[Any] = iter(())
        self._anchors: dict[str, Document] = {}
        self._values = 0

    def parse(self, data: bytes) -> list[Document]:
        try:
            self._events = yaml.parse(data, _LOADER)
            found = [
                self._node(event, 0) for event in self._events if isinstance(event, yaml.NodeEvent)
            ]
        except yaml.MarkedYAMLError as error:
            line = self._line(error.problem_mark.line if error.problem_mark else 0)
            message = f"this is not YAML: {' '.join(filter(None, [error.problem, error.context]))}."
            next_step = "Check quotes, brackets and indentation, which must be plain spaces."
            raise self._error(line, message, next_step) from error
        except yaml.reader.ReaderError as error:
            line = self._line(data.count(b"\n", 0, error.position))
            message = f"this is not UTF-8 text: {error.reason}."
            raise self._error(line, message, "Save it as plain text in UTF-8.") from error
        return [each for each in found if each.value is not None]

    def _line(self, index: int) -> int:
        """Converts a 0-based line of the source into a line of the file."""
        if not self._outer:
            return index + 1
        return self._outer.block_line + index if self._outer.block_line else self._outer.line

    def _error(self, line: int, message: str, next_step: str) -> GpuyardError:
        return GpuyardError(f"{self._file}:{line}: {message}", next_step)

    def _count(self, line: int, depth: int, repeated: Iterable[Document] = ()) -> None:
        """Enforces the limits on depth and size, including the values that an alias repeats."""
        self._values += 1
        if depth > MAX_DEPTH:
            raise self._error(line, f"this is nested over {MAX_DEPTH} deep.", "Flatten it.")
        if self._values > MAX_VALUES:
            message = f"the file has over {MAX_VALUES:,} values, counting what aliases repeat."
            raise self._error(line, message, "Split it up.")
        for each in repeated:
            self._count(line, depth + 1, each.children.values())

    def _node(self, event: Any, depth: int) -> Document:
        index = event.start_mark.line
        line = self._line(index)
        if isinstance(event, yaml.AliasEvent):
            if (node := self._anchors.get(event.anchor or "")) is None:
                message = f"*{event.anchor} refers to no anchor that ends above it."
                raise self._error(line, message, "If it is text, put it in quotes.")
            self._count(line, depth, node.children.values())
            return replace(node, line=line)
        self._count(line, depth)
        scalar, kind = isinstance(event, yaml.ScalarEvent), _TYPE_TAGS.get(event.tag)
        typed = scalar and kind and type(_scalar_value(event.value)) is kind
        if not typed and event.tag not in _HARMLESS_TAGS:
            raise self._error(line, f"the tag {event.tag} is not supported.", "Remove it.")
        if scalar:
            value = (
                _scalar_value(event.value)
                if typed or not (event.style or event.tag)
                else event.value
            )
            block_line = self._line(index + 1) if event.style == "|" else 0
            node = Document(self._file, line, value, raw=event.value, block_line=block_line)
        elif isinstance(event, yaml.SequenceStartEvent):
            items = list(self._children(depth))
            node = Document(self._file, line, [i.value for i in items], dict(enumerate(items)))
        else:
            node = self._mapping(line, self._children(depth))
        if event.anchor:
            self._anchors[event.anchor] = node
        return node

    def _children(self, depth: int) -> Iterator[Document]:
        while not isinstance(event := next(self._events), yaml.CollectionEndEvent):
            yield self._node(event, depth + 1)

    def _mapping(self, line: int, nodes: Iterator[Document]) -> Document:
        children: dict[str | int, Document] = {}
        for key, child in zip(nodes, nodes, strict=True):
            if isinstance(key.value, dict | list):
                next_step = "If this is a Helm template, give what `helm template` makes of it."
                raise self._error(key.line, "a key must be text.", next_step)
            if first := children.get(key.raw):
                message = f"the key {key.raw!r} is already on line {first.line}."
                raise self._error(
                    key.line, message, "Keep one, or separate two objects with `---`."
                )
            children[key.raw] = replace(child, line=key.line)
        if merge := children.pop("<<", None):
            for base in merge.children.values() if isinstance(merge.value, list) else [merge]:
                if not isinstance(base.value, dict):
                    raise self._error(merge.line, "`<<` takes mappings.", "Write `<<: *anchor`.")
                children |= {
                    key: each for key, each in base.children.items() if key not in children
                }
        return Document(self._file, line, {k: each.value for k, each in children.items()}, children)
