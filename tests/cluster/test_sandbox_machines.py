"""Nodes that come and go as a cloud's do."""

import pytest

from gpuyard.api import names
from gpuyard.errors import GpuyardError
from gpuyard.kube import kinds
from gpuyard.model.workload import Taint
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import Cluster, eventually
from tests.cluster.pools import Machines, outside_controller


@pytest.fixture(scope="module")
def cluster(start_sandbox):
    with start_sandbox() as sandbox, Cluster(sandbox) as cluster:
        yield cluster


def test_nodes_register_with_their_identity_and_come_and_go_together(cluster):
    labels = {"topology.kubernetes.io/zone": "a", "node-role.kubernetes.io/worker": "", "x": "y"}
    taint = {"key": "held", "value": "back", "effect": "NoSchedule"}
    with Machines(cluster.sandbox) as machines:
        for name in ("ip-1.internal", "ip-2.internal", "brief"):
            machines.boot(name, "none", f"mock:///{name}", labels, [taint])
        machines.end("brief")
        for name in ("ip-1.internal", "ip-2.internal"):
            spec = eventually(lambda name=name: cluster.node(name))["spec"]
            assert (spec["providerID"], taint in spec["taints"]) == (f"mock:///{name}", True)
            eventually(lambda name=name: labels.items() <= cluster.labels(name).items())
    assert (cluster.api("list", kinds.NODE, dict), cluster.sandbox.nodes()) == ([], [])


def test_a_taint_that_kubelet_could_never_register_is_refused(cluster):
    with pytest.raises(GpuyardError, match="Sometimes"):
        cluster.sandbox.add_node(NodeSpec("bad", "none", taints=[Taint("a", "b", "Sometimes")]))
    assert cluster.sandbox.nodes() == []


def test_the_controller_leads_from_outside_also_after_a_kill(cluster):
    def lease():
        return cluster.get(kinds.LEASE, names.CONTROLLER, names.NAMESPACE).get("spec", {})

    with outside_controller(cluster.sandbox, {}) as controller:
        eventually(lambda: lease().get("holderIdentity", "").startswith("outside-"))
        controller.kill()
        last = lease()["renewTime"]
        controller.start()
        eventually(lambda: lease()["renewTime"] > last)
