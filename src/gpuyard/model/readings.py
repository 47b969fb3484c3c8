"""The measurements of a GPU that the agent's metrics are made from."""

from msgspec import Struct

# Measurements by dcgm-exporter's metric name without `DCGM_FI_`, in dcgm-exporter's units.
# Measurements that a GPU does not support are absent.
Values = dict[str, float]


class Process(Struct, frozen=True):
    """A process that runs on a GPU. `memory_bytes` is None if the driver does not report it."""

    pid: int
    memory_bytes: int | None
    # The ID of the GPU instance that the process runs in, if the GPU is in MIG mode.
    instance: int | None


class Reading(Struct, frozen=True):
    """The measurements of one GPU, and of its GPU instances, at one moment."""

    card: Values
    # By GPU instance ID.
    instances: dict[int, Values]
    # None if the GPU cannot list its processes.
    processes: list[Process] | None
