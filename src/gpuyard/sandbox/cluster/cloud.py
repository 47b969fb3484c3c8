"""Sets up the sandbox's simulated cloud, and injects faults into it."""

import os
import platform
import re
from collections.abc import Callable
from pathlib import Path
from typing import Any, get_args

from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.providers import sandbox as objects
from gpuyard.api.providers.sandbox import Fault, FaultKind, Region
from gpuyard.errors import GpuyardError, UsageError
from gpuyard.sandbox.cluster import node_config
from gpuyard.sandbox.cluster.api import Api, Conflict

FAULTS = (*get_args(FaultKind), "clear")

CONFIG_MAPS = f"/api/v1/namespaces/{objects.NAMESPACE}/configmaps"
GROUPS = f"{CONFIG_MAPS}?labelSelector={objects.GROUP_MARK}"
_RBAC = f"/apis/rbac.authorization.k8s.io/v1/namespaces/{objects.NAMESPACE}"


class Cloud:
    """The simulated cloud, in which a GpuPool with the provider `sandbox` creates machines.

    The cloud's API is a set of ConfigMaps. `cloud_controller` boots the machines that they ask for.
    """

    def __init__(self, api: Api) -> None:
        self._api = api

    def open(self) -> None:
        """Creates the cloud's region, and the RBAC that lets the controller resize node groups."""
        metadata = {"metadata": {"name": objects.NAMESPACE}}
        rule = {"apiGroups": [""], "resources": ["configmaps"], "verbs": ["get", "list", "patch"]}
        binding = {
            "roleRef": {"kind": "Role", "name": objects.NAMESPACE},
            "subjects": [
                {"kind": "ServiceAccount", "name": names.CONTROLLER, "namespace": names.NAMESPACE}
            ],
        }
        region = {"metadata": {"name": objects.REGION}, "data": objects.data(_this_machine())}
        self._api.send("POST", "/api/v1/namespaces", metadata)
        self._api.send("POST", f"{_RBAC}/roles", {**metadata, "rules": [rule]})
        self._api.send("POST", f"{_RBAC}/rolebindings", {**metadata, **binding})
        self._api.send("POST", CONFIG_MAPS, region)

    def fault(self, target: str | None, kind: str, seconds: float = 0) -> None:
        """Makes later scale-ups of a pool, a node group or (with None) every group hit a fault.

        Only `slow-boot` takes `seconds`. `clear` does not repair machines that already exist.
        """
        if kind not in FAULTS:
            raise UsageError(f"A pool has no fault {kind!r}.", f"Use one of {', '.join(FAULTS)}.")
        if (kind == "slow-boot") != (seconds > 0):
            raise UsageError(
                "slow-boot needs seconds, and no other fault takes them.", "Write `slow-boot 30`."
            )
        fault = next((Fault(each, seconds) for each in get_args(FaultKind) if each == kind), None)
        pools = {
            each["metadata"]["name"]: objects.group_of(each).pool
            for each in self._api.send("GET", GROUPS)["items"]
        }
        chosen = [group for group, pool in pools.items() if target in (None, group, pool)]
        if target is None:
            self.change_region(fault=fault)
        elif not chosen:
            raise GpuyardError(
                f"The sandbox's cloud has no pool or group {target!r}.",
                f"Its groups: {', '.join(pools) or 'none'}.",
            )
        for group in chosen:
            self.change_group(group, fault=fault if target else None)

    def change_region(self, **fields: object) -> None:
        """Sets fields of the cloud's `Region`."""
        self._change(objects.REGION, lambda stored: replace(objects.region_of(stored), **fields))

    def change_group(self, name: str, **fields: object) -> None:
        """Sets fields of the `InstanceGroup` with this name."""
        self._change(name, lambda stored: replace(objects.group_of(stored), **fields))

    def _change(self, name: str, change: Callable[[Any], Any]) -> None:
        path = f"{CONFIG_MAPS}/{name}"
        while True:
            stored = self._api.send("GET", path)
            try:
                self._api.send("PATCH", path, objects.update(stored, change(stored)))
            except Conflict:
                continue
            return


def _this_machine() -> Region:
    """Returns the region, with the allocatable resources that every sandbox node reports.

    Those are the whole machine's, less huge pages and kubelet's eviction threshold.
    """
    kib = dict(re.findall(r"(\w+): +(\d+) kB", Path("/proc/meminfo").read_text()))
    memory = (int(kib["MemTotal"]) - int(kib.get("Hugetlb", 0))) << 10
    return Region(
        allocatable={
            "cpu": 1000 * (os.cpu_count() or 1),
            "memory": memory - node_config.EVICTION_BYTES,
            "pods": node_config.MAX_PODS,
        },
        labels={
            "kubernetes.io/os": "linux",
            "kubernetes.io/arch": "arm64" if platform.machine() == "aarch64" else "amd64",
            names.SIMULATED_LABEL: "true",
        },
    )
