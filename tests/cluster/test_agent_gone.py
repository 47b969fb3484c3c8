"""A node whose agent is killed or cannot start attracts no pods, and causes no scale-up."""

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import Cluster, eventually, is_ready, pod
from tests.cluster.kills import QUEUED, fresh_agent, refused_after_kill
from tests.cluster.pools import ask_provider, delete_pool, sandbox_pool
from tests.commands import as_json, findings, gpuyard

TYPO = "gpuyard.local/gpuyard:typo"


@pytest.fixture(scope="module")
def running(start_sandbox):
    with start_sandbox(NodeSpec("gpu", "l4:2")) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


@pytest.fixture
def cluster(running):
    with fresh_agent(running, "gpu"):
        yield running


@pytest.fixture
def pool(cluster):
    sandbox_pool(cluster, "spare", "t4:1", labels={"spare": "yes"})
    eventually(lambda: cluster.get(kinds.GPU_POOL, "spare").get("status", {}).get("offer"))
    yield "spare"
    cluster.clear()
    delete_pool(cluster, "spare")


def pool_size(cluster, pool):
    return sum(group.size for group in ask_provider(cluster, pool, lambda it: it.groups()))


def why(cluster, name):
    return as_json("why", name, sandbox=cluster.sandbox)[1]


def test_a_killed_agent_costs_at_most_one_queued_pod_for_the_free_gpu(cluster):
    assert refused_after_kill(cluster, "gpu", whole_container=False) <= 1
    assert cluster.allocatable("gpu") == 2


def test_the_controller_saves_the_queue_when_the_whole_container_is_killed(cluster):
    assert refused_after_kill(cluster, "gpu", whole_container=True) < QUEUED / 4
    cluster.wait_reason("gpu", "Ready", "Offered")


def test_the_free_gpus_of_a_node_with_no_agent_cause_no_scale_up(cluster, pool):
    def select(system):
        patch = {"spec": {"template": {"spec": {"nodeSelector": {"kubernetes.io/os": system}}}}}
        cluster.api("patch", kinds.DAEMON_SET, names.AGENT, patch, namespace=names.NAMESPACE)

    select("none")
    try:
        assert cluster.wait_reason("gpu", "Ready", "AgentNotRunning")["status"] == "False"
        waiting = cluster.create(pod(None))
        cluster.wait_unschedulable(waiting)
        # The reconcile that rejects this later pod has seen the first pod too.
        too_large = cluster.create(pod(None, gpus=3))
        eventually(lambda: cluster.events(too_large, "NoPool"))
        assert pool_size(cluster, pool) == 0
        assert why(cluster, waiting)["reason"] == "AgentNotReady"
    finally:
        select("linux")
    cluster.wait_phase(waiting, "Running")
    cluster.wait_reason("gpu", "Ready", "Offered")
    assert pool_size(cluster, pool) == 0


@pytest.mark.slow
def test_an_image_that_does_not_start_causes_no_scale_up_and_a_rollback_fixes_it(cluster, pool):
    sandbox, old = cluster.sandbox, cluster.agent("gpu")["metadata"]["name"]
    assert gpuyard("install", "--image", TYPO, "--no-wait", sandbox=sandbox).exit_code == 0
    try:
        eventually(lambda: "AgentImageBroken" in findings(as_json("doctor", sandbox=sandbox)[1]))
        assert not as_json("status", sandbox=sandbox)[1]["nodes"][0]["stale"]
        assert not as_json("top", sandbox=sandbox)[1]["nodes"][0].get("error")
        elsewhere = cluster.create(pod(None, spec={"nodeSelector": {"spare": "yes"}}))
        eventually(lambda: cluster.events(elsewhere, "AgentImageBroken"))
        answer = why(cluster, elsewhere)
        assert (answer["reason"], TYPO in answer["cause"]) == ("AgentImageBroken", True)
        cluster.delete(elsewhere)

        cluster.api("delete", kinds.POD, old, namespace=names.NAMESPACE)
        eventually(
            lambda: TYPO in cluster.wait_reason("gpu", "Ready", "AgentNotRunning")["message"]
        )
        waiting = cluster.create(pod(None))
        cluster.wait_unschedulable(waiting)
        answer = why(cluster, waiting)
        assert (answer["reason"], TYPO in answer["cause"]) == ("AgentNotReady", True)
        assert TYPO in as_json("status", sandbox=sandbox)[1]["nodes"][0]["stale"]
    finally:
        result = gpuyard("install", "--rollback", sandbox=sandbox)
    assert result.exit_code == 0, result.output
    assert is_ready(cluster.agent("gpu"))
    cluster.wait_phase(waiting, "Running")
    assert pool_size(cluster, pool) == 0
