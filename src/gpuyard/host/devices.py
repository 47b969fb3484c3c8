"""Creates the NVIDIA device nodes in the node's /dev, and lists those that containers need.

NVIDIA's libraries load `nvidia-uvm` and create nodes on first use, in the caller's /dev. A pod's
/dev is private and most pods may not create nodes, so the agent does it for them on the node.
"""

import os
import re
import stat
from collections.abc import Iterable, Sequence
from pathlib import Path

from gpuyard.host.child import run_with_deadline
from gpuyard.host.pci import DEVICES
from gpuyard.host.reslice import capability_minors
from gpuyard.host.root import Root, link
from gpuyard.model.hardware import Card, Gpu, Problem

_CAPABILITY = "nvidia-caps/nvidia-cap"
_OPEN_NODES = "/run/gpuyard/dev"
_CONTROL_MINOR = 255
_MODESET_MINOR = 254
_MODPROBE_SECONDS = 30
_MODPROBE_FOLDERS = ("/sbin", "/usr/sbin", "/usr/bin", "/run/current-system/sw/bin")

# Major and minor device numbers, by path below /dev.
Nodes = dict[str, tuple[int, int]]


def majors(root: Root) -> dict[str, int]:
    """Returns the major numbers of NVIDIA's character devices, by name, from /proc/devices."""
    characters = root.read("/proc/devices").partition("Block devices")[0]
    found = {name: int(n) for n, name in re.findall(r"(\d+) (nvidia\S*)", characters)}
    # Before branch 550 the main device was registered under this name.
    if "nvidia-frontend" in found:
        found["nvidia"] = found["nvidia-frontend"]
    return found


async def load_uvm(root: Root, driver_root: str) -> Problem | None:
    """Loads the nvidia-uvm kernel module, which CUDA needs. Returns a problem if that fails.

    The modprobe under `driver_root` is tried first, since a driver container keeps its modules
    there.
    """
    failure = "the node has no modprobe"
    for tree in (Root(root / each) for each in dict.fromkeys((driver_root, "/"))):
        if "nvidia-uvm" in majors(root):
            break
        programs = (f"{folder}/modprobe" for folder in _MODPROBE_FOLDERS)
        if program := next((each for each in programs if tree.locate(each).is_file()), None):
            command = ["chroot", str(tree.path), program, "nvidia-uvm"]
            try:
                failure = (await run_with_deadline(command, _MODPROBE_SECONDS)).error_summary
            except OSError as error:
                failure = str(error) or "modprobe did not finish"
    if "nvidia-uvm" in majors(root):
        return None
    return Problem(
        "UvmNotLoaded",
        f"CUDA needs the nvidia-uvm kernel module, which did not load: {failure}. "
        "Run `modprobe nvidia-uvm` on the node, and read `dmesg` if that fails.",
    )


def wanted_nodes(root: Root, gpus: Sequence[Gpu]) -> Nodes:
    """Returns the device nodes that these GPUs and the loaded kernel modules should have."""
    known, modules = majors(root), root.names("/sys/module")
    nodes: Nodes = {}
    if main := known.get("nvidia"):
        nodes["nvidiactl"] = main, _CONTROL_MINOR
        nodes |= {f"nvidia{gpu.minor}": (main, gpu.minor) for gpu in gpus}
    if modeset := known.get("nvidia-modeset") or ("nvidia_modeset" in modules and main):
        nodes["nvidia-modeset"] = modeset, _MODESET_MINOR
    if caps := known.get("nvidia-caps"):
        pairs = (pair for gpu in gpus for pair in _capabilities(root, gpu).values())
        nodes |= {f"{_CAPABILITY}{minor}": (caps, minor) for pair in pairs for minor in pair}
    if uvm := known.get("nvidia-uvm"):
        nodes |= {"nvidia-uvm": (uvm, 0), "nvidia-uvm-tools": (uvm, 1)}
    return nodes


