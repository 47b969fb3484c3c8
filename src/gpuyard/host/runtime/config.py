"""Loads the config files of containerd and CRI-O, by each runtime's own rules for merging them."""

import posixpath
import tomllib
from collections.abc import Mapping
from typing import Any

from msgspec import Struct, field

from gpuyard.host.root import Root

Table = dict[str, Any]

CONTAINERD_SOCKET = "/run/containerd/containerd.sock"
# The name of the plugin that has the settings for pods, by version of the config format.
_CRI_PLUGINS = {1: "cri", 2: "io.containerd.grpc.v1.cri", 3: "io.containerd.cri.v1.runtime"}


class Config(Struct, kw_only=True):
    """A runtime's merged settings for pods: containerd's CRI plugin, or CRI-O's `crio.runtime`."""

    # The file and TOML table in which to add a setting so that no other file overrides it.
    file: str
    table: str
    settings: Table = field(default_factory=dict)
    # Each file that was looked for, with the settings that it contributes.
    sources: dict[str, Table] = field(default_factory=dict)
    readable: bool = True
    serves_pods: bool = True
    socket: str = CONTAINERD_SOCKET

    def source_of(self, *keys: str) -> str:
        """Returns the last file that has the setting at `keys`, or ""."""
        for path, settings in reversed(self.sources.items()):
            if keys[-1] in table_at(settings, *keys[:-1]):
                return path
        return ""

    def load(self, root: Root, path: str) -> Table:
        """Returns one file's content, and records the file in `sources`.

        A missing file is empty.
        """
        self.sources[path] = {}
        try:
            return tomllib.loads(root.locate(path).read_text(encoding="utf-8-sig"))
        except FileNotFoundError:
            return {}
        except (OSError, ValueError, RecursionError):
            self.readable = False
            return {}


def containerd(root: Root, path: str, release: tuple[int, ...]) -> Config:
    """Loads containerd's config at `path` and its imports, breadth first as containerd does.

    `release` is containerd's version, and is empty if the version is unknown.
    """
    config = Config(file=path, table="")
    first_generation = () < release < (2,)
    pending, version = [path], 0
    while pending:
        if (file := pending.pop(0)) in config.sources:
            continue
        content = config.load(root, file)
        declared = content.get("version")
        if isinstance(declared, int) and declared > 0:
            version = declared
        elif content and not (version and first_generation):
            version = 1
        own = min(version, 3) or (2 if first_generation else 3)
        # containerd 2 migrates older formats, and in doing so keeps tables that have newer names.
        formats = [own] if first_generation else range(own, 4)
        plugins = table_at(content, "plugins")
        present = [_CRI_PLUGINS[each] for each in formats if _CRI_PLUGINS[each] in plugins]
        for name in present:
            config.sources[file] = _merged(config.sources[file], table_at(plugins, name))
        if present:
            # In containerd 1, an import replaces a plugin's whole table.
            earlier = {} if first_generation else config.settings
            config.settings = _merged(earlier, config.sources[file])
        if present or file == path:
            name = present[-1] if present else _CRI_PLUGINS[own]
            config.file, config.table = file, f'plugins."{name}"'
        if set(strings(content.get("disabled_plugins"))) & set(_CRI_PLUGINS.values()):
            config.serves_pods = False
        server = table_at(content, "grpc") or table_at(plugins, "io.containerd.server.v1.grpc")
        config.socket = str(server.get("address") or config.socket)
        for pattern in strings(content.get("imports")):
            pending += root.glob(posixpath.join(posixpath.dirname(file), pattern))
    return config


def crio(root: Root, path: str, directory: str) -> Config:
    """Loads CRI-O's config at `path`, and then each file of `directory` in order of name."""
    config = Config(file=f"{directory}/99-gpuyard.conf", table="crio.runtime")
    for file in (path, *root.glob(f"{directory}/*")):
        if file and not root.locate(file).is_dir():
            config.sources[file] = table_at(config.load(root, file), "crio", "runtime")
            config.settings = _merged(config.settings, config.sources[file])
    return config


def table_at(table: Mapping[str, Any], *keys: str) -> Table:
    """Returns the TOML table below `keys`, or an empty table if something else is there."""
    found: object = table
    for key in keys:
        found = found.get(key) if isinstance(found, dict) else None
    return found if isinstance(found, dict) else {}


def strings(value: object) -> list[str]:
    """Returns the strings in a TOML array, or none if `value` is not an array."""
    return [each for each in value if isinstance(each, str)] if isinstance(value, list) else []


def _merged(earlier: Table, later: Table) -> Table:
    merged = dict(earlier)
    for key, value in later.items():
        merged[key] = _merged(table_at(earlier, key), value) if isinstance(value, dict) else value
    return merged
