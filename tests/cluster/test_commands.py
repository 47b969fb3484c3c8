"""status, gpu, top, doctor and completion, against a real cluster."""

import os
import signal
import tarfile
import time
from contextlib import closing

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import Cluster, eventually, is_ready, pod
from tests.commands import as_json, findings, gpuyard
from tests.exposition import Scrape, connect, metrics_token

PLANTED = "planted-7f3a"


@pytest.fixture(scope="module")
def cluster(start_sandbox):
    with start_sandbox(NodeSpec("one", "h100-80gb:2")) as sandbox, Cluster(sandbox) as cluster:
        yield cluster


@pytest.fixture(scope="module")
def holder(cluster):
    """On both GPUs, with a secret in each place where people put one."""
    manifest = pod("one", gpus=2, env=[{"name": "KEY", "value": PLANTED}], args=[PLANTED])
    manifest["metadata"]["annotations"] = {"token": PLANTED}
    return f"default/{cluster.start(manifest)}"


def run(cluster, *arguments, **options):
    return gpuyard(*arguments, sandbox=cluster.sandbox, **options)


def test_doctor_passes_a_healthy_cluster(cluster):
    eventually(lambda: "No problem found." in run(cluster, "doctor").stdout)


def test_a_quarantine_is_recorded_and_leaves_the_holder_running(cluster, holder):
    eventually(lambda: cluster.report("one").get("holders"))
    result = run(cluster, "gpu", "quarantine", "one", 1, "--reason", "[red]fan :x:")
    assert (result.exit_code, holder in result.stdout) == (0, True)
    cluster.wait_allocatable("one", 1)
    (event,) = cluster.events("one", "GpuQuarantined")
    assert event["message"].startswith("admin quarantined GPU 1")
    text = " ".join(run(cluster, "status").stdout.split())
    assert all(each in text for each in ("[red]fan :x:", "(simulated)", holder, "1 ok, 1 out"))

    uuid = cluster.report("one")["gpus"][1]["uuid"]
    assert run(cluster, "gpu", "release", "one", "--gpu", uuid).exit_code == 0
    cluster.wait_allocatable("one", 2)
    assert not cluster.get(kinds.GPU_NODE, "one")["spec"].get("quarantine")
    assert run(cluster, "why", holder).exit_code == 0


@pytest.mark.parametrize(
    ("arguments", "status", "words"),
    [
        ("gpu quarantine one 9", 1, "indices 0, 1"),
        ("gpu quarantine onee 0", 1, "Did you mean one?"),
        ("gpu release one", 2, "Name one GPU"),
        ("why absent -n kube-system", 1, "kube-system has no pod 'absent'"),
    ],
)
def test_a_wrong_name_is_refused(cluster, arguments, status, words):
    result = run(cluster, *arguments.split())
    assert (result.exit_code, words in result.stderr) == (status, True), result.stderr


def test_top_shows_load_and_marks_the_idle_holder(cluster, holder):
    cluster.sandbox.node("one").machine.set_load(0, 70)

    def shown():
        busy, idle = as_json("top", sandbox=cluster.sandbox)[1]["nodes"][0]["devices"]
        assert (busy["percent"], idle["percent"]) == (70, 0)
        assert [(p["pod"], p["idleSeconds"]) for p in busy["pods"]] == [(holder, None)]
        return idle["pods"][0]["idleSeconds"] is not None

    eventually(shown)
    text = run(cluster, "top").stdout
    assert (text.count("IDLE"), "70%" in text) == (1, True)


def test_top_gives_up_on_an_agent_that_hangs(cluster):
    (agent,) = cluster.processes("one", "gpuyard.agent")
    os.kill(agent, signal.SIGSTOP)
    try:
        (node,) = as_json("top", sandbox=cluster.sandbox)[1]["nodes"]
    finally:
        os.kill(agent, signal.SIGCONT)
    assert "did not answer in time" in node["error"]


