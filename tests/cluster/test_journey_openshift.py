"""From no GPU node to a GPU pod and back on OpenShift's kinds, with the controller in its pod."""

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.clouds import openshift
from tests.clouds.openshift.cluster import ZONES
from tests.cluster.helpers import Cluster, eventually, pod
from tests.cluster.pools import Machines
from tests.commands import gpuyard

pytestmark = pytest.mark.slow


@pytest.fixture
def cluster(start_sandbox):
    with start_sandbox(NodeSpec("worker", "none")) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


@pytest.fixture
def rig(cluster):
    with Machines(cluster.sandbox) as machines, openshift.rig(cluster.sandbox, machines) as rig:
        yield rig


def test_a_pod_gets_one_node_in_a_zone_that_has_the_type_and_the_node_goes_again(cluster, rig):
    def pool(*arguments):
        result = gpuyard("pool", *arguments, sandbox=cluster.sandbox)
        assert result.exit_code == 0, result.output
        return " ".join(result.output.split())

    def nodes():
        return cluster.api("list", kinds.NODE, dict, labels=f"{names.POOL_LABEL}=gpus")

    def replicas():
        sets = cluster.api("list", kinds.MACHINE_SET, dict, labels=names.POOL_LABEL)
        return [each["spec"]["replicas"] for each in sets]

    rig.withhold_type(ZONES[0])
    before = rig.inventory()
    said = pool("create", "gpus", *rig.flags, "--max=3", "--idle-timeout=2s")
    assert "Zones and quota are not checked" in said
    assert replicas() == [0, 0, 0]

    name = cluster.create(pod(None))
    cluster.wait_phase(name, "Running", seconds=240)
    assert "NVIDIA L4" in cluster.shell(name, "nvidia-smi -L")
    (node,) = nodes()
    assert cluster.pod(name)["spec"]["nodeName"] == node["metadata"]["name"]
    assert replicas() == [0, 1, 0]
    assert "not supported in your requested Availability Zone" in pool("list")

    cluster.delete(name)
    eventually(lambda: not nodes() and replicas() == [0, 0, 0], 120)
    assert rig.controllers.launched == [ZONES[1]]
    pool("delete", "gpus", "--yes")
    assert rig.inventory() == before
