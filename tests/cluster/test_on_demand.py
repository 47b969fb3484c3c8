"""Slices on demand, through the real scheduler and kubelets."""

import json
from datetime import datetime
from urllib.parse import parse_qs, urlsplit

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.model.physical_devices import resource_of
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import Cluster, eventually, pod

NODES = ("a", "b")


@pytest.fixture(scope="module")
def shared_cluster(start_sandbox):
    nodes = (NodeSpec(name, "h100-80gb:1") for name in NODES)
    with start_sandbox(*nodes) as sandbox, Cluster(sandbox) as cluster:
        for name in NODES:
            set_layout(cluster, name, "on-demand")
        yield cluster


@pytest.fixture
def cluster(shared_cluster):
    yield shared_cluster
    shared_cluster.clear()


def set_layout(cluster, node, layout):
    cluster.api("patch", kinds.NODE, node, {"metadata": {"labels": {names.LAYOUT_LABEL: layout}}})


def slices(cluster, node):
    (gpu,) = cluster.report(node)["gpus"]
    return sorted(each["profile"] for each in gpu.get("instances", []))


def generation(cluster, node):
    return cluster.get(kinds.GPU_NODE, node)["metadata"]["generation"]


def test_a_card_is_cut_beside_a_running_pod_then_merged_then_made_whole(cluster):
    first = cluster.start(pod("a", resource=resource_of("2g.20gb")))
    undisturbed = cluster.container(first)
    second = cluster.start(pod("a", resource=resource_of("1g.10gb"), gpus=2))
    assert slices(cluster, "a") == ["1g.10gb", "1g.10gb", "2g.20gb"]
    assert cluster.container(first) == undisturbed
    assert "node a" in eventually(lambda: cluster.events(second, "Slicing"))[0]["message"]

    cluster.clear()
    cluster.start(pod("a", resource=resource_of("7g.80gb")))
    assert slices(cluster, "a") == ["7g.80gb"]

    cluster.clear()
    cluster.start(pod("a"))
    assert cluster.report("a")["gpus"][0]["mig"] == "off"
    eventually(lambda: not cluster.api("list", kinds.POD, dict, labels=names.PLACEHOLDER_LABEL))


def test_a_pod_that_the_scheduler_refuses_on_one_node_is_served_on_another(cluster):
    rival = pod("a", resource=resource_of("1g.10gb"))
    rival["metadata"]["labels"] = {"app": "rival"}
    cluster.start(rival)
    apart = {
        "labelSelector": {"matchLabels": {"app": "rival"}},
        "topologyKey": "kubernetes.io/hostname",
    }
    affinity = {"podAntiAffinity": {"requiredDuringSchedulingIgnoredDuringExecution": [apart]}}
    before = [generation(cluster, node) for node in NODES]

    # The planner prefers the card that is already cut, where the scheduler will not have it.
    shy = cluster.start(pod(None, resource=resource_of("2g.20gb"), spec={"affinity": affinity}))

    assert cluster.pod(shy)["spec"]["nodeName"] == "b"
    assert [generation(cluster, node) for node in NODES] == [count + 1 for count in before]
    assert "Node a" in cluster.events(shy, "SchedulerRefused")[0]["message"]


def test_a_node_that_leaves_the_layout_keeps_no_entries(cluster):
    cluster.start(pod("b", resource=resource_of("2g.20gb")))
    assert cluster.get(kinds.GPU_NODE, "b")["spec"]["onDemand"]
    set_layout(cluster, "b", None)
    eventually(lambda: not cluster.get(kinds.GPU_NODE, "b").get("spec", {}).get("onDemand"))
    assert slices(cluster, "b") == ["2g.20gb"]
    set_layout(cluster, "b", "on-demand")


def requests(cluster, *verbs):
    """Those of gpuyard's own pods, from the API server's audit log."""
    *lines, _ = (cluster.sandbox.kubeconfig.parent / "logs/audit.log").read_text().split("\n")
    return [each for each in map(json.loads, lines) if each["verb"] in verbs]


def test_a_settled_cluster_writes_nothing_but_the_leaders_lease(cluster):
    def renewals_since_any_other_write():
        times = []
        for each in reversed(requests(cluster, "create", "update", "patch", "delete")):
            if each["objectRef"]["resource"] != "leases":
                break
            assert each["objectRef"]["name"] == names.CONTROLLER
            times.append(datetime.fromisoformat(each["stageTimestamp"]).timestamp())
        # Longer than between two polls of the GPUs' health, or two passes for a pod that waits.
        assert times, each
        assert times[0] - times[-1] > 12, each
        return True

    cluster.start(pod("a", resource=resource_of("2g.20gb")))
    cluster.wait_unschedulable(cluster.create(pod("a", resource=resource_of("7g.80gb"))))
    eventually(renewals_since_any_other_write, 120, every=1)


def test_an_agent_reads_only_its_own_nodes_objects_and_the_policies(cluster):
    seen = set()
    for each in requests(cluster, "get", "list", "watch"):
        if each["user"]["username"].endswith(names.AGENT):
            (node,) = each["user"]["extra"]["authentication.kubernetes.io/node-name"]
            query, what = parse_qs(urlsplit(each["requestURI"]).query), each["objectRef"]
            own = what.get("name") == node or query.get("fieldSelector") == [
                f"spec.nodeName={node}"
            ]
            seen.add((node, what["resource"], own))
    reads = ("nodes", True), ("gpunodes", True), ("pods", True), ("gpupolicies", False)
    assert seen == {(node, *read) for node in NODES for read in reads}