def test_names_are_completed(cluster, holder):
    def offered(line):
        words = {"COMP_WORDS": f"gpuyard {line}", "COMP_CWORD": str(len(line.split()))}
        return run(cluster, env={"_GPUYARD_COMPLETE": "bash_complete", **words}).stdout.split()

    assert offered("status o") == ["plain,one"]
    assert offered("why p") == [f"plain,{holder.partition('/')[2]}"]


def test_doctor_finds_a_label_that_overrides_a_policy(cluster):
    cluster.set_layout("one", "all-disabled")
    cluster.set_policy(mig={"layout": "all-balanced"})

    def found():
        status, report = as_json("doctor", sandbox=cluster.sandbox)
        return status == 1 and findings(report).get("LayoutOverridden")

    try:
        assert eventually(found)["where"] == ["one"]
    finally:
        cluster.api("delete", kinds.GPU_POLICY, "test")
        eventually(lambda: not cluster.report("one").get("policy"))
        cluster.set_layout("one", None)


def test_doctor_finds_a_runtime_class_whose_handler_the_node_lacks(cluster):
    def found():
        return findings(as_json("doctor", sandbox=cluster.sandbox)[1]).get("RuntimeHandlerMissing")

    assert not found()
    cluster.sandbox.install(platform="eks")
    try:
        assert eventually(found)["where"] == ["one"]
    finally:
        cluster.sandbox.install()


def test_an_agent_starts_without_the_metrics_token_and_takes_up_a_new_one(cluster):
    def authorized(token):
        pid = cluster.processes("one", "gpuyard.agent")[0]
        with closing(connect(pid, "127.0.0.1", names.AGENT_PORT)) as connection:
            connection.request("GET", "/metrics", headers={"Authorization": f"Bearer {token}"})
            page = Scrape(connection.getresponse().read().decode())
        return page.values("gpuyard_scrape_authorized") == [1]

    def restarted():
        agent = cluster.agent("one")
        return agent and agent["metadata"]["name"] != first and is_ready(agent) and agent

    here, old = {"namespace": names.NAMESPACE}, metrics_token(cluster)
    first = cluster.agent("one")["metadata"]["name"]
    assert authorized(old)
    cluster.api("delete", kinds.SERVICE_ACCOUNT, names.METRICS_SECRET, **here)
    eventually(lambda: not cluster.get(kinds.SECRET, names.METRICS_SECRET, **here))
    cluster.api("delete", kinds.POD, first, **here)
    second = eventually(restarted)["metadata"]["name"]
    assert not authorized(old)

    cluster.sandbox.install()
    eventually(lambda: cluster.get(kinds.SECRET, names.METRICS_SECRET, **here).get("data"))

    def taken_up():
        # A change to the pod makes kubelet refresh its volumes now, and not within the minute.
        nudge = {"metadata": {"annotations": {"nudge": str(time.monotonic())}}}
        cluster.api("patch", kinds.POD, second, nudge, **here)
        return authorized(metrics_token(cluster))

    eventually(taken_up)
    assert not authorized(old)


def test_the_bundle_holds_no_secret(cluster, holder, tmp_path):
    secret = {"metadata": {"name": "s", "namespace": names.NAMESPACE}, "stringData": {"k": PLANTED}}
    cluster.create({"apiVersion": "v1", "kind": "Secret", **secret})
    applied = {"annotations": {"kubectl.kubernetes.io/last-applied-configuration": PLANTED}}
    for kind in (kinds.NODE, kinds.GPU_NODE):
        cluster.api("patch", kind, "one", {"metadata": applied})
    path = tmp_path / "bundle.tar.gz"
    run(cluster, "doctor", "--bundle", path)
    with tarfile.open(path) as tar:
        files = {e.name.partition("/")[2]: tar.extractfile(e).read().decode() for e in tar}
    assert files["errors.json"] == "[]"
    assert holder.partition("/")[2] in files["pods.json"]
    assert "Registered" in files[f"logs/{cluster.agent('one')['metadata']['name']}.log"]
    for word in (PLANTED, "last-applied", "PRIVATE KEY", "client-key", "eyJhbGci"):
        assert not [name for name, text in files.items() if word in text]
    assert "File exists" in run(cluster, "doctor", "--bundle", path).stderr
