"""Waits for the agents and the controller and, while they do not come, says why."""

import asyncio
import time
from typing import Any, NamedTuple

import msgspec

from gpuyard.api import gpunode, names
from gpuyard.api.meta import find
from gpuyard.errors import GpuyardError
from gpuyard.install.labels import NAME_LABEL, Progress, quiet
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import Condition, KubeStruct, Meta, MetadataOnly

_MOST_NODES_NAMED = 20
_POLL_SECONDS = 0.25
# Finding causes lists every agent and GpuNode, so it is done less often.
_EXPLAIN_SECONDS = 5


class _Counts(KubeStruct, frozen=True):
    observed_generation: int = 0
    # A DaemonSet's.
    desired_number_scheduled: int = 0
    updated_number_scheduled: int = 0
    number_ready: int = 0
    # A Deployment's.
    replicas: int = 0
    updated_replicas: int = 0
    available_replicas: int = 0


class _Spec(KubeStruct, frozen=True):
    replicas: int = 0


class Workload(KubeStruct, frozen=True):
    metadata: Meta = Meta()
    spec: _Spec = _Spec()
    status: _Counts = _Counts()

    @property
    def observed(self) -> bool:
        return self.status.observed_generation >= self.metadata.generation


class _State(KubeStruct, frozen=True):
    reason: str = ""
    message: str = ""


class _Container(KubeStruct, frozen=True):
    state: dict[str, _State] = msgspec.field(default_factory=dict)
    last_state: dict[str, _State] = msgspec.field(default_factory=dict)


class _Status(KubeStruct, frozen=True):
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[_Container, ...] = ()

    def condition(self, type: str) -> Condition:
        return find(self.conditions, type) or Condition()


class _Object(KubeStruct, frozen=True):
    """A Pod, or a GpuNode."""

    metadata: Meta = Meta()
    spec: dict[str, Any] = msgspec.field(default_factory=dict)
    status: _Status = _Status()


class Outcome(NamedTuple):
    agents: int
    standing_back: list[str]
    """The nodes that another device plugin serves."""


async def wait(client: Client, timeout: float, *, progress: Progress = quiet) -> Outcome:
    """Returns once all pods are of the newest version, and ready or standing back."""
    start = explained = time.monotonic()
    has_nodes = bool(await client.list(kinds.NODE, MetadataOnly))
    said: set[str] = set()
    while True:
        state, agents = await _state(client, has_nodes)
        lines, now = [state], time.monotonic()
        if agents is None and now - explained > _EXPLAIN_SECONDS:
            explained = now
            lines += [f"  {line}" for line in _shortened(await obstacles(client))]
        for line in (each for each in lines if each not in said):
            said.add(line)
            progress(line)
        if agents is not None:
            reports = await _reports(client)
            return Outcome(agents, [node for node, it in reports.items() if _stands_back(it)])
        if now - start > timeout:
            break
        await asyncio.sleep(_POLL_SECONDS)
    causes = _shortened(await obstacles(client))
    raise GpuyardError(
        "\n  ".join([f"The rollout is not complete after {timeout:g} s: {state}.", *causes]),
        "It goes on by itself. Follow it with `kubectl get gpunodes` and "
        f"`kubectl -n {names.NAMESPACE} get pods -o wide`. After an upgrade, "
        "`gpuyard install --rollback` goes back.",
    )


async def _state(client: Client, has_nodes: bool) -> tuple[str, int | None]:
    """How far the rollout is and, if it is complete, the number of agents."""
    here = names.NAMESPACE
    agents = await client.get(kinds.DAEMON_SET, names.AGENT, Workload, namespace=here)
    controller = await client.get(kinds.DEPLOYMENT, names.CONTROLLER, Workload, namespace=here)
    if not (agents.observed and controller.observed):
        return "Waiting for Kubernetes to act on the change", None
    wanted, updated = agents.status.desired_number_scheduled, agents.status.updated_number_scheduled
    ready = agents.status.number_ready
    state = f"{updated} of {wanted} agents up to date, {ready} ready"
    pods = controller.status
    counts = {pods.replicas, pods.updated_replicas, pods.available_replicas}
    if has_nodes and counts != {controller.spec.replicas}:
        return f"{state}; the controller is not ready", None
    return state, wanted if min(updated, ready) >= wanted else None


async def obstacles(client: Client) -> list[str]:
    """One line for each pod that is not ready, or else for pods that cannot be made."""
    reports = await _reports(client)
    causes = [
        f"the controller: {_cause(pod, _Status())}"
        for pod in await _unready(client, names.CONTROLLER)
    ]
    causes += sorted(
        f"{_node(pod)}: {_cause(pod, reports.get(_node(pod), _Status()))}"
        for pod in await _unready(client, names.AGENT)
    )
    if not causes:
        fields = "reason=FailedCreate"
        refusals = await client.list(kinds.EVENT, _State, namespace=names.NAMESPACE, fields=fields)
        causes = [each.message for each in refusals[-1:]]
    return [" ".join(each.split()) for each in causes]


async def _unready(client: Client, name: str) -> list[_Object]:
    labels = f"{NAME_LABEL}={name}"
    return [
        pod
        for pod in await client.list(kinds.POD, _Object, namespace=names.NAMESPACE, labels=labels)
        if pod.status.condition("Ready").status != "True" or pod.metadata.deletion_timestamp
    ]


async def _reports(client: Client) -> dict[str, _Status]:
    return {it.metadata.name: it.status for it in await client.list(kinds.GPU_NODE, _Object)}


def _stands_back(report: _Status) -> bool:
    return report.condition(gpunode.READY).reason == gpunode.OTHER_PLUGIN


def _shortened(lines: list[str]) -> list[str]:
    more = len(lines) - _MOST_NODES_NAMED
    return [*lines[:_MOST_NODES_NAMED], f"and {more} more"] if more > 0 else lines


def _node(pod: _Object) -> str:
    """Until it is scheduled, a DaemonSet's pod names its node only in its affinity."""
    match pod.spec:
        case {"nodeName": str(name)}:
            return name
        case {"affinity": {"nodeAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchFields": [{"values": [str(name)]}]}]
        }}}}:  # fmt: skip
            return name
    return pod.metadata.name


def _cause(pod: _Object, report: _Status) -> str:
    if pod.metadata.deletion_timestamp:
        return "the old pod has not stopped yet; check that the node is up"
    if (scheduled := pod.status.condition("PodScheduled")).status == "False":
        return _told(scheduled)
    # While the agent is not running, its GpuNode holds only what an earlier one said.
    for container in pod.status.container_statuses:
        if stopped := container.state.get("waiting") or container.state.get("terminated"):
            last = container.last_state.get("terminated", stopped)
            last_words = last.message.strip().rpartition("\n")[2] or stopped.message
            return _told(_State(stopped.reason, last_words))
    if not pod.status.container_statuses:
        return "kubelet has not started the pod; check that the node is up"
    if (ready := report.condition(gpunode.READY)).status in ("False", "Unknown"):
        return _told(ready)
    return f"the pod is not ready; see `kubectl -n {names.NAMESPACE} logs {pod.metadata.name}`"


def _told(state: _State | Condition) -> str:
    return ": ".join(filter(None, [state.reason, state.message]))
