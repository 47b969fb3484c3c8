"""Slices on demand: tells each node's agent how to cut its GPUs for the pods that wait."""

import asyncio
import logging
import time
from collections.abc import Callable, Mapping, Sequence
from typing import NamedTuple, TypeVar

from msgspec.structs import replace

from gpuyard.api.gpunode import AppliedPolicy
from gpuyard.api.mig import MigConfig
from gpuyard.controller.state.informers import Informers
from gpuyard.controller.state.nominations import Nomination
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import GpuNode, Node
from gpuyard.model.isolation import isolate
from gpuyard.model.pods import PodInfo
from gpuyard.model.policy import layout_name
from gpuyard.model.report_checks import INVALID_REPORT, vetted
from gpuyard.planner.node.predict import cuts_on_demand
from gpuyard.planner.scheduling import NodeInfo, Reason, ScheduleResult, plan
from gpuyard.runtime.workqueue import WorkQueue
from gpuyard.snapshot.pods import node_info, pod_info, with_partitions

log = logging.getLogger(__name__)

T = TypeVar("T")

# Pods become overdue and tries run out with no event to say so.
_LOOK_AGAIN_SECONDS = 3
# So does a pod turn out to be a service.
_VIEW_SECONDS = 300
# After an exception, unless the node changes first.
_LEFT_OUT_SECONDS = 60
# Of the other reasons, the scheduler's own Event says as much.
_WORTH_AN_EVENT = (Reason.NOT_OFFERED, Reason.NEEDS_RESET, Reason.NO_ROOM, Reason.DRAINING)


class _View(NamedTuple):
    """A node for the planner, what the scheduler sees free on it, and the entries to keep."""

    host: NodeInfo
    offered: Mapping[str, int]
    standing: dict[str, MigConfig]
    expires: float


class PendingPod(NamedTuple):
    uid: str
    workload: PodInfo
    tries: Nomination
    # The reasons of the Events that it has had, so that a long wait adds no more.
    told: set[str]


