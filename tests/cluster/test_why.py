"""Brings about each cause that `gpuyard why` knows, and asks it."""

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import GPU, Cluster, eventually, pod
from tests.commands import as_json, findings, gpuyard

SMALL, LARGE = "nvidia.com/mig-1g.5gb", "nvidia.com/mig-7g.40gb"
NEVER = {"key": "zone", "operator": "In", "values": ["moon"]}
AFFINITY = {
    "nodeAffinity": {
        "requiredDuringSchedulingIgnoredDuringExecution": {
            "nodeSelectorTerms": [{"matchExpressions": [NEVER]}]
        }
    }
}


def asking(**more):
    return pod("plain", gpus=0, resources={"limits": {GPU: "1", **more}})


# A pod, the reason, and what the answer must hold. None of them gets in another's way.
LASTING = {
    "slice name": (pod("", resource="nvidia.com/mig-1g.6gb"), "NoSuchResource", f"is {SMALL};"),
    "domain": (pod("", resource="nvida.com/gpu"), "NoSuchResource", f"nearest name is {GPU}"),
    "selector": (pod("", spec={"nodeSelector": {"pool": "h10"}}), "NodeSelector", "pool=h100"),
    "label": (pod("", spec={"nodeSelector": {"rack": "7"}}), "NodeSelector", "the label rack"),
    "affinity": (pod("", spec={"affinity": AFFINITY}), "NodeAffinity", "affinity"),
    "gate": (pod("", spec={"schedulingGates": [{"name": "queue"}]}), "SchedulingGated", "queue"),
    "too many": (pod("plain", gpus=3), "TooMany", "The most is 2"),
    "cpu": (asking(cpu="900"), "InsufficientResource", "900 CPU"),
    "memory": (asking(memory="9000Gi"), "InsufficientResource", "9000.0 GiB"),
    "volume": (
        pod(
            "plain", spec={"volumes": [{"name": "v", "persistentVolumeClaim": {"claimName": "x"}}]}
        ),
        "NotAboutGpus",
        'persistentvolumeclaim "x" not found',
    ),
    "no gpu, no node": (pod("nowhere", gpus=0), "NotAboutGpus", "asks for no GPU"),
    "cuda": (pod("plain", "nvidia-smi; sleep 3600", gpus=0), "NoGpuRequested", f"{GPU}: 1"),
    "crash": (pod("plain", "exit 7", gpus=0), "ContainerFailed", "status 7"),
    "image": (
        pod("plain", gpus=0, image="gpuyard.local/absent:1", imagePullPolicy="Never"),
        "ContainerWaiting",
        "ErrImageNeverPull",
    ),
    "mount": (
        pod(
            "plain",
            gpus=0,
            spec={"volumes": [{"name": "v", "configMap": {"name": "absent"}}]},
            volumeMounts=[{"name": "v", "mountPath": "/v"}],
        ),
        "Starting",
        'configmap "absent" not found',
    ),
    "ended": (pod("plain", "true", gpus=0), "Succeeded", "ran to its end"),
}


@pytest.fixture(scope="module")
def cluster(start_sandbox):
    nodes = (
        NodeSpec("plain", "h100-80gb:2", labels={"pool": "h100"}),
        NodeSpec("ampere", "a100-40gb:1"),
    )
    with start_sandbox(*nodes) as sandbox, Cluster(sandbox) as cluster:
        on_ampere = {"kubernetes.io/hostname": "ampere"}
        cluster.set_policy("cut", nodeSelector=on_ampere, mig={"layout": "on-demand"})
        for manifest, _, _ in LASTING.values():
            cluster.create(manifest)
        yield cluster


@pytest.fixture(scope="module")
def holder(cluster):
    """Holds one of the two GPUs of `plain`."""
    return cluster.start(pod("plain"))


@pytest.fixture(scope="module")
def sliced(cluster):
    """A pod on a small slice of `ampere`, and one that waits for all of that card."""
    small = cluster.start(pod("ampere", resource=SMALL))
    return small, cluster.create(pod("ampere", resource=LARGE))


@pytest.fixture
def create(cluster):
    """Makes a pod for one test."""
    made = []

    def create(manifest):
        made.append(cluster.create(manifest))
        return made[-1]

    yield create
    for name in made:
        cluster.delete(name)
    eventually(lambda: not any(map(cluster.pod, made)))


def answer(cluster, name, reason, *words):
    def said():
        status, found = as_json("why", name, sandbox=cluster.sandbox)
        assert found["reason"] == reason, found
        assert all(word in f"{found['cause']} {found['fix']}" for word in words), found
        assert status == (0 if reason in ("Running", "Succeeded") else 1)
        return found

    found = eventually(said, every=0.3)
    print(gpuyard("why", name, sandbox=cluster.sandbox).stdout)
    return found


def refused(cluster, name, reason, *words):
    """The scheduler has turned the pod down too, so the answer is about a real wait."""
    cluster.wait_unschedulable(name)
    answer(cluster, name, reason, *words)
    assert not cluster.pod(name)["spec"].get("nodeName")


