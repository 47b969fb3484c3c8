"""The fault alarm: a warning that most of the cluster's GPUs got the same fault at once.

Such a fault probably has one cause, which no agent can see from its own node. The alarm only
warns: every faulty GPU stays withdrawn.
"""

from bisect import bisect_left

from prometheus_client import Gauge

from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.runtime.workqueue import WorkQueue

_ALARM = Gauge("gpuyard_fault_alarm", "GPUs with a fault that most of the cluster has.", ["reason"])

# All the cards of one machine can well fail together, as can two or three of a handful.
_FEWEST_NODES = 2
_FEWEST_GPUS = 4
# Faults that have piled up over a longer time are each a card's own.
_AT_ONCE_SECONDS = 600


class FaultAlarmController:
    """Keeps the alarm's metric, and adds an Event to each GpuNode that has the fault."""

    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._loop = WorkQueue("alarms", self._reconcile)
        self._sizes: dict[str, int] = {}
        self._total = 0
        # By node, the reason and the time of each GPU's fault.
        self._faults: dict[str, list[tuple[str, int]]] = {}
        self._alarms: dict[str, int] = {}
        # By node, the alarms that already have an Event.
        self._announced: dict[str, set[str]] = {}

    async def run(self) -> None:
        self._cluster.subscribe(kinds.GPU_NODE, self._changed)
        try:
            await self._loop.run()
        finally:
            _ALARM.clear()

    def _changed(self, name: str) -> None:
        node = self._cluster.gpu_nodes.get(name)
        gpus = node.status.gpus if node else ()
        before = self._sizes.pop(name, 0), self._faults.pop(name, [])
        faults = [(gpu.fault, gpu.fault_since) for gpu in gpus if gpu.fault]
        self._total += len(gpus) - before[0]
        if gpus:
            self._sizes[name] = len(gpus)
        if faults:
            self._faults[name] = faults
        if before != (len(gpus), faults):
            self._count()
        if faults or name in self._announced:
            self._loop.add(name)

    def _count(self) -> None:
        by_reason: dict[str, list[tuple[int, str]]] = {}
        for node, faults in self._faults.items():
            for reason, since in faults:
                by_reason.setdefault(reason, []).append((since, node))
        alarms = {}
        for reason, faults_of_it in by_reason.items():
            nodes = _largest_burst(faults_of_it)
            most = 2 * len(nodes) > self._total
            if most and len(nodes) >= _FEWEST_GPUS and len(set(nodes)) >= _FEWEST_NODES:
                alarms[reason] = len(nodes)
        if alarms.keys() != self._alarms.keys():
            for name in self._faults:
                self._loop.add(name)
        self._alarms = alarms
        _ALARM.clear()
        for reason, count in alarms.items():
            _ALARM.labels(reason).set(count)

    async def _reconcile(self, name: str) -> None:
        announced = self._announced.pop(name, set())
        raised = self._alarms.keys() & {reason for reason, _ in self._faults.get(name, ())}
        if not (raised and (node := self._cluster.gpu_nodes.get(name))):
            return
        self._announced[name] = raised
        for reason in raised - announced:
            message = (
                f"{self._alarms.get(reason, 0)} of {self._total} GPUs report {reason}, and are "
                "withdrawn. Look for a common cause, such as the driver, the cooling or the power."
            )
            await self._cluster.record(node, "FaultAlarm", message, warning=True)


def _largest_burst(faults: list[tuple[int, str]]) -> list[str]:
    """Of (time, node) pairs, the nodes of the most that came at once."""
    faults = sorted(faults)
    spans = (
        range(first, bisect_left(faults, (since + _AT_ONCE_SECONDS, "")))
        for first, (since, _) in enumerate(faults)
    )
    return [faults[at][1] for at in max(spans, key=len)]
