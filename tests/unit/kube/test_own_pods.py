"""What the states of gpuyard's own pods say about a node, an image and a rollout."""

import msgspec
import pytest

from gpuyard.api import names
from gpuyard.kube.pod_detail import PodDetail
from gpuyard.snapshot import own_pods

GPU = names.GPU_RESOURCE
RUNNING = {"running": {}}
STATES = {
    "serving": {"state": RUNNING, "started": True},
    "creating": {"state": {"waiting": {"reason": "ContainerCreating"}}},
    "unpulled": {"state": {"waiting": {"reason": "ImagePullBackOff"}}},
    "killed": {"state": {"terminated": {"exitCode": 137}}},
    "crashing": {"state": {"waiting": {"reason": "CrashLoopBackOff"}}, "restartCount": 1},
    "between-crashes": {"state": RUNNING, "restartCount": 3},
}


def pod(state, image="new", component=names.AGENT, created="2026-01-01T00:00:00Z"):
    ready = {"type": "Ready", "status": str(state == "serving")}
    manifest = {
        "metadata": {"labels": {own_pods.NAME_LABEL: component}, "creationTimestamp": created},
        "spec": {"nodeName": "n", "containers": [{"image": image}]},
        "status": {"conditions": [ready], "containerStatuses": [STATES[state]]},
    }
    return msgspec.convert(manifest, PodDetail)


@pytest.mark.parametrize(
    ("old", "new", "serves"),
    [("serving", "serving", "old"), ("serving", "unpulled", "old"), ("killed", "serving", "new")],
)
def test_of_two_agents_on_a_node_the_older_serves_while_it_runs(old, new, serves):
    pods = [pod(new, "new", created="2026-01-02T00:00:00Z"), pod(old, "old")]
    assert own_pods.serving(pods).spec.containers[0].image == serves


@pytest.mark.parametrize(
    ("pods", "broken"),
    [
        ([], False),
        ([pod("creating")], False),
        ([pod("killed")], False),
        ([pod("unpulled"), pod("serving", "old")], True),
        ([pod("crashing")], True),
        ([pod("between-crashes")], True),
        ([pod("unpulled"), pod("serving")], False),
        ([pod("unpulled", "old")], False),
        ([pod("unpulled", component=names.CONTROLLER)], True),
        ([pod("crashing"), pod("serving", component=names.CONTROLLER)], True),
        ([pod("serving"), pod("crashing", component=names.CONTROLLER)], False),
    ],
)
def test_an_image_is_broken_if_it_fails_somewhere_and_starts_no_agent(pods, broken):
    assert bool(own_pods.broken_image("new", pods)) == broken


@pytest.mark.parametrize(
    ("crashing", "serving", "stops"), [(0, 0, False), (1, 0, False), (2, 2, True), (2, 20, False)]
)
def test_a_rollout_stops_for_many_crashes_and_not_for_a_few_bad_nodes(crashing, serving, stops):
    peers = [pod("crashing")] * crashing + [pod("serving")] * serving + [pod("creating")]
    assert bool(own_pods.crashing_rollout(peers)) == stops


def test_a_long_pull_error_keeps_its_reason_and_its_root_cause():
    chain = 'failed to pull image "registry.example/team/gpuyard:typo": ' * 8 + "no such host"
    waiting = {"state": {"waiting": {"reason": "ImagePullBackOff", "message": chain}}}
    unpulled = msgspec.convert({"status": {"containerStatuses": [waiting]}}, PodDetail)
    cause = own_pods.failure(unpulled)
    assert cause.startswith("ImagePullBackOff")
    assert cause.endswith("no such host")
    assert len(cause) < len(chain)


@pytest.mark.parametrize(
    ("old", "new", "stalled"),
    [
        ("serving", "unpulled", True),
        ("serving", "crashing", True),
        ("serving", "creating", False),
        ("serving", "serving", False),
        ("crashing", "serving", False),
        ("killed", "unpulled", False),
    ],
)
def test_an_upgrade_is_stalled_if_the_newer_agent_fails_beside_a_running_one(old, new, stalled):
    pods = [pod(new, "new", created="2026-01-02T00:00:00Z"), pod(old, "old")]
    assert bool(own_pods.stalled_upgrade(pods)) == stalled