def patch(cluster, node, **parts):
    cluster.api("patch", kinds.NODE, node, parts)


def free_gpu(cluster, holder):
    def found():
        report = cluster.report("plain")
        held = [u for u, pods in report.get("holders", {}).items() if f"default/{holder}" in pods]
        return held and [gpu["index"] for gpu in report["gpus"] if gpu["uuid"] not in held]

    return eventually(found)[0]


def test_a_pod_that_runs_is_told_its_device(cluster, holder, sliced):
    answer(cluster, holder, "Running", f"on plain with GPU {1 - free_gpu(cluster, holder)}")
    answer(cluster, sliced[0], "Running", "slice 1g.5gb of GPU 0")


@pytest.mark.parametrize("case", LASTING)
def test_a_mistake_in_the_pod_is_named(cluster, case):
    manifest, reason, words = LASTING[case]
    answer(cluster, manifest["metadata"]["name"], reason, words)


def test_doctor_finds_the_same_causes(cluster):
    status, report = as_json("doctor", sandbox=cluster.sandbox)
    assert status == 1
    for case in ("cuda", "too many"):
        manifest, reason, _ = LASTING[case]
        assert findings(report)[reason]["where"] == [f"default/{manifest['metadata']['name']}"]


def test_taken_gpus_are_told_with_their_holder(cluster, holder, create):
    refused(cluster, create(pod("plain", gpus=2)), "AllTaken", f"by default/{holder}.")


def test_the_missing_toleration_is_spelt_out_and_works(cluster, create):
    taint = {"key": "sku", "value": "gpu", "effect": "NoSchedule"}
    patch(cluster, "plain", spec={"taints": [taint]})
    name = create(pod("plain"))
    refused(cluster, name, "Taint", '{key: sku, value: "gpu", effect: NoSchedule}')
    assert "Taint" in findings(as_json("doctor", sandbox=cluster.sandbox)[1])
    tolerations = [*cluster.pod(name)["spec"]["tolerations"], taint]
    cluster.api(
        "patch", kinds.POD, name, {"spec": {"tolerations": tolerations}}, namespace="default"
    )
    answer(cluster, name, "Running")
    patch(cluster, "plain", spec={"taints": None})


def test_a_cordon_is_named(cluster, create):
    patch(cluster, "plain", spec={"unschedulable": True})
    name = create(pod("plain"))
    refused(cluster, name, "Cordoned", "plain is cordoned")
    cluster.delete(name)
    patch(cluster, "plain", spec={"unschedulable": None})


def test_a_quarantine_is_told_with_who_and_why(cluster, holder, create):
    gpu, sandbox = free_gpu(cluster, holder), cluster.sandbox
    gpuyard("gpu", "quarantine", "plain", gpu, "--reason", "loud fan", sandbox=sandbox)
    cluster.wait_allocatable("plain", 1)
    name = create(pod("plain"))
    refused(cluster, name, "Quarantined", "admin quarantined it: loud fan", f"release plain {gpu}")
    cluster.delete(name)
    gpuyard("gpu", "release", "plain", gpu, sandbox=sandbox)


def test_a_fault_is_told_to_the_pod_on_the_gpu_and_to_one_that_waits(cluster, holder, create):
    machine = cluster.sandbox.node("plain").machine
    cluster.wait_allocatable("plain", 2)
    for gpu in (0, 1):
        machine.fault(gpu, "ecc")
    cluster.wait_allocatable("plain", 0)
    name = create(pod("plain"))
    refused(cluster, name, "GpuFault", "out of service")
    answer(cluster, holder, "OnWithdrawnGpu", "out of service")
    cluster.delete(name)
    for gpu in (0, 1):
        machine.fault(gpu, "clear")
        assert gpuyard("gpu", "release", "plain", gpu, sandbox=cluster.sandbox).exit_code == 0


def test_a_layout_in_progress_names_the_pod_in_its_way(cluster, holder, create):
    name = create(pod("plain", gpus=2, resource="nvidia.com/mig-7g.80gb"))
    cluster.set_layout("plain", "no-such-layout", until="failed")
    refused(cluster, name, "NoSuchResource", "The layout no-such-layout has failed on plain")
    cluster.set_layout("plain", "all-7g.80gb", until="pending")
    refused(cluster, name, "LayoutInProgress", "all-7g.80gb", f"default/{holder}")
    cluster.set_layout("plain", "all-disabled")
    cluster.set_layout("plain", None)


def test_a_node_that_stands_back_says_how_to_migrate(cluster, create):
    label = "nvidia.com/gpu.deploy.device-plugin"
    patch(cluster, "plain", metadata={"labels": {label: "true"}})
    # The node as gpuyard would have found it: its agent has never served kubelet.
    cluster.sandbox.node("plain").restart("agent")
    cluster.wait_allocatable("plain", 0)
    name = create(pod("plain"))
    refused(cluster, name, "OtherPlugin", "gpuyard migrate plain")
    assert findings(as_json("doctor", sandbox=cluster.sandbox)[1])["OtherPlugin"]["problem"]
    cluster.delete(name)
    patch(cluster, "plain", metadata={"labels": {label: None}})
    cluster.wait_allocatable("plain", 2)


