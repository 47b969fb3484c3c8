"""Finds the device nodes that a policy grants: GDRCopy, GPUDirect Storage, IMEX and the like."""

import os

from gpuyard.api.extra_devices import ExtraDevices
from gpuyard.host.devices import Nodes, majors, make_nodes
from gpuyard.host.root import Root
from gpuyard.model.cdi import ContainerEdits, Mount

_IMEX = "nvidia-caps-imex-channels"
# cuFile learns of the node's disks from udev's database.
_GDS_FILES = ("/run/udev", "/etc/cufile.json")


def grant(root: Root, wanted: ExtraDevices) -> ContainerEdits:
    """Returns the container edits for those of the `wanted` devices that the node has.

    Also creates the device nodes of the IMEX channels, and the links in /dev/char.
    """
    storage = _existing(root, "nvidia-fs*") if wanted.gds else {}
    nodes = dict(storage)
    if wanted.gdrcopy:
        nodes |= _existing(root, "gdrdrv")
    if wanted.infiniband:
        nodes |= _existing(root, "infiniband/uverbs*") | _existing(root, "infiniband/rdma_cm")
    if wanted.nvswitch:
        nodes |= _existing(root, "nvidia-nvswitch*")
    if wanted.imex_channels and (major := majors(root).get(_IMEX)):
        nodes |= {f"{_IMEX}/channel{each}": (major, each) for each in wanted.imex_channels}
    make_nodes(root, root / "/dev", nodes)
    files = [path for path in _GDS_FILES if storage and root.locate(path).exists()]
    return ContainerEdits(
        mounts=tuple(Mount(root.resolve(path), path) for path in files),
        device_nodes=tuple(f"/dev/{name}" for name in nodes),
    )


def _existing(root: Root, pattern: str) -> Nodes:
    paths = (path for path in root.glob(f"/dev/{pattern}") if (root / path).is_char_device())
    numbers = {path.removeprefix("/dev/"): (root / path).stat().st_rdev for path in paths}
    return {name: (os.major(number), os.minor(number)) for name, number in numbers.items()}
