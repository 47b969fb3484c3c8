"""Fake NVML calls for how cards are connected: PCIe, NVLink and the fabric."""

from __future__ import annotations

from .. import models
from . import status
from .calls import Call, Target, export, require

_MAX_LINKS = 18
_REMOTE_GPU, _REMOTE_SWITCH = 0, 2
_SAME_CARD, _SAME_SWITCH, _SAME_NODE, _SAME_SYSTEM = 0, 10, 40, 50
_NO_FABRIC, _FABRIC_IN_PROGRESS, _FABRIC_COMPLETED = 0, 2, 3


def _pci(address: str, ids: dict[str, str]) -> dict[str, int | str]:
    def pair(device: str, vendor: str) -> int:
        return int(device, 16) << 16 | int(vendor, 16)

    domain, bus, slot = (int(part, 16) for part in address.partition(".")[0].split(":"))
    return {
        "busIdLegacy": address.upper(),
        "busId": "0000" + address.upper(),
        "domain": domain,
        "bus": bus,
        "device": slot,
        "pciDeviceId": pair(ids["device"], "0x10de"),
        "pciSubSystemId": pair(ids.get("subsystem_device", "0"), ids.get("subsystem_vendor", "0")),
    }


@export("nvmlDeviceGetPciInfo_v3", "g")
def pci_info(call: Call, device: Target) -> dict[str, int | str]:
    return _pci(device.card["address"], device.model["pci"])


@export("nvmlDeviceGetTopologyCommonAncestor", "gg")
def common_ancestor(call: Call, one: Target, other: Target) -> int:
    if one.gpu == other.gpu:
        return _SAME_CARD
    if one.card["pcie_switch"] == other.card["pcie_switch"]:
        return _SAME_SWITCH
    return _SAME_NODE if one.card["numa"] == other.card["numa"] else _SAME_SYSTEM


def _far_end(device: Target, link: int) -> str:
    links = device.card["links"]
    require(link < _MAX_LINKS or not links, status.INVALID_ARGUMENT)
    require(link < len(links), status.NOT_SUPPORTED)
    return links[link]


@export("nvmlDeviceGetNvLinkState", "gn")
def link_state(call: Call, device: Target, link: int) -> bool:
    address = _far_end(device, link)
    if link in device.card["links_down"]:
        return False
    return not any(card["lost"] for card in call.state["cards"] if card["address"] == address)


@export("nvmlDeviceGetNvLinkVersion", "gn")
def link_version(call: Call, device: Target, link: int) -> int:
    _far_end(device, link)
    assert device.model["nvlink"]
    return device.model["nvlink"]["version"]


@export("nvmlDeviceGetNvLinkRemoteDeviceType", "gn")
def remote_type(call: Call, device: Target, link: int) -> int:
    return _REMOTE_SWITCH if _far_end(device, link) in call.state["switches"] else _REMOTE_GPU


@export("nvmlDeviceGetNvLinkRemotePciInfo_v2", "gn")
def remote_pci_info(call: Call, device: Target, link: int) -> dict[str, int | str]:
    address = _far_end(device, link)
    switch = call.state["switches"].get(address)
    return _pci(address, {"device": switch} if switch else device.model["pci"])


@export("nvmlDeviceGetGpuFabricInfo nvmlDeviceGetGpuFabricInfoV", "g")
def fabric_info(call: Call, device: Target) -> dict[str, object]:
    require(device.card["capability"] >= models.HOPPER, status.NOT_SUPPORTED)
    state = _FABRIC_COMPLETED if device.card["links"] else _NO_FABRIC
    if not call.state["fabric_ready"]:
        state = _FABRIC_IN_PROGRESS
    result = status.TIMEOUT if device.card["fabric_failed"] else status.SUCCESS
    if device.card["symptoms"].get("fabric-degraded"):
        result = status.NOT_SUPPORTED
    # The cluster's UUID is all zeros unless NVLink spans several machines.
    return {"state": state, "status": result, "cliqueId": 0, "clusterUuid": [0] * 16}
