"""Reads MIG layouts from the configuration file of NVIDIA's mig-parted."""

from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from gpuyard.api.meta import Model
from gpuyard.api.policy import LayoutEntry
from gpuyard.config import files
from gpuyard.config.document import Document
from gpuyard.config.layout_entries import entry_errors
from gpuyard.config.validate import InvalidFileError, convert, diagnostic_at
from gpuyard.errors import GpuyardError

Layouts = dict[str, tuple[LayoutEntry, ...]]


class _Config(Model, frozen=True, kw_only=True, rename="kebab"):
    version: Literal["v1"]
    mig_configs: dict[str, Annotated[tuple[LayoutEntry, ...], Meta(min_length=1)]]


def read(path: Path | str) -> Layouts:
    """Returns the layouts of a file that holds one config, bare or in a ConfigMap."""
    found = files.read(path)
    configs = [config for each in found for config in _configs(each)]
    if len(configs) > 1:
        raise GpuyardError(
            f"{configs[1].place}: a second mig-parted config begins here.",
            "Keep one in the file; it can hold any number of layouts.",
        )
    if not configs:
        raise GpuyardError(
            f"{found[0].file} holds no mig-parted config.",
            "Give a file with `version: v1` and `mig-configs`, or a ConfigMap that holds one.",
        )
    return layouts(configs[0])


def layouts(config: Document) -> Layouts:
    """Returns the layouts of a parsed config, by name. Raises InvalidFileError."""
    found = convert(config, _Config).mig_configs
    if diagnostics := [
        diagnostic_at(config, ("mig-configs", name, position, key), message)
        for name, entries in found.items()
        for position, entry in enumerate(entries)
        for key, message in entry_errors(entry)
    ]:
        raise InvalidFileError(diagnostics)
    return found


def _configs(document: Document) -> list[Document]:
    match document.at("kind").value:
        case None:
            return [document]
        case "ConfigMap":
            entries = document.at("data").children.values()
            return [files.embedded(each) for each in entries if "mig-configs" in each.raw]
    return []
