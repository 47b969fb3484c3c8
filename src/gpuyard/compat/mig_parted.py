"""mig-parted's configuration file."""

import re
from collections.abc import Iterator
from pathlib import Path
from typing import Annotated, Literal

from msgspec import Meta

from gpuyard.api.meta import Model
from gpuyard.api.policy import LayoutEntry
from gpuyard.compat import documents
from gpuyard.compat.documents import Document
from gpuyard.compat.strict import InvalidFileError, convert, remark
from gpuyard.errors import GpuyardError
from gpuyard.model import profiles

Layouts = dict[str, tuple[LayoutEntry, ...]]

_FILTER = re.compile(r"0[xX][0-9A-Fa-f]{1,8}(:0[xX][0-9A-Fa-f]{1,8})?")


class _Config(Model, frozen=True, kw_only=True, rename="kebab"):
    version: Literal["v1"]
    mig_configs: dict[str, Annotated[tuple[LayoutEntry, ...], Meta(min_length=1)]]


def read(path: Path | str) -> Layouts:
    """The layouts of a file that holds one config, bare or in a ConfigMap."""
    found = documents.read(path)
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
    found = convert(config, _Config).mig_configs
    if remarks := [
        remark(config, ("mig-configs", name, position, key), message)
        for name, entries in found.items()
        for position, entry in enumerate(entries)
        for key, message in entry_mistakes(entry)
    ]:
        raise InvalidFileError(remarks)
    return found


def entry_mistakes(entry: LayoutEntry) -> Iterator[tuple[str, str]]:
    """The keys for which mig-parted would refuse an entry, each with its reason."""
    if entry.mig_enabled and entry.mig_devices is None:
        yield "mig-devices", "missing. Give counts by slice name, or {} for no slices."
    if not entry.mig_enabled and entry.mig_devices:
        yield "mig-devices", "slices need `mig-enabled: true`."
    for name in entry.mig_devices or {}:
        if not profiles.parse(name):
            yield "mig-devices", f"{name!r} is no slice name. Write it as 1g.10gb or 1g.10gb+me."
    filters = entry.device_filter
    for each in [filters] if isinstance(filters, str) else filters:
        if each and not _FILTER.fullmatch(each):
            yield "device-filter", f'{each!r} is no PCI ID. Write it as "0x233010DE".'


def _configs(document: Document) -> list[Document]:
    match document.at("kind").value:
        case None:
            return [document]
        case "ConfigMap":
            files = document.at("data").children.values()
            return [documents.embedded(each) for each in files if "mig-configs" in each.written]
    return []
