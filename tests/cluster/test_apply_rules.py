"""What the API server itself refuses, for people who use plain kubectl."""

import pytest

from gpuyard.api import names
from gpuyard.api.schema import without_empty
from gpuyard.kube import kinds
from gpuyard.kube.errors import Invalid
from gpuyard.model.policy import read_policy
from tests.cluster.policy_api import policy_api

UUID = "GPU-0a1b2c3d-0000-4000-8000-0123456789ab"
GPU = {"resource": "nvidia.com/gpu", "replicas": 2}


def manifest(spec):
    head = {"apiVersion": names.API_VERSION, "kind": "GpuPolicy"}
    return {**head, "metadata": {"name": "rules"}, "spec": spec}


@pytest.fixture(scope="module")
def cluster(control_plane):
    with policy_api(control_plane) as cluster:
        yield cluster


@pytest.mark.parametrize(
    ("spec", "said"),
    [
        ({"nodeSelector": {"nvidia.com/gpu.count": "8"}}, "select on a different label"),
        ({"nodeSelector": {"nvidia.com/gpu.product": "T4-SHARED"}}, "plain name"),
        ({"sharing": [GPU | {"resource": "gpu"}]}, "name nvidia.com/gpu or a slice"),
        ({"sharing": [GPU | {"rename": "example.com/x"}]}, "up to 40 characters"),
        ({"sharing": [GPU | {"replicas": 1}]}, "greater than or equal to 2"),
        ({"sharing": [GPU | {"gpus": ["0"]}]}, "should match"),
        ({"sharing": [GPU | {"gpus": [0]}, GPU]}, "two sharing rules"),
        ({"exclude": [256]}, "less than or equal to 255"),
        ({"driver": {"version": "latest"}}, "580.178.04"),
        ({"driver": {"upgrade": {"maxUnavailable": 0}}}, "greater than or equal to 1"),
        ({"driver": {"upgrade": {"maxUnavailable": "101%"}}}, "should match"),
    ],
)
def test_the_server_refuses_what_nodes_would(cluster, spec, said):
    assert read_policy("rules", 1, spec).error
    with pytest.raises(Invalid, match=said):
        cluster.api("apply", manifest(spec), dry_run=True)


def test_the_server_refuses_slices_on_a_card_without_mig(cluster):
    entry = {"devices": "all", "mig-enabled": False, "mig-devices": {"1g.10gb": 1}}
    with pytest.raises(Invalid, match="needs mig-enabled"):
        cluster.api("apply", manifest({"mig": {"layouts": {"a": [entry]}}}), dry_run=True)


@pytest.mark.parametrize(
    "spec",
    [
        {},
        {"nodeSelector": {"nvidia.com/gpu.product": "T4", "nvidia.com/mig.capable": "true"}},
        {"sharing": [GPU | {"gpus": [0], "rename": ""}, GPU | {"gpus": [1, UUID]}]},
        {"sharing": [GPU, GPU | {"resource": "nvidia.com/mig-1g.10gb.me"}], "exclude": [0, UUID]},
        {"driver": {"version": "", "upgrade": {"maxUnavailable": "100%"}}},
        {"mig": {"layouts": {"a": [{"devices": [0], "mig-enabled": False, "mig-devices": None}]}}},
    ],
)
def test_the_server_accepts_what_nodes_would(cluster, spec):
    assert not read_policy("rules", 1, spec).error
    assert without_empty(cluster.api("apply", manifest(spec), dry_run=True)["spec"]) == spec


def test_kubectl_shows_a_gpunodes_state_in_the_columns(cluster):
    ready = {"type": "Ready", "status": "False", "reason": "NoDriver", "message": "Install one."}
    driver = {"version": "580.1", "cudaVersion": "13.0", "root": "/"}
    status = {"conditions": [ready], "summary": "8xH200", "driver": driver}
    cluster.create({"apiVersion": names.API_VERSION, "kind": "GpuNode", "metadata": {"name": "n"}})
    cluster.api("patch", kinds.GPU_NODE, "n", {"status": status}, subresource="status")
    head, row = map(str.split, cluster.sandbox.kubectl("get", "gpunode/n").stdout.splitlines())
    assert head == ["NAME", "READY", "GPUS", "DRIVER", "POLICY", "REASON", "AGE"]
    assert row[:-1] == ["n", "False", "8xH200", "580.1", "NoDriver"]


def test_kubectl_shows_numbers_in_the_columns(cluster):
    cluster.api("apply", manifest({"priority": 7}))
    try:
        status = {"status": {"nodes": 3, "applied": 2}}
        cluster.api("patch", kinds.GPU_POLICY, "rules", status, subresource="status")
        row = cluster.sandbox.kubectl("get", "gpupolicy", "rules", "--no-headers").stdout
        assert row.split()[:4] == ["rules", "7", "3", "2"]
    finally:
        cluster.api("delete", kinds.GPU_POLICY, "rules")
