"""Reads every node with its GpuNode and its agent pod, and detects stale reports."""

import asyncio
from collections import defaultdict
from collections.abc import Iterable, Iterator, Mapping, Sequence

from msgspec import Struct

from gpuyard.api import gpunode, names
from gpuyard.api.gpunode import GpuNodeSpec, GpuNodeStatus, GpuStatus
from gpuyard.api.meta import Condition, find
from gpuyard.api.repair import RepairStep
from gpuyard.errors import GpuyardError
from gpuyard.install.labels import NAME_LABEL
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.errors import NotFound
from gpuyard.kube.objects import GpuNode, Meta, Node
from gpuyard.kube.pod_detail import PodDetail
from gpuyard.model.report_checks import sanitized_status
from gpuyard.runtime.suggestions import did_you_mean
from gpuyard.snapshot.own_pods import ROLL_BACK, absence, failure, serving, stalled_upgrade

SEE_AGENTS = f"See `kubectl -n {names.NAMESPACE} get pods -o wide`, and the agent's log."
MAINTENANCE = "Maintenance"
IN_MAINTENANCE = "Its GPUs are withdrawn for maintenance: its GpuNode has spec.maintenance set."


class RepairDescription(Struct, frozen=True, kw_only=True, rename="camel"):
    """What is wrong with a GPU, what happens next, and what the user should do."""

    cause: str
    step: RepairStep
    progress: str
    # Empty if the repair needs nobody, or if `progress` says what to do.
    next_step: str = ""
    # The pods that the repair evicts, as `namespace/name`.
    evicts: tuple[str, ...] = ()

    @property
    def message(self) -> str:
        return f"{self.cause} Repair step {self.step}: {self.progress}"


class NodeReport(Struct, frozen=True, kw_only=True):
    """A Node together with its agent's pod and the spec and status of its GpuNode."""

    node: Node
    agent: PodDetail | None = None
    stalled_upgrade: str = ""
    spec: GpuNodeSpec = GpuNodeSpec()
    status: GpuNodeStatus = GpuNodeStatus()
    # By GPU UUID. `diagnose.repairs` fills this in.
    repairs: Mapping[str, RepairDescription] = {}

    @property
    def gpu_node(self) -> GpuNode:
        return GpuNode(metadata=Meta(name=self.name), spec=self.spec, status=self.status)

    @property
    def name(self) -> str:
        return self.node.metadata.name

    @property
    def simulated(self) -> bool:
        return self.node.metadata.labels.get(names.SIMULATED_LABEL) == "true"

    @property
    def has_no_gpu(self) -> bool:
        return names.NO_GPU_LABEL in self.node.metadata.labels

    @property
    def unreported(self) -> bool:
        """Whether no agent has reported yet if the node has GPUs."""
        return not self.status.gpus and not self.has_no_gpu

    @property
    def down(self) -> bool:
        return not self.node.status.ready

    @property
    def stale(self) -> str:
        """Why `status` may be out of date, or "" while the agent is keeping it current."""
        if self.down:
            return "the node is not Ready"
        if (why := absence(self.agent)) or not self.agent:
            return why
        # An agent that reports a broken driver is unready on purpose, and still reports.
        if self.agent.ready or self.failing(gpunode.DRIVER_READY):
            return ""
        return f"its agent {self.agent.metadata.name} is not ready"

    @property
    def agent_fix(self) -> str:
        """The next step for the user if the agent is not working."""
        return f"{SEE_AGENTS} {ROLL_BACK}" if self.agent and failure(self.agent) else SEE_AGENTS

    def condition(self, type: str) -> Condition | None:
        return find(self.status.conditions, type)

    def failing(self, type: str) -> Condition | None:
        """Returns the condition of this type if its status is False."""
        found = self.condition(type)
        return found if found and found.status == "False" else None

    def is_under_repair(self, gpu: GpuStatus) -> bool:
        """Returns whether the controller has stored a repair of the GPU that has not ended."""
        record = self.spec.repairs.get(gpu.uuid)
        return record is not None and record.step != "Recovered"

    def holders(self, gpu: GpuStatus) -> list[str]:
        """Returns the pods that use a GPU, or any slice of it."""
        return sorted(
            {pod for uuid, _ in devices(gpu) for pod in self.status.holders.get(uuid, ())}
        )

    def holders_of_faulty(self, gpu: GpuStatus) -> set[str]:
        """Returns the pods on a GPU that is out of service, or else on its faulty slices."""
        if gpu.state == "Unusable":
            return set(self.holders(gpu))
        slices = gpu.withheld if gpu.fault else ()
        return {pod for uuid in slices for pod in self.status.holders.get(uuid, ())}


