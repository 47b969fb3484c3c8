"""The part of a GpuPolicy that gives GPU containers device nodes beyond those of their GPUs."""

from typing import Annotated

from msgspec import Meta

from gpuyard.api.meta import Model, doc

# The driver's default number of channels is 2048.
ImexChannels = Annotated[tuple[Annotated[int, Meta(ge=0, le=2047)], ...], Meta(max_length=64)]


class ExtraDevices(Model, frozen=True, kw_only=True):
    """Additional device nodes for every container that has a GPU.

    A node that lacks a device goes without it. gpuyard installs no drivers for these devices.
    """

    gdrcopy: Annotated[bool, doc("Add /dev/gdrdrv, for GDRCopy. Default: false.")] = False
    gds: Annotated[
        bool,
        doc(
            "Add /dev/nvidia-fs*, /run/udev and /etc/cufile.json, for GPUDirect Storage. Default: "
            "false."
        ),
    ] = False
    infiniband: Annotated[
        bool,
        doc("Add /dev/infiniband/uverbs* and /dev/infiniband/rdma_cm, for RDMA. Default: false."),
    ] = False
    nvswitch: Annotated[bool, doc("Add /dev/nvidia-nvswitch*. Default: false.")] = False
    imex_channels: Annotated[
        ImexChannels,
        doc("The IMEX channels to add, for NVLink between nodes. Usually [0]. Default: none."),
    ] = ()
