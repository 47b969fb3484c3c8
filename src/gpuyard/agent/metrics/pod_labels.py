"""The labels that identify pods in the metrics. No other label may hold a tenant's names."""

from collections.abc import Mapping

from gpuyard.agent.metrics.families import labels
from gpuyard.model.allocations import DeviceAllocation


class PodLabels:
    """Builds the pod labels of one scrape: names if it is authorized, and otherwise only UIDs.

    A UID is random, so only somebody who may read the pod can tell whose it is. Withheld labels are
    empty rather than absent, like those of a device that no pod holds.
    """

    def __init__(self, pod_uids: Mapping[str, str], *, authorized: bool) -> None:
        self._authorized = authorized
        # The empty name stands for the processes of no known pod.
        self._uids = {"": "", **{pod: uid for uid, pod in pod_uids.items()}}

    def owner(self, holder: DeviceAllocation | None) -> str:
        """Returns dcgm-exporter's labels for the container that has a device to itself."""
        if not (holder and self._authorized):
            return labels(namespace="", pod="", container="")
        namespace, _, name = holder.pod.partition("/")
        return labels(namespace=namespace, pod=name, container=holder.container)

    def pod(self, pod: str) -> str | None:
        """Returns the labels for `namespace/name`, or None if they need a UID that is unknown."""
        if self._authorized:
            # Prometheus may rename the first two to exported_*. It keeps the third, for our rules.
            namespace, _, name = pod.partition("/")
            return labels(namespace=namespace, pod=name, holder=pod)
        return labels(namespace="", pod="", holder=self._uids[pod]) if pod in self._uids else None

    def container(self, holder: DeviceAllocation) -> str:
        """Returns the `container` label of an allocation."""
        return labels(container=holder.container if self._authorized else "")
