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

# No alarm below these counts: all GPUs of one machine can fail together, and so can two or three
# GPUs of a very small cluster.
_MIN_NODES = 2
_MIN_GPUS = 4
# Faults that accumulate over a longer time are taken to have separate causes.
_WINDOW_SECONDS = 600
_RETRY_SECONDS = 30


class FaultAlarmController:
    """Keeps the alarm's metric, and adds an Event to each GpuNode that has the fault."""

    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._queue = WorkQueue("alarms", self._reconcile)
        self._gpu_counts: dict[str, int] = {}
        self._total = 0
        # By node, the reason and the time of each GPU's fault.
        self._faults: dict[str, list[tuple[str, int]]] = {}
        self._alarms: dict[str, int] = {}
        # By node, the alarms that already have an Event.
        self._announced: dict[str, set[str]] = {}

    async def run(self) -> None:
        self._cluster.subscribe(kinds.GPU_NODE, self._changed)
        try:
            await self._queue.run()
        finally:
            _ALARM.clear()

    def _changed(self, name: str) -> None:
        node = self._cluster.gpu_nodes.get(name)
        gpus = node.status.gpus if node else ()
        before = self._gpu_counts.pop(name, 0), self._faults.pop(name, [])
        faults = [(gpu.fault, gpu.fault_since) for gpu in gpus if gpu.fault]
        self._total += len(gpus) - before[0]
        if gpus:
            self._gpu_counts[name] = len(gpus)
        if faults:
            self._faults[name] = faults
        if before != (len(gpus), faults):
            self._update_alarms()
        if faults or name in self._announced:
            self._queue.add(name)

    def _update_alarms(self) -> None:
        by_reason: dict[str, list[tuple[int, str]]] = {}
        for node, faults in self._faults.items():
            for reason, since in faults:
                by_reason.setdefault(reason, []).append((since, node))
        alarms = {}
        for reason, occurrences in by_reason.items():
            nodes = _largest_burst(occurrences)
            most = 2 * len(nodes) > self._total
            if most and len(nodes) >= _MIN_GPUS and len(set(nodes)) >= _MIN_NODES:
                alarms[reason] = len(nodes)
        if alarms.keys() != self._alarms.keys():
            for name in self._faults:
                self._queue.add(name)
        self._alarms = alarms
        _ALARM.clear()
        for reason, count in alarms.items():
            _ALARM.labels(reason).set(count)

    async def _reconcile(self, name: str) -> float | None:
        """Records an Event for each alarm that is new on the node, until each has been posted."""
        announced = self._announced.pop(name, set())
        raised = self._alarms.keys() & {reason for reason, _ in self._faults.get(name, ())}
        if not (raised and (node := self._cluster.gpu_nodes.get(name))):
            return None
        posted = self._announced[name] = raised & announced
        for reason in raised - announced:
            message = (
                f"{self._alarms.get(reason, 0)} of {self._total} GPUs report {reason}, and are "
                "withdrawn. Look for a common cause, such as the driver, the cooling or the power."
            )
            if await self._cluster.record(node, "FaultAlarm", message, warning=True):
                posted.add(reason)
        return None if posted == raised else _RETRY_SECONDS


def _largest_burst(faults: list[tuple[int, str]]) -> list[str]:
    """Finds the window with the most (time, node) faults, and returns the node of each fault."""
    faults = sorted(faults)
    spans = (
        range(first, bisect_left(faults, (since + _WINDOW_SECONDS, "")))
        for first, (since, _) in enumerate(faults)
    )
    return [faults[at][1] for at in max(spans, key=len)]
