"""Reads users' YAML, JSON and text files, from a path or from standard input."""

import json
import sys
from collections.abc import Iterable, Iterator
from pathlib import Path

from gpuyard.config.document import Document, parse
from gpuyard.errors import GpuyardError

MAX_BYTES = 4 * 2**20


def name_of(path: Path | str) -> str:
    """Returns a path's name for messages, with any bytes that are not valid text replaced."""
    return "<stdin>" if str(path) == "-" else str(path).encode(errors="replace").decode()


def text_of(path: Path | str, max_bytes: int, form: str) -> str:
    """Returns the text of a file in UTF-8 or UTF-16. The arguments are those of `_bytes_of`."""
    data = _bytes_of(path, max_bytes, form)
    try:
        return data.decode(json.detect_encoding(data))
    except UnicodeDecodeError as error:
        line = data.count(b"\n", 0, error.start) + 1
        message = f"{name_of(path)}:{line}: this is not UTF-8."
        raise GpuyardError(message, "Save it as UTF-8.") from error


def _bytes_of(path: Path | str, max_bytes: int, form: str) -> bytes:
    """Returns a file's content, or standard input for `-`. `form` names the format in errors."""
    name = name_of(path)
    try:
        if str(path) == "-":
            data = sys.stdin.buffer.read(max_bytes + 1)
        else:
            with open(path, "rb") as file:
                data = file.read(max_bytes + 1)
    except OSError as error:
        message = f"Cannot read {name}: {error.strerror}."
        raise GpuyardError(message, f"Give the path of a {form} file.") from error
    if len(data) > max_bytes:
        raise GpuyardError(f"{name} is larger than {max_bytes >> 20} MiB.", "Split it up.")
    return data


def read(path: Path | str) -> list[Document]:
    """Returns the documents of a file, or of standard input for `-`.

    A Kubernetes list, such as the output of `kubectl get -o yaml`, is replaced by its items.
    """
    name = name_of(path)
    found = list(_expand_lists(parse(_bytes_of(path, MAX_BYTES, "YAML or JSON"), name)))
    if not found:
        raise GpuyardError(f"{name} is empty.", "Give a file with YAML or JSON in it.")
    return found


def read_all(paths: Iterable[str]) -> list[Document]:
    """Returns the documents of several files. A file that is named twice is read once."""
    return [document for path in dict.fromkeys(paths) for document in read(path)]


def embedded(text: Document) -> Document:
    """Parses the YAML in a string value, as in a ConfigMap, keeping the outer file's lines."""
    if not isinstance(text.value, str):
        return text
    first, *rest = parse(text.value, text.file, text) or [Document(text.file, text.line)]
    if rest:
        raise GpuyardError(f"{rest[0].place}: a second document begins here.", "Keep only one.")
    return first


def _expand_lists(documents: Iterable[Document]) -> Iterator[Document]:
    for each in documents:
        if each.at("kind").raw.endswith("List") and isinstance(each.at("items").value, list):
            yield from _expand_lists(each.at("items").children.values())
        else:
            yield each
