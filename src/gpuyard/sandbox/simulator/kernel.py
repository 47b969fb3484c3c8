"""Writes the files that the kernel would show for a simulated machine in /proc and /sys."""

from __future__ import annotations

import os
from functools import cache

from . import models

TYPE_CHECKING = False
if TYPE_CHECKING:
    from .schema import Card, Module, State
    from .store import Store

# Linux keeps 60 to 63 for local use. A node with NVIDIA's own 195 would open a real card.
GPU_MAJOR, UVM_MAJOR, CAPS_MAJOR, DRM_MAJOR = 60, 61, 62, 63

# Modules that use NVIDIA's, and so keep it from being unloaded.
HOLDERS = ("nvidia_fs", "gdrdrv")
# Loading this module also loads nvidia_modeset. Both are unloaded when the driver is replaced.
DRM = "nvidia_drm"

_LINK = "-> "
_DRIVER = "proc/driver/nvidia"
_HOST_BRIDGE = {"vendor": "0x8086", "device": "0x29c0", "class": "0x060000"}


def publish(store: Store, state: State, *, uvm: bool | None = None) -> None:
    """Bring the files up to date with the state. `uvm` loads or unloads that module."""
    files = {"proc/devices": _devices(), "proc/driver/": "", "sys/module/": ""} | _pci(state)
    for name, users in state["other_modules"].items():
        files[f"sys/module/{name}/refcnt"] = f"{users}\n"
    if module := state["module"]:
        uvm = store.uvm_loaded() if uvm is None else uvm
        files |= _module(state, module, uvm)
        for card in state["cards"]:
            if card["driven"]:
                files |= _card(card, module)
        if DRM in state["other_modules"]:
            files["sys/module/nvidia_modeset/refcnt"] = "1\n"
            for card in state["cards"]:
                for name, minor in drm_minors(card).items():
                    path = f"sys/bus/pci/devices/{card['address']}/drm/{name}/dev"
                    files[path] = f"{DRM_MAJOR}:{minor}\n"
    _sync(store.directory, files)


def _devices(*, nvidia: bool = False, uvm: bool = False) -> str:
    majors = [(1, "mem"), (4, "tty"), (5, "/dev/ptmx"), (10, "misc"), (136, "pts")]
    if nvidia:
        majors += [(GPU_MAJOR, "nvidia"), (GPU_MAJOR, "nvidiactl"), (CAPS_MAJOR, "nvidia-caps")]
    if uvm:
        majors.append((UVM_MAJOR, "nvidia-uvm"))
    rows = "".join(f"{major:3} {name}\n" for major, name in sorted(majors))
    return f"Character devices:\n{rows}\nBlock devices:\n  7 loop\n"


def _pci(state: State) -> dict[str, str]:
    devices = [("0000:00:00.0", _HOST_BRIDGE, "")]
    for card in state["cards"]:
        attributes = models.load(card["model"])["pci"] | {"numa_node": str(card["numa"])}
        driver = "nouveau" if "nouveau" in state["other_modules"] else ""
        devices.append((card["address"], attributes, "nvidia" if card["driven"] else driver))
    for address, device in state["switches"].items():
        attributes = {"device": device, "class": "0x068000", "numa_node": "0"}
        devices.append((address, attributes, "nvidia-nvswitch" if state["module"] else ""))

    defaults = {"vendor": "0x10de", "numa_node": "-1"}
    defaults |= {"subsystem_vendor": "0x0000", "subsystem_device": "0x0000"}
    files = {}
    for address, attributes, driver in devices:
        for name, value in (defaults | attributes).items():
            files[f"sys/bus/pci/devices/{address}/{name}"] = value + "\n"
        if driver:
            files[f"sys/bus/pci/devices/{address}/driver"] = f"{_LINK}../../drivers/{driver}"
            files[f"sys/bus/pci/drivers/{driver}/"] = ""
    return files


def _module(state: State, module: Module, uvm: bool) -> dict[str, str]:
    machine, version = os.uname().machine, module["version"]
    banner = f"{machine} Kernel Module  {version}"
    if module["flavour"] == "open":
        banner = f"Open Kernel Module for {machine}  {version}"
    holders = [name for name in HOLDERS if name in state["other_modules"]]
    users = uvm + len(holders) + sum(len(card["processes"]) for card in state["cards"])
    files = {
        "proc/devices": _devices(nvidia=True, uvm=uvm),
        "proc/driver/nvidia-caps/mig-minors": _mig_minors(),
        f"{_DRIVER}/version": f"NVRM version: NVIDIA UNIX {banner}  Release Build\n",
        f"{_DRIVER}/params": "DeviceFileUID: 0\nDeviceFileGID: 0\nDeviceFileMode: 438\n",
        f"{_DRIVER}/capabilities/mig/config": _capability(1, 0o400),
        f"{_DRIVER}/capabilities/mig/monitor": _capability(2),
        "sys/module/nvidia/version": version + "\n",
        "sys/module/nvidia/refcnt": f"{users}\n",
        "sys/module/nvidia/initstate": "live\n",
    }
    for name in holders:
        files[f"sys/module/nvidia/holders/{name}"] = f"{_LINK}../../{name}"
    if uvm:
        files["sys/module/nvidia_uvm/initstate"] = "live\n"
    return files


