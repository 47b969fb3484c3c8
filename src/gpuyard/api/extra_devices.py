"""The part of a GpuPolicy that gives GPU containers device nodes beyond those of their GPUs."""

from typing import Annotated

from msgspec import Meta

from gpuyard.api.meta import Model, doc

# The driver's default number of channels is 2048.
ImexChannels = Annotated[tuple[Annotated[int, Meta(ge=0, le=2047)], ...], Meta(max_length=64)]


class ExtraDevices(Model, frozen=True, kw_only=True):
    """Device nodes that every container with a GPU gets, on the nodes that have them."""

    gdrcopy: Annotated[bool, doc("GDRCopy: /dev/gdrdrv.")] = False
    gds: Annotated[
        bool, doc("GPUDirect Storage: /dev/nvidia-fs*, with /run/udev and /etc/cufile.json.")
    ] = False
    infiniband: Annotated[bool, doc("RDMA: /dev/infiniband/uverbs* and rdma_cm.")] = False
    nvswitch: Annotated[bool, doc("/dev/nvidia-nvswitch*.")] = False
    imex_channels: Annotated[
        ImexChannels, doc("IMEX channels, for NVLink between nodes. Usually [0].")
    ] = ()