def devices(gpu: GpuStatus) -> Iterator[tuple[str, str]]:
    """Yields the UUID and profile name of a GPU, whose name is "", and of each of its slices."""
    yield gpu.uuid, ""
    for instance in sorted(gpu.instances, key=lambda each: each.start):
        yield from ((each.uuid, each.name) for each in instance.slices)


def end_maintenance(node: str) -> str:
    """Returns the advice on how to end a node's maintenance."""
    patch = '{"spec":{"maintenance":null}}'
    return f"When that is over: `kubectl patch gpunode {node} --type merge -p '{patch}'`."


def gpu_name(gpu: GpuStatus) -> str:
    return f"GPU {gpu.address if gpu.index is None else gpu.index}"


async def read(
    client: Client, only: Sequence[str] = (), *, cached: bool = False
) -> list[NodeReport]:
    """Reads the reports that `select` returns."""
    return select(await read_all(client, cached=cached), only)


def select(reports: Sequence[NodeReport], only: Sequence[str]) -> list[NodeReport]:
    """Returns the nodes named in `only`, or else all that may have GPUs."""
    by_name = {each.name: each for each in reports}
    for name in only:
        if name not in by_name:
            raise GpuyardError(f"The cluster has no node {name!r}.", _suggest(name, by_name))
    if only:
        return [by_name[name] for name in dict.fromkeys(only)]
    return [each for each in reports if not each.has_no_gpu]


async def read_all(client: Client, *, cached: bool = False) -> list[NodeReport]:
    """Returns a report for every node, using three list requests.

    With `cached`, the GpuNodes may be out of date, so use them only for display.
    """
    nodes, gpu_nodes, agents = await asyncio.gather(
        client.list(kinds.NODE, Node), _gpu_nodes(client, cached), own_pods(client, names.AGENT)
    )
    agents_on = defaultdict(list)
    for pod in agents:
        agents_on[pod.spec.node_name].append(pod)
    reports = []
    for node in sorted(nodes, key=lambda each: each.metadata.name):
        own = gpu_nodes.get(node.metadata.name, GpuNode())
        pods = agents_on[node.metadata.name]
        reports.append(
            NodeReport(
                node=node,
                agent=serving(pods),
                stalled_upgrade=stalled_upgrade(pods),
                spec=own.spec,
                status=sanitized_status(own.status),
            )
        )
    return reports


async def own_pods(client: Client, component: str) -> list[PodDetail]:
    """Lists the pods of one of gpuyard's components, such as the agent."""
    labels = f"{NAME_LABEL}={component}"
    return await client.list(kinds.POD, PodDetail, namespace=names.NAMESPACE, labels=labels)


class NotInstalled(GpuyardError):
    """The cluster has no GpuNode CRD."""

    def __init__(self) -> None:
        super().__init__(
            "gpuyard is not installed on this cluster.",
            "Check the context, or run `gpuyard install`.",
        )


async def _gpu_nodes(client: Client, cached: bool) -> dict[str, GpuNode]:
    try:
        found = await client.list(kinds.GPU_NODE, GpuNode, cached=cached)
    except NotFound:
        raise NotInstalled from None
    return {each.metadata.name: each for each in found}


def _suggest(name: str, known: Iterable[str]) -> str:
    return did_you_mean(name, known) or "`gpuyard status` lists the GPU nodes."
