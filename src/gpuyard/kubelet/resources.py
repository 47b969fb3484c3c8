"""Asks kubelet which devices it has, and which pods hold them."""

from pathlib import Path

from gpuyard.kubelet import podresources_pb2 as pb
from gpuyard.kubelet.rpc import KubeletError, call
from gpuyard.model.holders import Holder

_SERVICE = "/v1.PodResourcesLister"


class PodResources:
    def __init__(self, directory: Path) -> None:
        self._socket = directory / "kubelet.sock"

    async def allocatable(self) -> dict[str, set[str]]:
        """The IDs of the devices that kubelet takes to be healthy, held or not, by resource."""
        reply = await call(
            self._socket,
            f"{_SERVICE}/GetAllocatableResources",
            pb.AllocatableResourcesRequest(),
            pb.AllocatableResourcesResponse,
        )
        found: dict[str, set[str]] = {}
        for devices in reply.devices:
            found.setdefault(devices.resource_name, set()).update(devices.device_ids)
        return found

    async def holders(self) -> list[Holder]:
        """Of every resource. Init containers are left out, unless they are sidecars."""
        reply = await call(
            self._socket,
            f"{_SERVICE}/List",
            pb.ListPodResourcesRequest(),
            pb.ListPodResourcesResponse,
        )
        if not reply.pod_resources:  # Not even the one that asks.
            raise KubeletError("Kubelet has restarted, and has not taken up its pods yet.")
        return [
            Holder(
                pod=f"{pod.namespace}/{pod.name}",
                container=container.name,
                resource=devices.resource_name,
                id=id,
            )
            for pod in reply.pod_resources
            for container in pod.containers
            for devices in container.devices
            for id in devices.device_ids
        ]