def _card(card: Card, module: Module) -> dict[str, str]:
    answers = models.load(card["model"])["answers"]
    information = {
        "Model: \t\t": answers["nvmlDeviceGetName"],
        "IRQ:   \t\t": answers["nvmlDeviceGetIrqNum"],
        "GPU UUID: \t": card["uuid"],
        "Video BIOS: \t": answers["nvmlDeviceGetVbiosVersion"].lower(),
        "Bus Type: \t": "PCIe",
        "DMA Size: \t": "52 bits",
        "DMA Mask: \t": "0xfffffffffffff",
        "Bus Location: \t": card["address"],
        "Device Minor: \t": card["minor"],
        "GPU Firmware: \t": module["version"] if answers["nvmlDeviceGetGspFirmwareMode"] else "N/A",
        "GPU Excluded:\t": "No",
    }
    text = "".join(f"{label} {value}\n" for label, value in information.items())
    mig = f"{_DRIVER}/capabilities/gpu{card['minor']}/mig"
    files = {f"{_DRIVER}/gpus/{card['address']}/information": text, f"{mig}/": ""}
    for instance in card["instances"]:
        minor = instance_minor(card["minor"], instance["id"])
        files[f"{mig}/gi{instance['id']}/access"] = _capability(minor)
        for compute in instance["computes"]:
            path = f"{mig}/gi{instance['id']}/ci{compute['id']}/access"
            files[path] = _capability(minor + 1 + compute["id"])
    return files


def drm_minors(card: Card) -> dict[str, int]:
    """The card's nodes in /dev/dri, by name."""
    primary, render = card["minor"], 128 + card["minor"]
    return {f"card{primary}": primary, f"renderD{render}": render} if card["driven"] else {}


def instance_minor(gpu_minor: int, instance: int) -> int:
    return 3 + 135 * gpu_minor + 9 * instance


def _capability(minor: int, mode: int = 0o444) -> str:
    return f"DeviceFileMinor: {minor}\nDeviceFileMode: {mode}\nDeviceFileModify: 1\n"


@cache
def _mig_minors() -> str:
    lines = ["config 1\n", "monitor 2\n"]
    for gpu in range(32):
        for instance in range(15):
            name, minor = f"gpu{gpu}/gi{instance}", instance_minor(gpu, instance)
            lines.append(f"{name}/access {minor}\n")
            lines += (f"{name}/ci{n}/access {minor + 1 + n}\n" for n in range(8))
    return "".join(lines)


def _sync(directory: str, files: dict[str, str]) -> None:
    """Make proc/ and sys/ hold just these files. What stays keeps its inode, for bind mounts."""
    wanted = set()
    for name, content in files.items():
        path = os.path.join(directory, name)
        parent = os.path.dirname(path)
        if parent not in wanted:
            os.makedirs(parent, exist_ok=True)
        if content.startswith(_LINK):
            if not os.path.islink(path):
                os.symlink(content.removeprefix(_LINK), path)
        elif not name.endswith("/"):
            _overwrite(path, content.encode())
        while path != directory and path not in wanted:
            wanted.add(path)
            path = os.path.dirname(path)
    for top in ("proc", "sys"):
        _prune(os.path.join(directory, top), wanted)


def _overwrite(path: str, content: bytes) -> None:
    file = os.open(path, os.O_RDWR | os.O_CREAT, 0o644)
    try:
        if os.read(file, len(content) + 1) != content:
            os.pwrite(file, content, 0)
            os.ftruncate(file, len(content))
    finally:
        os.close(file)


def _prune(directory: str, wanted: set[str]) -> None:
    for entry in list(os.scandir(directory)):
        if entry.path.endswith("/proc/sys"):
            continue  # The boot ID is there, which whoever runs the machine provides.
        if entry.is_dir(follow_symlinks=False):
            _prune(entry.path, wanted)
            if entry.path not in wanted:
                os.rmdir(entry.path)
        elif entry.path not in wanted:
            os.unlink(entry.path)
