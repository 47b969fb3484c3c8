"""The race in Kubernetes' DaemonSet controller that stalls a surge. Tests write pods' statuses."""

import asyncio
import time

import pytest

from gpuyard.api import names
from gpuyard.api.meta import timestamp
from gpuyard.controller.node.agent_rollout import AgentRolloutController
from gpuyard.controller.state.informers import Informers
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from gpuyard.snapshot.own_pods import NAME_LABEL
from tests.cluster.helpers import Cluster, eventually

HERE = {"namespace": names.NAMESPACE}
MIN_READY_SECONDS = 5
# How much later the second pod counts as ready. It outlasts any lag of a busy controller manager.
LATER_SECONDS = 15

pytestmark = pytest.mark.slow


def daemon_set(image):
    labels = {NAME_LABEL: names.AGENT}
    pod = {
        "containers": [{"name": "agent", "image": image}],
        "tolerations": [{"operator": "Exists"}],
    }
    return {
        "apiVersion": "apps/v1",
        "kind": "DaemonSet",
        "metadata": {"name": names.AGENT, **HERE},
        "spec": {
            "selector": {"matchLabels": labels},
            "template": {"metadata": {"labels": labels}, "spec": pod},
            "minReadySeconds": MIN_READY_SECONDS,
            "updateStrategy": {"rollingUpdate": {"maxSurge": 2, "maxUnavailable": 0}},
        },
    }


@pytest.fixture
def cluster(start_sandbox):
    with start_sandbox(install=False) as sandbox, Cluster(sandbox) as cluster:
        sandbox.kubectl("create", "namespace", names.NAMESPACE)
        for name in "ab":
            status = {"allocatable": {"pods": "9"}}
            cluster.create(
                {"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}, "status": status}
            )
        yield cluster


def test_a_rollout_goes_on_after_kubernetes_has_lost_a_pods_timer(cluster):
    def pods(image):
        return {
            each["spec"]["nodeName"]: each["metadata"]["name"]
            for each in cluster.api("list", kinds.POD, dict, **HERE)
            if each["spec"]["containers"][0]["image"] == image and "nodeName" in each["spec"]
            if "deletionTimestamp" not in each["metadata"]
        }

    def roll_out(image):
        cluster.api("apply", daemon_set(image))
        return eventually(lambda: len(found := pods(image)) == 2 and found)

    def set_ready(name, since):
        ready = {"type": "Ready", "status": "True", "lastTransitionTime": timestamp(since)}
        patch = {"status": {"phase": "Running", "conditions": [ready]}}
        cluster.api("patch", kinds.POD, name, patch, subresource="status", **HERE)

    for name in roll_out("old").values():
        set_ready(name, time.time() - 60)
    new, now = roll_out("new"), time.time()
    # As if b became ready after a: the only timer that Kubernetes keeps ends before b's time.
    set_ready(new["a"], now - MIN_READY_SECONDS - 2)
    set_ready(new["b"], now + LATER_SECONDS)
    eventually(lambda: pods("old").keys() == {"b"})
    time.sleep(max(0, now + LATER_SECONDS + MIN_READY_SECONDS + 2 - time.time()))
    assert pods("old").keys() == {"b"}, "Kubernetes no longer loses the timer"

    async def run_controller():
        async with Client(cluster.sandbox.connection()) as client, asyncio.TaskGroup() as tasks:
            informers = Informers(client, "")
            controller = AgentRolloutController(informers)
            running = [tasks.create_task(each.run()) for each in (informers.pods, controller)]
            await asyncio.to_thread(eventually, lambda: not pods("old"), 30)
            for task in running:
                task.cancel()

    asyncio.run(run_controller())