class OnDemandMigController:
    """Plans for the whole cluster in one pass. Writes and Events follow in loops of their own."""

    def __init__(self, cluster: Informers) -> None:
        self._cluster = cluster
        self._passes = WorkQueue("slices", self._pass, workers=1)
        self._writes = WorkQueue("slice-writes", self._write, workers=16)
        self._events = WorkQueue("slice-events", self._record)
        self._warnings = WorkQueue("slice-warnings", self._warn)
        # By node: until when it is left out of planning, and the Event that it is due.
        self._left_out: dict[str, float] = {}
        self._warning_of: dict[str, tuple[str, str]] = {}
        self._waiters: dict[str, PendingPod] = {}
        self._views: dict[str, _View] = {}
        # Nodes that may hold an entry which nobody needs, even when no pod waits.
        self._to_tidy: set[str] = set()
        # Decided, and not yet in the cache. Planning from the cache would cut twice for one pod.
        self._decided: dict[str, dict[str, MigConfig]] = {}
        self._generations: dict[str, int] = {}
        self._news: dict[str, list[tuple[str, str, bool]]] = {}
        cluster.subscribe(kinds.POD, self._pod_changed)
        cluster.subscribe_by_node(
            self._node_changed, kinds.NODE, kinds.GPU_NODE, kinds.GPU_POLICY, kinds.POD
        )

    async def run(self) -> None:
        async with asyncio.TaskGroup() as tasks:
            for loop in (self._passes, self._writes, self._events, self._warnings):
                tasks.create_task(loop.run())

    def waiting(self, now: float) -> list[PodInfo]:
        """The pods that ask for devices and have no node."""
        return [
            replace(w.workload, rejected_nodes=w.tries.refused(now)) for w in self._waiters.values()
        ]

    def host(self, name: str) -> NodeInfo | None:
        """A GPU node for the planner, with the cuts that have been decided for it."""
        view = self._view_of(name)
        return view.host if view else None

    async def hosts(self) -> list[NodeInfo]:
        return [view.host for view in (await self._look(self._all())).values()]

    async def calculate(
        self, compute: Callable[[Sequence[NodeInfo]], T], hosts: Sequence[NodeInfo]
    ) -> T:
        """Runs a planner in a thread, without any node that makes the planner raise."""
        result, failed = await asyncio.to_thread(isolate, compute, hosts)
        for host, error in failed:
            self._leave_out(host.name, error)
        return result

    def tell(
        self, key: str, reason: str, message: str, *, warning: bool = False, about: str = ""
    ) -> None:
        """Adds an Event to a waiting pod, once for each `reason` and `about`."""
        if (waiter := self._waiters.get(key)) and reason + about not in waiter.told:
            waiter.told.add(reason + about)
            self._news.setdefault(key, []).append((reason, message, warning))
            self._events.add(key)

    def _pod_changed(self, key: str) -> None:
        pod, old = self._cluster.pods.get(key), self._waiters.pop(key, None)
        unbound = pod and not (pod.spec.node_name or pod.metadata.deletion_timestamp)
        if pod and unbound and pod.consumes_resources and pod.asks_for_gpus:
            new = PendingPod(pod.metadata.uid, pod_info(pod), Nomination(), set())
            same = old and old.uid == new.uid
            self._waiters[key] = old._replace(workload=new.workload) if old and same else new
        if old or key in self._waiters:
            self._passes.add("")

    def _node_changed(self, name: str) -> None:
        self._views.pop(name, None)
        self._left_out.pop(name, None)
        if self._cluster.gpu_nodes.get(name):
            self._to_tidy.add(name)
            self._passes.add("")
        else:
            # The next GpuNode of this name counts its generations from 1 again.
            self._forget(name)

    async def _pass(self, _: str) -> float | None:
        began = time.monotonic()
        untidy, self._to_tidy = {name for name in self._to_tidy if self._entries(name)}, set()
        views = await self._look(self._all() if self._waiters else untidy)
        now, waiters = time.time(), {}
        # With pools, it matters on any node that the scheduler refuses a pod.
        if (
            cutting := any(v.host.on_demand_gpus for v in views.values())
        ) or self._cluster.pools.values():
            waiters = {k: w for k, w in self._waiters.items() if not w.tries.resting(now)}
        pods = [replace(w.workload, rejected_nodes=w.tries.refused(now)) for w in waiters.values()]
        hosts = [view.host for view in views.values()]
        result = await self.calculate(lambda usable: plan(pods, usable, now), hosts)
        for name, view in views.items():
            self._decide(name, view.standing | result.changes.get(name, {}))
        self._to_tidy |= result.changes.keys()
        for waiter in waiters.values():
            self._follow(waiter, result, views, now, cutting)
        # On a large and busy cluster, this leaves half of the time to everything else.
        await asyncio.sleep(time.monotonic() - began)
        return _LOOK_AGAIN_SECONDS if self._waiters else None

    def _all(self) -> set[str]:
        return {each.metadata.name for each in self._cluster.gpu_nodes.values()}

    async def _look(self, names: set[str]) -> dict[str, _View]:
        views = {}
        for count, name in enumerate(sorted(names), start=1):
            if view := self._view_of(name):
                views[name] = view
            if not count % 200:
                await asyncio.sleep(0)
        return views

    def _view_of(self, name: str) -> _View | None:
        node, gpu_node = self._cluster.nodes.get(name), self._cluster.gpu_nodes.get(name)
        if not (node and gpu_node) or self._left_out.get(name, 0) > time.time():
            return None
        if name not in self._views or self._views[name].expires < time.time():
            try:
                self._views[name] = self._view(node, gpu_node)
            except Exception as error:
                self._leave_out(name, error)
                return None
        return self._views[name]

    def _leave_out(self, name: str, error: Exception) -> None:
        log.error("Planning for node %s failed", name, exc_info=error)
        self._left_out[name] = time.time() + _LEFT_OUT_SECONDS
        message = (
            f"No GPU is cut on this node, because planning with its report fails: {error!r:.200}. "
            "Restart its agent. If that does not help, report it with the controller's log."
        )
        self._warning_of[name] = "NotPlanned", message
        self._warnings.add(name)

    async def _warn(self, name: str) -> None:
        warning, gpu_node = self._warning_of.pop(name, None), self._cluster.gpu_nodes.get(name)
        if warning and gpu_node:
            await self._cluster.record(gpu_node, *warning, warning=True)

    def _view(self, node: Node, gpu_node: GpuNode) -> _View:
        name, status, now = node.metadata.name, gpu_node.status, time.time()
        pods = [pod for pod in self._cluster.pods_on(name) if pod.consumes_resources]
        host, entries = node_info(node, pods), self._entries(name)
        view = _View(host, host.free, entries, now + _VIEW_SECONDS)
        policy = self._cluster.policy_of(name).policy
        applied = AppliedPolicy(name=policy.name, generation=policy.generation)
        # Until the agent runs this policy, its exclusions and sharing are not the node's.
        if status.policy != (applied if policy.name else None) or gpu_node.spec.hands_off:
            return view
        if not cuts_on_demand(policy.spec, layout_name(policy.spec, node.metadata.labels)):
            return view._replace(standing={})
        if invalid := [gpu for gpu in vetted(status).gpus if gpu.reason == INVALID_REPORT]:
            self._warning_of[name] = INVALID_REPORT, invalid[0].message
            self._warnings.add(name)
        host = with_partitions(host, status, entries, policy.spec, pods, now)
        # A drain stands only for as long as each pass asks for it again.
        kept = {gpu.uuid for gpu in status.gpus} - {
            b.uuid for b in host.on_demand_gpus if b.reserved_for
        }
        return view._replace(host=host, standing={u: entries[u] for u in entries if u in kept})

    def _entries(self, name: str) -> dict[str, MigConfig]:
        gpu_node = self._cluster.gpu_nodes.get(name)
        written = self._generations.get(name)
        if not gpu_node or (written is not None and gpu_node.metadata.generation >= written):
            self._forget(name)
        return self._decided.get(name, gpu_node.spec.on_demand) if gpu_node else {}

    def _forget(self, name: str) -> None:
        self._decided.pop(name, None)
        self._generations.pop(name, None)

    def _decide(self, name: str, entries: dict[str, MigConfig]) -> None:
        if entries != self._entries(name):
            self._decided[name] = entries
            self._generations.pop(name, None)
            self._node_changed(name)
            self._writes.add(name)

    async def _write(self, name: str) -> None:
        entries, gpu_node = self._entries(name), self._cluster.gpu_nodes.get(name)
        if gpu_node and name in self._decided:
            generation = await _put(self._cluster.client, gpu_node, entries)
            if self._decided.get(name) is entries:
                self._generations[name] = generation

    def _follow(
        self,
        waiter: PendingPod,
        result: ScheduleResult,
        views: dict[str, _View],
        now: float,
        cutting: bool,
    ) -> None:
        pod, tries = waiter.workload, waiter.tries
        node = result.expected.get(pod.key, "")
        offered = bool(node) and _fits(pod, views[node])
        if tries.overdue(node, offered, now):
            # The scheduler has passed over every node with these devices free, not only ours.
            tries.give_up((name for name in views if offered and _fits(pod, views[name])), now)
            reason, message = _given_up(node, offered)
            self.tell(pod.key, reason, message, warning=True)
            waiter.told.discard("Slicing")
            if not offered:
                # Or the devices that it has failed to make would lure the next pod too.
                self._decide(node, {})
            self._passes.add("")
        elif pod.key in result.needs_partitioning:
            self.tell(pod.key, "Slicing", f"A GPU of node {node} is being cut for this pod.")
        elif (
            (obstacle := result.unschedulable.get(pod.key))
            and obstacle.reason in _WORTH_AN_EVENT
            and cutting
        ):
            warning = obstacle.reason == Reason.NEEDS_RESET
            self.tell(pod.key, obstacle.reason, obstacle.message, warning=warning)

    async def _record(self, key: str) -> None:
        for reason, message, warning in self._news.pop(key, ()):
            if pod := self._cluster.pods.get(key):
                await self._cluster.record(pod, reason, message, warning=warning)


