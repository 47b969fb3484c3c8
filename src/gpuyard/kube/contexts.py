"""Adds a context to a kubeconfig, and leaves the rest of the file as its owner wrote it."""

import os
import re
import shutil
import tempfile
from contextlib import suppress
from pathlib import Path
from textwrap import indent
from typing import Any

import yaml

from gpuyard.config import document
from gpuyard.errors import GpuyardError
from gpuyard.kube import kubeconfig
from gpuyard.kube.errors import KubeError

_EMPTY = "apiVersion: v1\nkind: Config\n"


class File:
    """`path`, or else the one that kubectl would write. Raises KubeError if it is malformed."""

    def __init__(self, path: Path | None = None) -> None:
        self.path = path or kubeconfig.default_paths()[0]
        self._text = ""
        if self.path.exists():
            kubeconfig.read(self.path)
            self._text = document.decode(self.path.read_bytes(), str(self.path))

    def has(self, name: str, cluster: dict[str, Any], user: dict[str, Any]) -> bool:
        """Whether `use` would change nothing."""
        return _with(_parsed(self._text), name, cluster, user) == _parsed(self._text)

    def use(self, name: str, cluster: dict[str, Any], user: dict[str, Any]) -> None:
        """Adds or replaces the cluster, user and context of that name, and makes it current."""
        text = self._text.replace("\r\n", "\n")
        if not _parsed(text):
            text = f"{text.rstrip()}\n{_EMPTY}".lstrip()
        wanted = _with(_parsed(text), name, cluster, user)
        # JSON and the like cannot be edited by the line, and are written afresh.
        new = _dump(wanted)
        with suppress(GpuyardError, yaml.YAMLError):
            if _parsed(edited := _edited(text, wanted, name)) == wanted:
                new = edited
        self._write(new.replace("\n", "\r\n") if "\r\n" in self._text else new)

    def _write(self, text: str) -> None:
        path = self.path.resolve()
        try:
            path.parent.mkdir(mode=0o700, parents=True, exist_ok=True)
            with tempfile.TemporaryDirectory(dir=path.parent) as directory:
                new = Path(directory, path.name)
                new.touch(0o600)
                new.write_bytes(text.encode())
                if path.exists():
                    shutil.copymode(path, new)
                os.replace(new, path)
        except OSError as error:
            raise KubeError(
                f"Cannot write the kubeconfig {self.path}: {error.strerror}.",
                "Pass --kubeconfig with another file.",
            ) from error


def _parsed(text: str) -> dict[str, Any]:
    return next((each.value for each in document.parse(text, "kubeconfig")), {})


def _dump(value: object) -> str:
    return yaml.safe_dump(value, sort_keys=False, allow_unicode=True)


def _with(
    config: dict[str, Any], name: str, cluster: dict[str, Any], user: dict[str, Any]
) -> dict[str, Any]:
    config = {**config, "current-context": name}
    context = {"cluster": name, "user": name}
    for what, settings in {"cluster": cluster, "context": context, "user": user}.items():
        entries = list(config.get(f"{what}s") or ())
        place = next((i for i, each in enumerate(entries) if each["name"] == name), len(entries))
        if what == "context" and entries[place:]:
            # It may have been given a namespace since.
            settings = (entries[place].get(what) or {}) | settings
        entries[place : place + 1] = [{"name": name, what: settings}]
        config[f"{what}s"] = entries
    return config


def _edited(text: str, wanted: dict[str, Any], name: str) -> str:
    """Right for YAML in block style. The caller checks the result."""
    for key in ("clusters", "contexts", "users", "current-context"):
        if _parsed(text).get(key) == wanted[key]:
            continue
        lines = text.removesuffix("\n").split("\n")
        root = next(each for each in yaml.compose_all(text) if isinstance(each, yaml.MappingNode))
        head, value = next(((k, v) for k, v in root.value if k.value == key), (None, None))
        new = _dump({key: wanted[key]})
        if head is None:
            start = end = _last_line(root) + 1
        elif isinstance(value, yaml.SequenceNode) and not value.flow_style:
            place, entry = next((i, e) for i, e in enumerate(wanted[key]) if e["name"] == name)
            margin = re.split("[^ ]", lines[value.start_mark.line])[0]
            new = indent(_dump([entry]), margin)
            start = end = _last_line(value) + 1
            for old in value.value[place : place + 1]:
                start, end = old.start_mark.line, _last_line(old) + 1
        else:
            start, end = head.start_mark.line, _last_line(value) + 1
        text = "\n".join([*lines[:start], *new.splitlines(), *lines[end:]]) + "\n"
    return text


def _last_line(node: Any) -> int:
    """The end of a block lies past the comments that follow it, so go by its last value."""
    while isinstance(node, yaml.CollectionNode) and not node.flow_style:
        node = node.value[-1][1] if isinstance(node, yaml.MappingNode) else node.value[-1]
    return int(node.end_mark.line - (node.end_mark.column == 0))
