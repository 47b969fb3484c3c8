"""The fault alarm, which pauses repair while many of the cluster's GPUs have failed together.

Such faults probably have one cause, which no agent can see from its own node. Every faulty GPU
stays withdrawn.
"""

from collections import Counter
from collections.abc import Callable
from itertools import chain

from prometheus_client import Gauge

from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.planner.fault_alarm import FaultyGpu, failed_together, faulty_gpus
from gpuyard.runtime.text import join_truncated
from gpuyard.runtime.workqueue import WorkQueue

_ALARM = Gauge("gpuyard_fault_alarm", "GPUs that have failed together, by fault.", ["reason"])
_PAUSED = Gauge("gpuyard_repair_paused", "1 while the fault alarm pauses repair.")

_RETRY_SECONDS = 30


class FaultAlarmController:
    """Keeps the alarm and its metrics current, and adds an Event to each GpuNode behind it."""

    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._queue = WorkQueue("alarms", self._reconcile)
        self._subscribers: list[Callable[[str], None]] = []
        self._gpu_counts: dict[str, int] = {}
        self._total = 0
        self._faults: dict[str, list[FaultyGpu]] = {}
        self._alarm: list[FaultyGpu] = []
        # The nodes that have an Event about the present alarm.
        self._announced: set[str] = set()
        cluster.subscribe(kinds.GPU_NODE, self._changed)

    @property
    def is_raised(self) -> bool:
        """Whether evictions, reboots and replacements are paused."""
        return bool(self._alarm)

    def subscribe(self, callback: Callable[[str], None]) -> None:
        """Has `callback` called with the name of each faulty node when the alarm begins or ends."""
        self._subscribers.append(callback)

    async def run(self) -> None:
        try:
            await self._queue.run()
        finally:
            _ALARM.clear()
            _PAUSED.set(0)

    def _changed(self, name: str) -> None:
        node = self._cluster.gpu_nodes.get(name)
        count = len(node.status.gpus) if node else 0
        faults = faulty_gpus(name, node.spec, node.status) if node else []
        before = self._gpu_counts.pop(name, 0), self._faults.pop(name, [])
        self._total += count - before[0]
        if count:
            self._gpu_counts[name] = count
        if faults:
            self._faults[name] = faults
        if before != (count, faults):
            self._update_alarm()

    def _update_alarm(self) -> None:
        was_raised = self.is_raised
        self._alarm = failed_together(chain.from_iterable(self._faults.values()), self._total)
        _PAUSED.set(self.is_raised)
        _ALARM.clear()
        for reason, count in Counter(each.reason for each in self._alarm).items():
            _ALARM.labels(reason).set(count)
        nodes = {each.node for each in self._alarm}
        self._announced &= nodes
        for name in nodes - self._announced:
            self._queue.add(name)
        if was_raised != self.is_raised:
            for callback in self._subscribers:
                for name in self._faults:
                    callback(name)

    async def _reconcile(self, name: str) -> float | None:
        """Records the node's Event, until it has been posted."""
        node = self._cluster.gpu_nodes.get(name)
        if not node or name in self._announced or all(each.node != name for each in self._alarm):
            return None
        reasons = join_truncated(sorted({each.reason for each in self._alarm}))
        message = (
            f"{len(self._alarm)} of {self._total} GPUs have failed together ({reasons}), and stay "
            "out of service. Evictions, reboots and replacements are paused. Look for a common "
            "cause, such as the driver, the cooling or the power."
        )
        if not await self._cluster.record(node, "FaultAlarm", message, warning=True):
            return _RETRY_SECONDS
        self._announced.add(name)
        return None
