"""The driver on OpenShift, against a real API server. No kubelet runs its pods."""

import asyncio

import pytest

from gpuyard.api import names
from gpuyard.api.driver import DRIVER, DRIVER_ROLLOUT
from gpuyard.controller.drivers import DriverController
from gpuyard.controller.state.informers import Informers as Caches
from gpuyard.kube import kinds
from gpuyard.kube.client import Client
from tests.cluster.helpers import Cluster

RHCOS = "418.94.202501221327-0"
TOOLKIT = f"quay.example/release@sha256:{'1' * 64}"
# OpenShift serves this kind from a server of its own, so there is no real CRD for it.
IMAGE_STREAMS = {
    "apiVersion": kinds.CRD.api_version,
    "kind": kinds.CRD.kind,
    "metadata": {"name": "imagestreams.image.openshift.io"},
    "spec": {
        "group": "image.openshift.io",
        "scope": "Namespaced",
        "names": {"kind": "ImageStream", "plural": "imagestreams"},
        "versions": [
            {
                "name": "v1",
                "served": True,
                "storage": True,
                "schema": {
                    "openAPIV3Schema": {
                        "type": "object",
                        "x-kubernetes-preserve-unknown-fields": True,
                    }
                },
            }
        ],
    },
}


@pytest.fixture
def cluster(start_sandbox):
    with start_sandbox(install=False) as sandbox, Cluster(sandbox) as cluster:
        cluster.create(IMAGE_STREAMS)
        sandbox.install()
        sandbox.kubectl("create", "namespace", "openshift")
        sandbox.kubectl("wait", "--for=condition=Established", "crd", "--all")
        yield cluster


def add_node(cluster, name, rhcos):
    cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": {"name": name}})
    gpu_node = {"apiVersion": names.API_VERSION, "kind": "GpuNode", "metadata": {"name": name}}
    cluster.create(gpu_node)
    missing = {"type": "DriverReady", "status": "False", "reason": "DriverMissing"}
    status = {
        "host": {"osId": "rhcos", "osVersion": "4.18", "ostreeVersion": rhcos},
        "conditions": [missing | {"lastTransitionTime": "2020-01-01T00:00:00Z"}],
    }
    cluster.api("apply", gpu_node | {"status": status}, subresource="status")


async def run_drivers(sandbox, until):
    """Runs the controller until the nodes' rollouts have these reasons."""
    async with Client(sandbox.connection(), names.CONTROLLER) as client:
        caches = Caches(client, "unused")
        async with asyncio.timeout(60), asyncio.TaskGroup() as tasks:
            running = [tasks.create_task(caches.run())]
            await caches.synced()
            running.append(tasks.create_task(DriverController(caches).run()))
            while until != {
                node.metadata.name: said.reason
                for node in caches.gpu_nodes.values()
                for said in node.status.conditions
                if said.type == DRIVER_ROLLOUT
            }:
                await asyncio.sleep(0.05)
            for task in running:
                task.cancel()


def test_a_node_gets_the_toolkit_of_its_version_or_is_told_that_there_is_none(cluster):
    tags = [{"name": RHCOS, "from": {"kind": "DockerImage", "name": TOOLKIT}}]
    metadata = {"name": "driver-toolkit", "namespace": "openshift"}
    stream = {"apiVersion": "image.openshift.io/v1", "kind": "ImageStream", "metadata": metadata}
    cluster.create(stream | {"spec": {"tags": tags}})
    policy = {"apiVersion": names.API_VERSION, "kind": "GpuPolicy", "metadata": {"name": "all"}}
    driver = {"version": "580.178.04", "image": "own.example/driver", "imagePullSecrets": ["own"]}
    cluster.create(policy | {"spec": {"driver": driver}})
    add_node(cluster, "known", RHCOS)
    add_node(cluster, "newer", "418.94.999-0")

    asyncio.run(run_drivers(cluster.sandbox, {"known": "Starting", "newer": "ImageUnavailable"}))

    (pod,) = cluster.api("list", kinds.POD, dict, labels=f"app.kubernetes.io/name={DRIVER}")
    main, toolkit = pod["spec"]["containers"]
    assert pod["spec"]["nodeName"] == "known"
    assert pod["spec"]["imagePullSecrets"] == [{"name": "own"}]
    assert main["image"] == "own.example/driver:580.178.04-rhcos4.18"
    assert main["command"] == ["ocp_dtk_entrypoint", "nv-ctr-run-with-dtk"]
    assert toolkit["image"] == TOOLKIT
    assert {"name": "RHCOS_VERSION", "value": RHCOS} in toolkit["env"]
    for container in (main, toolkit):
        mounts = {mount["mountPath"] for mount in container["volumeMounts"]}
        assert "/mnt/shared-nvidia-driver-toolkit" in mounts
    assert "no tag for RHCOS 418.94.999-0" in cluster.condition("newer", DRIVER_ROLLOUT)["message"]
