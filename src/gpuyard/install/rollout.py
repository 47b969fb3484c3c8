"""Waits for the agents and, if they do not come, finds out why."""

import asyncio
from collections.abc import Callable
from typing import Any

import msgspec

from gpuyard.api import gpunode, names
from gpuyard.errors import GpuyardError
from gpuyard.install.manifests import NAME_LABEL
from gpuyard.kube import kinds
from gpuyard.kube.cache import Cache
from gpuyard.kube.client import Client
from gpuyard.kube.objects import Condition, Meta, Slim

_MOST_NODES_NAMED = 20


class _Counts(Slim, frozen=True):
    observed_generation: int = 0
    desired_number_scheduled: int = 0
    updated_number_scheduled: int = 0
    number_available: int = 0


class DaemonSet(Slim, frozen=True):
    metadata: Meta = Meta()
    status: _Counts = _Counts()


class _State(Slim, frozen=True):
    reason: str = ""
    message: str = ""


class _Container(Slim, frozen=True):
    state: dict[str, _State] = msgspec.field(default_factory=dict)
    last_state: dict[str, _State] = msgspec.field(default_factory=dict)


class _Status(Slim, frozen=True):
    conditions: tuple[Condition, ...] = ()
    container_statuses: tuple[_Container, ...] = ()

    def condition(self, type: str) -> Condition:
        return next((each for each in self.conditions if each.type == type), Condition())


class _Object(Slim, frozen=True):
    """An agent's Pod, or a GpuNode."""

    metadata: Meta = Meta()
    spec: dict[str, Any] = msgspec.field(default_factory=dict)
    status: _Status = _Status()


async def wait(
    client: Client, timeout: float, *, progress: Callable[[str], None] = lambda line: None
) -> int:
    """Returns the number of agents once all are ready and of the newest version."""
    changed = asyncio.Event()
    cache = Cache(
        client,
        kinds.DAEMON_SET,
        DaemonSet,
        namespace=names.NAMESPACE,
        fields=f"metadata.name={names.AGENT}",
        on_change=lambda key: changed.set(),
    )
    state = "Kubernetes has not yet acted on the DaemonSet"
    try:
        async with asyncio.timeout(timeout), asyncio.TaskGroup() as tasks:
            watch = tasks.create_task(cache.run())
            while True:
                await changed.wait()
                changed.clear()
                agents = next(iter(cache.values()), None)
                if not agents or agents.status.observed_generation < agents.metadata.generation:
                    continue
                counts, wanted = agents.status, agents.status.desired_number_scheduled
                updated, ready = counts.updated_number_scheduled, counts.number_available
                state = f"{updated} of {wanted} agents up to date, {ready} ready"
                progress(state)
                if min(updated, ready) >= wanted:
                    watch.cancel()
                    return wanted
    except TimeoutError:
        causes = await obstacles(client)
    if len(causes) > _MOST_NODES_NAMED:
        causes[_MOST_NODES_NAMED:] = [f"and {len(causes) - _MOST_NODES_NAMED} more"]
    raise GpuyardError(
        "\n  ".join([f"The rollout is not complete after {timeout:g} s: {state}.", *causes]),
        "It goes on by itself. Follow it with `kubectl get gpunodes` and "
        f"`kubectl -n {names.NAMESPACE} get pods -o wide`.",
    )


async def obstacles(client: Client) -> list[str]:
    """One line for each node whose agent is not ready, or else for pods that cannot be made."""
    pods = await client.list(
        kinds.POD, _Object, namespace=names.NAMESPACE, labels=f"{NAME_LABEL}={names.AGENT}"
    )
    reports = {it.metadata.name: it.status for it in await client.list(kinds.GPU_NODE, _Object)}
    causes = sorted(
        f"{_node(pod)}: {' '.join(_cause(pod, reports.get(_node(pod), _Status())).split())}"
        for pod in pods
        if pod.status.condition("Ready").status != "True" or pod.metadata.deletion_timestamp
    )
    if causes:
        return causes
    fields = f"involvedObject.name={names.AGENT},reason=FailedCreate"
    refusals = await client.list(kinds.EVENT, _State, namespace=names.NAMESPACE, fields=fields)
    return [each.message for each in refusals[-1:]]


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
        return "the old agent has not stopped yet; check that the node is up"
    if (scheduled := pod.status.condition("PodScheduled")).status == "False":
        return _told(scheduled)
    # While the agent is not running, its GpuNode holds only what an earlier one said.
    for container in pod.status.container_statuses:
        if stopped := container.state.get("waiting") or container.state.get("terminated"):
            last = container.last_state.get("terminated", stopped)
            last_words = last.message.strip().rpartition("\n")[2] or stopped.message
            return _told(_State(stopped.reason, last_words))
    if not pod.status.container_statuses:
        return "kubelet has not started the agent; check that the node is up"
    if (ready := report.condition(gpunode.READY)).status in ("False", "Unknown"):
        return _told(ready)
    return f"the agent is not ready; see `kubectl -n {names.NAMESPACE} logs {pod.metadata.name}`"


def _told(state: _State | Condition) -> str:
    return ": ".join(filter(None, [state.reason, state.message]))
