"""The API of a sandbox's simulated cloud: ConfigMaps on the sandbox's own API server."""

from typing import Any, Literal

import msgspec
from msgspec import Struct

from gpuyard.api.pool import PoolTaint

NAMESPACE = "sandbox-cloud"
# The ConfigMap that holds the Region. No group has a dot in its name.
REGION = "sandbox.region"
# Every group's ConfigMap has this label, and this finalizer until its machines are gone.
GROUP_MARK = "gpuyard.io/sandbox-group"
KEY = "json"

FaultKind = Literal["stock-out", "quota", "slow-boot", "never-join", "no-driver", "driver-mismatch"]


class Fault(Struct, frozen=True):
    """A simulated failure of new machines."""

    kind: FaultKind
    seconds: float = 0  # of a slow boot


class Region(Struct, frozen=True, kw_only=True):
    """The settings that all simulated machines share.

    If `boots` is false, machines are only recorded, and no node starts for them.
    """

    allocatable: dict[str, int]
    labels: dict[str, str]
    boots: bool = True
    fault: Fault | None = None  # of groups that have none of their own


class Instance(Struct, frozen=True, kw_only=True):
    """A simulated machine, with the name of its Node.

    It keeps the fault that its group had when it was created.
    """

    name: str
    created: float
    state: Literal["up", "failed", "deleting"] = "up"
    fault: Fault | None = None
    error: str = ""

    @property
    def provider_id(self) -> str:
        return f"sandbox:///{self.name}"


class InstanceGroup(Struct, frozen=True, kw_only=True):
    """A simulated node group.

    The cloud creates or deletes instances until `size` of them are not `deleting`.
    """

    gpus: str
    zone: str
    max: int
    min: int = 0
    size: int = 0
    labels: dict[str, str] = {}
    taints: tuple[PoolTaint, ...] = ()
    offer: dict[str, int] = {}  # the devices that a new node advertises, by resource
    pool: str = ""  # the pool that created it
    owner: str = ""  # another autoscaler that scales it
    fault: Fault | None = None
    instances: tuple[Instance, ...] = ()
    shortage: Literal["", "stock-out", "quota"] = ""  # why it has fewer than `size`


def data(value: Region | InstanceGroup) -> dict[str, str]:
    return {KEY: msgspec.json.encode(value).decode()}


def group_of(config_map: Any) -> InstanceGroup:
    return msgspec.json.decode(config_map["data"][KEY], type=InstanceGroup)


def region_of(config_map: Any) -> Region:
    return msgspec.json.decode(config_map["data"][KEY], type=Region)


def new_group(name: str, group: InstanceGroup) -> dict[str, Any]:
    marks = {"labels": {GROUP_MARK: ""}, "finalizers": [GROUP_MARK]}
    metadata = {"name": name, "namespace": NAMESPACE, **marks}
    return {"apiVersion": "v1", "kind": "ConfigMap", "metadata": metadata, "data": data(group)}


def update(config_map: Any, value: Region | InstanceGroup) -> dict[str, Any]:
    """A merge patch that is refused if somebody else has written since `config_map` was read."""
    version = config_map["metadata"]["resourceVersion"]
    return {"metadata": {"resourceVersion": version}, "data": data(value)}
