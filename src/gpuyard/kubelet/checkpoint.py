"""Kubelet's own record of the devices that it has handed out."""

from pathlib import Path

import msgspec
from msgspec import field


class Entry(msgspec.Struct, frozen=True):
    """It outlives its pod until kubelet next allocates something."""

    pod_uid: str = field(name="PodUID")
    container: str = field(name="ContainerName")
    resource: str = field(name="ResourceName")
    by_numa_node: dict[str, list[str]] = field(name="DeviceIDs")

    @property
    def ids(self) -> list[str]:
        return [id for ids in self.by_numa_node.values() for id in ids]


class _Data(msgspec.Struct):
    entries: list[Entry] | None = field(name="PodDeviceEntries", default=None)


class _Checkpoint(msgspec.Struct):
    data: _Data = field(name="Data")


def read(plugin_directory: Path) -> list[Entry]:
    """The format is kubelet's private one, so a file that does not fit counts as empty."""
    try:
        content = (plugin_directory / "kubelet_internal_checkpoint").read_bytes()
        return msgspec.json.decode(content, type=_Checkpoint).data.entries or []
    except (OSError, ValueError):
        return []