def _fits(pod: PodInfo, view: _View) -> bool:
    return all(view.offered.get(name, 0) >= amount for name, amount in pod.requests.items())


def _given_up(node: str, offered: bool) -> tuple[str, str]:
    then = "Other nodes will be tried, less and less often."
    if offered:
        cause = "the scheduler did not put the pod there. Its FailedScheduling Event says why"
        return Reason.REFUSED, f"Node {node} has the devices ready, and {cause}. {then}"
    cause = f"`kubectl describe gpunode {node}` says why"
    return "SlicingStalled", f"Node {node} has not made the devices: {cause}. {then}"


async def _put(client: Client, gpu_node: GpuNode, entries: Mapping[str, MigConfig]) -> int:
    """Replaces all entries, and returns the generation that has them."""
    kind, meta = kinds.GPU_NODE, gpu_node.metadata
    if entries:
        # The UID keeps this from creating a GpuNode that has just been deleted.
        metadata = {"name": meta.name, "uid": meta.uid}
        head = {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata}
        written = await client.apply({**head, "spec": {"onDemand": entries}})
    else:
        # Applying away the last field leaves a null spec, which the API server then refuses.
        written = await client.patch(kind, meta.name, {"spec": {"onDemand": None}})
    return int(written["metadata"]["generation"])