def make_nodes(root: Root, dev: Path, nodes: Nodes) -> None:
    """Creates the device nodes that `dev` lacks or has with a stale number.

    Their owner and mode follow the nvidia kernel module's parameters.
    """
    parameters = dict(re.findall(r"(\w+): (\d+)", root.read("/proc/driver/nvidia/params")))
    for name, (major, minor) in nodes.items():
        path, number = dev / name, os.makedev(major, minor)
        if not (path.is_char_device() and path.stat().st_rdev == number):
            draft = path.with_name(f".{path.name}.draft")
            draft.parent.mkdir(exist_ok=True)
            draft.unlink(missing_ok=True)
            os.mknod(draft, stat.S_IFCHR, number)
            os.chown(draft, *(int(parameters.get(f"DeviceFile{id}", 0)) for id in ("UID", "GID")))
            mode = int(parameters.get("DeviceFileMode", 0o666))
            draft.chmod(0o444 if name.startswith(_CAPABILITY) else mode)
            draft.replace(path)
        # systemd rebuilds a container's device rules from these links whenever it reloads, and
        # udev makes none for NVIDIA's nodes. Without them, running containers lose their GPU.
        by_number = dev / f"char/{major}:{minor}"
        if not by_number.exists():
            link(by_number, f"../{name}")


def open_to_all(root: Root, path: str) -> str:
    """Returns `path`, or the path of a copy of the device node if only some users may open it.

    That is usual in /dev/dri. A container's device node gets the owner and mode of the node that
    kubelet names, and a device plugin cannot add groups to a container. The copies are in a
    directory that only root can enter.
    """
    if not root.locate(path).is_char_device():
        return path
    status = root.locate(path).stat()
    needed = stat.S_IROTH if _CAPABILITY in path else stat.S_IROTH | stat.S_IWOTH
    if status.st_mode & needed == needed:
        return path
    folder = root.locate(_OPEN_NODES)
    folder.mkdir(mode=0o700, parents=True, exist_ok=True)
    copy = folder / path.removeprefix("/dev/").replace("/", "_")
    if not (copy.is_char_device() and copy.stat().st_rdev == status.st_rdev):
        copy.unlink(missing_ok=True)
        os.mknod(copy, stat.S_IFCHR, status.st_rdev)
    copy.chmod(0o666)
    return f"{_OPEN_NODES}/{copy.name}"


def common_nodes(root: Root) -> tuple[str, ...]:
    """Returns the paths of the device nodes that every GPU container gets."""
    names = ("nvidiactl", "nvidia-uvm", "nvidia-uvm-tools", "nvidia-modeset")
    return _present(root, (f"/dev/{name}" for name in names))


def card_nodes(root: Root, card: Card) -> dict[str, tuple[str, ...]]:
    """Returns the paths of the device nodes for a GPU and for each of its MIG devices, by UUID.

    A MIG device's two capability nodes give access to that MIG device and to no other.
    """
    if not card.gpu:
        return {}
    parent = f"/dev/nvidia{card.gpu.minor}"
    drm = _drm_nodes(root, card)
    # Only +gfx profiles can render, and the DRM nodes give access to the whole GPU.
    graphics = {
        s.uuid for each in card.gpu.instances if "+gfx" in each.profile for s in each.slices
    }
    return {card.gpu.uuid: (parent, *drm)} | {
        uuid: (
            parent,
            *(f"/dev/{_CAPABILITY}{minor}" for minor in minors),
            *(drm if uuid in graphics else ()),
        )
        for uuid, minors in _capabilities(root, card.gpu).items()
    }


def _drm_nodes(root: Root, card: Card) -> tuple[str, ...]:
    """Returns the GPU's nodes in /dev/dri, and udev's links to those nodes."""
    names = root.names(f"{DEVICES}/{card.pci.address}/drm")
    nodes = _present(root, (f"/dev/dri/{name}" for name in names))
    links = root.glob("/dev/dri/by-path/pci-*") if nodes else []
    return (*nodes, *(path for path in links if root.resolve(path) in nodes))


def _capabilities(root: Root, gpu: Gpu) -> dict[str, tuple[int, int]]:
    return capability_minors(root, gpu) if gpu.instances else {}


def _present(root: Root, paths: Iterable[str]) -> tuple[str, ...]:
    return tuple(path for path in paths if (root / path).exists())
