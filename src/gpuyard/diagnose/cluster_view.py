"""The whole cluster at one moment: its nodes, pools and policies, and the pods that need room."""

import asyncio
import time
from collections import defaultdict
from collections.abc import Mapping, Sequence

from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api import names
from gpuyard.api.policy import PolicySpec
from gpuyard.diagnose import gpunodes
from gpuyard.diagnose.gpunodes import NodeReport
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.kube.objects import GpuPolicy, GpuPool
from gpuyard.kube.pod_detail import PodDetail
from gpuyard.model.physical_devices import limited_to_one
from gpuyard.model.policy import layout_name
from gpuyard.model.report import hardware_of
from gpuyard.planner.node.predict import cuts_on_demand
from gpuyard.planner.scaleup import NodeGroupOption
from gpuyard.planner.scheduling import NodeInfo
from gpuyard.snapshot import own_pods
from gpuyard.snapshot.pods import node_info, with_partitions
from gpuyard.snapshot.pools import DaemonSet, read_pools, scale_up_options

_UNFINISHED = "status.phase!=Succeeded,status.phase!=Failed"


class ClusterView(Struct, frozen=True, kw_only=True):
    """`pods` are by node, with those that wait for one under the empty name."""

    nodes: Sequence[NodeReport]
    policies: Mapping[str, GpuPolicy]
    pods: Mapping[str, Sequence[PodDetail]]
    controller_ready: bool
    now: float
    pools: Sequence[GpuPool] = ()
    sources: Sequence[NodeGroupOption] = ()
    # Why the installed image would not start on a new node, if that is to be expected.
    broken_image: str = ""
    # Pods in the phase Failed, where `read` was asked for them.
    failed: Sequence[PodDetail] = ()

    def policy(self, node: NodeReport) -> PolicySpec:
        """That which the node's agent says it runs."""
        running = self.policies.get(node.status.policy.name) if node.status.policy else None
        return running.read().spec if running else PolicySpec()

    def host(self, node: NodeReport, *, empty: bool = False) -> NodeInfo:
        """The node as the planner sees it now or, with `empty`, once all its pods have ended."""
        pods, spec = () if empty else self.pods.get(node.name, ()), self.policy(node)
        host = node_info(node.node, pods)
        on_demand = cuts_on_demand(spec, layout_name(spec, node.node.metadata.labels))
        if not on_demand or node.spec.hands_off or node.stale:
            return replace(host, limit_one=limited_to_one(hardware_of(node.status), spec))
        wanted = {} if empty else node.spec.on_demand
        return with_partitions(host, node.status, wanted, spec, pods, self.now)


async def read(client: Client, *, with_failed: bool = False) -> ClusterView:
    nodes = await gpunodes.read_all(client)
    pools, policies, pods, controllers = await asyncio.gather(
        read_pools(client),
        client.list(kinds.GPU_POLICY, GpuPolicy),
        client.list(kinds.POD, PodDetail, fields=_UNFINISHED),
        gpunodes.own_pods(client, names.CONTROLLER),
    )
    by_node = defaultdict(list)
    for pod in pods:
        if pod.consumes_resources:
            by_node[pod.spec.node_name].append(pod)
    only_ours = None if pools else names.NAMESPACE
    daemon_sets = await client.list(kinds.DAEMON_SET, DaemonSet, namespace=only_ours)
    ours = [pod for pod in pods if pod.metadata.namespace == names.NAMESPACE]
    broken = own_pods.broken_image(own_pods.agent_image(daemon_sets), ours)
    failed = (
        await client.list(kinds.POD, PodDetail, fields="status.phase=Failed") if with_failed else []
    )
    now = time.time()
    for_sale = scale_up_options(pools, (each.read() for each in policies), daemon_sets, now)
    return ClusterView(
        nodes=nodes,
        policies={each.metadata.name: each for each in policies},
        pods=dict(by_node),
        controller_ready=any(pod.ready for pod in controllers),
        now=now,
        pools=pools,
        sources=own_pods.close_pools(for_sale, broken),
        broken_image=broken,
        failed=failed,
    )
