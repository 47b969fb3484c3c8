"""GpuNode: what one node's GPUs are, and how they are doing."""

from typing import Annotated, Literal

from gpuyard.api.meta import Conditions, Model, doc

DRIVER_READY = "DriverReady"
VALIDATED = "Validated"
READY = "Ready"

GpuState = Literal["Ready", "Waiting", "Unusable"]


class GpuStatus(Model, frozen=True, kw_only=True):
    """One NVIDIA card on the PCI bus, whether or not the driver can use it."""

    address: Annotated[str, doc("PCI address.")]
    state: Annotated[GpuState, doc("Only Ready GPUs are offered to pods.")]
    reason: Annotated[str, doc("Why it is in that state, as one CamelCase word.")]
    message: Annotated[str, doc("The cause and the next step, for people.")] = ""
    index: Annotated[int | None, doc("The index that nvidia-smi shows.")] = None
    uuid: Annotated[str, doc("The UUID, which is also its device ID in kubelet.")] = ""
    product: Annotated[str, doc("The model's name.")] = ""
    memory_mib: Annotated[int, doc("Total memory in MiB.")] = 0
    numa_node: Annotated[int | None, doc("The NUMA node that it is attached to.")] = None


class DriverStatus(Model, frozen=True, kw_only=True):
    """The NVIDIA driver in use."""

    version: str
    cuda_version: Annotated[str, doc("The newest CUDA version that it supports.")]
    root: Annotated[str, doc("The directory on the node that holds its files.")]


class GpuNodeStatus(Model, frozen=True, kw_only=True):
    """Written by the node's agent."""

    conditions: Conditions = ()
    summary: Annotated[str, doc("The GPUs by model, such as `8 x NVIDIA H200`.")] = ""
    gpus: tuple[GpuStatus, ...] = ()
    driver: DriverStatus | None = None
    resources: Annotated[dict[str, int], doc("Healthy devices by resource name.")] = {}  # noqa: RUF012
    injection: Annotated[str, doc("How containers get their GPUs: `cdi` or `mounts`.")] = ""
    agent_version: str = ""
