"""What a card was doing at one moment."""

from msgspec import Struct

# By dcgm-exporter's name less its `DCGM_FI_`, in its unit. What a card cannot give is absent.
Values = dict[str, float]


class Process(Struct, frozen=True):
    pid: int
    memory_bytes: int | None
    # The GPU instance that it runs in, on a MIG card.
    instance: int | None


class Reading(Struct, frozen=True):
    card: Values
    # By GPU instance ID.
    instances: dict[int, Values]
    # None if the card does not list them.
    processes: list[Process] | None
