"""One budget for two reasons, and a reboot that drains, on real nodes."""

import pytest

from gpuyard.api import names
from gpuyard.api.disruption import HOLDS_ANNOTATION, REBOOT_TAINT
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import Cluster, eventually, is_ready, pod
from tests.commands import as_json, findings


@pytest.fixture
def cluster(start_sandbox):
    nodes = NodeSpec("a100", "a100-40gb:1"), NodeSpec("h100", "h100-80gb:1")
    with start_sandbox(*nodes) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


def start_service(cluster, node):
    """Runs a pod without GPUs from a Deployment, and returns the pod's name."""
    labels = {"app": "web"}
    spec = pod(node, gpus=0, spec={"restartPolicy": "Always"})["spec"]
    template = {"metadata": {"labels": labels}, "spec": spec}
    cluster.create(
        {
            "apiVersion": "apps/v1",
            "kind": "Deployment",
            "metadata": {"name": "web", "namespace": "default"},
            "spec": {"selector": {"matchLabels": labels}, "template": template},
        }
    )
    return eventually(lambda: ready_service_pods(cluster))[0]


def ready_service_pods(cluster):
    found = cluster.api("list", kinds.POD, dict, labels="app=web")
    return [each["metadata"]["name"] for each in found if is_ready(each)]


def has_ended(cluster, name):
    """Kubelet removes an evicted pod's object a moment after its containers have stopped."""
    found = cluster.pod(name)
    return not found or found["status"]["phase"] in ("Succeeded", "Failed")


def taints(cluster, node):
    return {each["key"] for each in cluster.node(node)["spec"].get("taints", ())}


def test_a_reboot_waits_for_another_nodes_eviction_and_then_drains_its_node(cluster):
    node, kubectl = cluster.sandbox.node("a100"), cluster.sandbox.kubectl
    program, rebooted = node.root / "sbin/reboot", node.root / "run/asked-to-reboot"
    program.unlink(missing_ok=True)
    program.write_text("#!/bin/sh\n: > /run/asked-to-reboot\n")
    program.chmod(0o755)
    node.machine.set_resettable(False)
    job = pod("h100")
    job["metadata"]["labels"] = {"app": "job"}
    kubectl("create", "pdb", "guard", "--selector=app=job", "--min-available=1")
    job, web = cluster.start(job), start_service(cluster, "a100")

    # Without mig.reboot, the mode stays pending, and doctor says so.
    cluster.set_layout("a100", "all-7g.40gb", until="pending")

    def doctor():
        return findings(as_json("doctor", sandbox=cluster.sandbox)[1])

    eventually(lambda: doctor().get("LayoutPending", {}).get("problem"))

    # The eviction on h100 takes the only place in the budget.
    cluster.set_policy(mig={"evict": True})
    cluster.set_layout("h100", "all-7g.80gb", until="pending")
    eventually(lambda: cluster.events(job, "EvictionRefused"))
    cluster.set_policy(mig={"evict": True, "reboot": True})
    eventually(lambda: cluster.events("a100", "RebootQueued"))
    assert not rebooted.exists()
    assert REBOOT_TAINT not in taints(cluster, "a100")
    assert ready_service_pods(cluster) == [web]

    kubectl("delete", "pdb", "guard")

    eventually(rebooted.exists, 120)
    assert cluster.layout("h100")["state"] == "success"
    assert cluster.layout("a100")["state"] == "rebooting"
    assert has_ended(cluster, job)
    assert has_ended(cluster, web)
    assert REBOOT_TAINT in taints(cluster, "a100")

    node.reboot()

    cluster.wait_allocatable("a100", 1, "nvidia.com/mig-7g.40gb")
    eventually(lambda: ready_service_pods(cluster), 120)
    assert HOLDS_ANNOTATION not in cluster.node("a100")["metadata"]["annotations"]
    assert not cluster.api("list", kinds.POD, dict, labels=f"{names.PLACEHOLDER_LABEL}=rebooting")
