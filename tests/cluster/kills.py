"""Kills an agent under a queue of pods, for the tests and the benchmark alike."""

import contextlib

from gpuyard.kube import kinds
from tests.cluster.helpers import eventually, kill, pod

QUEUED = 24


def refused_after_kill(cluster, node, *, whole_container):
    """How many queued pods kubelet refuses when the agent is killed and one of two GPUs frees.

    Returns once a queued pod runs on that GPU, or none is left to.
    """
    cluster.wait_allocatable(node, 2)
    ending, _ = cluster.start(pod(node)), cluster.start(pod(node))
    queued = [cluster.create(pod(node)) for _ in range(QUEUED)]
    cluster.wait_unschedulable(queued[-1])
    agent = cluster.agent(node)
    (process,) = cluster.processes_of(agent, "gpuyard.agent")
    first = cluster.processes_of(agent, "gpuyard.agent.supervisor") if whole_container else []

    kill([*first, process])
    cluster.delete(ending)

    def settled():
        pods = cluster.api("list", kinds.POD, dict, namespace="default")
        phases = [each["status"]["phase"] for each in pods if each["metadata"]["name"] in queued]
        return ("Running" in phases or "Pending" not in phases) and phases

    return eventually(settled).count("Failed")


@contextlib.contextmanager
def fresh_agent(cluster, node):
    """Afterwards the node has no pods, and an agent that kubelet would restart without delay."""
    try:
        yield
    finally:
        # The queue goes first, or it would take each GPU that is freed.
        cluster.sandbox.kubectl("delete", "pods", "--field-selector=spec.nodeName=", "--wait=false")
        cluster.clear()
        cluster.sandbox.node(node).restart("agent")
