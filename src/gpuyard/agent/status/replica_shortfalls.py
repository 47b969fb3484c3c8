"""Finds containers that got several time-sliced replicas of the same GPU or slice."""

from collections import defaultdict
from collections.abc import Iterable, Iterator

from gpuyard.agent.status.events import NodeEvent
from gpuyard.model.allocations import DeviceAllocation


def shortfalls(allocations: Iterable[DeviceAllocation]) -> Iterator[NodeEvent]:
    """Yields an Event for each container that sees fewer devices than it asked for."""
    granted = defaultdict(list)
    for allocation in allocations:
        granted[allocation.pod, allocation.container, allocation.resource].append(allocation.uuid)
    for (pod, container, resource), uuids in granted.items():
        if (distinct := len(set(uuids))) < len(uuids):
            message = (
                f"Container {container} asked for {len(uuids)} of {resource}, which is "
                f"time-sliced, and sees {distinct} device{'s' * (distinct > 1)}: no other had a "
                "free replica. More replicas of a device give no more of its time or memory. If "
                "the container needs distinct GPUs, ask for a resource that is not shared."
            )
            yield NodeEvent(True, "FewerGpusThanRequested", message, (pod,))