def test_a_whole_ampere_card_in_mig_mode_is_to_be_asked_for_as_a_slice(cluster, sliced, create):
    refused(cluster, create(pod("ampere")), "NeedsReset", f"Ask for {LARGE}")


def test_a_card_that_is_being_emptied_for_the_pod_says_so(cluster, sliced):
    refused(cluster, sliced[1], "Draining", "ampere is making room")


def test_slices_on_demand_need_the_controller_and_a_moment(cluster, sliced, create):
    def controllers(count):
        scale = {"spec": {"replicas": count}}
        cluster.api("patch", kinds.DEPLOYMENT, names.CONTROLLER, scale, namespace=names.NAMESPACE)

    cluster.delete(sliced[1])
    controllers(0)
    selector = f"app.kubernetes.io/name={names.CONTROLLER}"
    eventually(lambda: not cluster.api("list", kinds.POD, dict, labels=selector))
    name = create(pod("ampere", resource="nvidia.com/mig-2g.10gb"))
    refused(cluster, name, "ControllerDown", "could be cut")
    assert "ControllerDown" in findings(as_json("doctor", sandbox=cluster.sandbox)[1])
    machine = cluster.sandbox.node("ampere").machine
    machine.delay_call("nvmlDeviceCreateGpuInstanceWithPlacement", 2)
    controllers(1)
    answer(cluster, name, "Slicing", "ampere is being cut")
    machine.restore_calls()
    answer(cluster, name, "Running", "slice 2g.10gb")


def test_a_reboot_that_fails_a_pod_is_told_from_other_failures(cluster, holder):
    cluster.sandbox.node("plain").reboot()
    assert cluster.wait_phase(holder, "Failed")["reason"] == "UnexpectedAdmissionError"
    answer(cluster, holder, "AdmissionAfterReboot", "plain rebooted", "Job or Deployment")
    cluster.wait_allocatable("plain", 2)


def test_a_pod_sent_past_the_scheduler_is_told_kubelets_refusal(cluster, create):
    name = create(pod("", gpus=3, spec={"nodeName": "plain"}))
    answer(cluster, name, "AdmissionFailed", "Kubelet on plain had no GPU")


def test_a_refused_time_slicing_request_is_told_in_the_agents_words(cluster, create):
    sharing = [{"resource": GPU, "replicas": 2, "limitOne": True}]
    cluster.set_policy("shared", nodeSelector={"pool": "h100"}, sharing=sharing)
    cluster.wait_allocatable("plain", 4)
    found = answer(cluster, create(pod("plain", gpus=2)), "TimeSlicingRefused")
    assert found["cause"].endswith("a limit of one per container; ask for 1, not 2.")


def test_a_missing_driver_and_then_its_rollout_are_named(cluster, create):
    cluster.set_policy("shared", nodeSelector={"pool": "h100"}, driver={"source": "host"})
    # On its way from four replicas to two GPUs the count passes through zero.
    cluster.wait_allocatable("plain", 2)
    cluster.sandbox.node("plain").machine.remove_driver()
    cluster.wait_reason("plain", "DriverReady", "DriverMissing")
    cluster.wait_allocatable("plain", 0)
    name = create(pod("plain"))
    refused(cluster, name, "DriverNotReady", "No NVIDIA driver")
    assert findings(as_json("doctor", sandbox=cluster.sandbox)[1])["DriverMissing"]["problem"]
    driver = {"source": "container", "image": "gpuyard.local/driver"}
    cluster.set_policy("shared", nodeSelector={"pool": "h100"}, driver=driver)
    refused(cluster, name, "DriverInProgress", "gpuyard status plain")


@pytest.mark.parametrize(("ready", "reason"), [("False", "NodeDown"), ("True", "AgentNotReady")])
def test_a_silent_node_is_named(cluster, create, ready, reason):
    """A Node with no kubelet behind it, since a real one takes most of a minute to be missed."""
    name = reason.lower()
    status = {
        "allocatable": {"pods": "10", GPU: "0"},
        "conditions": [{"type": "Ready", "status": ready}],
    }
    metadata = {"name": name, "labels": {"kubernetes.io/hostname": name}}
    cluster.create({"apiVersion": "v1", "kind": "Node", "metadata": metadata, "status": status})
    cluster.create({"apiVersion": names.API_VERSION, "kind": "GpuNode", "metadata": {"name": name}})
    gpus = [{"address": "0000:01:00.0", "state": "Ready", "reason": "Passed", "uuid": "GPU-1"}]
    cluster.api("patch", kinds.GPU_NODE, name, {"status": {"gpus": gpus}}, subresource="status")
    refused(cluster, create(pod(name)), reason, f"Node {name} has GPUs for it")
