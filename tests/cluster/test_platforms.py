"""What `install` checks, detects and prunes, on a real control plane with no kubelet."""

import base64
import json

import pytest

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.kube.errors import ApiError
from tests.cluster.helpers import Cluster, eventually, pod
from tests.cluster.test_install import install, thing
from tests.cluster.test_uninstall import uninstall
from tests.exposition import metrics_token

HERE = f"--namespace={names.NAMESPACE}"


@pytest.fixture(scope="module")
def sandbox(start_sandbox):
    with start_sandbox(install=False, limit_critical_pods=True) as sandbox:
        yield sandbox


def create(sandbox, *objects):
    sandbox.kubectl("create", "-f-", stdin="\n".join(map(json.dumps, objects)))


def installs(sandbox, *args):
    result = install(sandbox, "--no-wait", "--reset=all", *args)
    assert result.exit_code == 0, result.output
    return result.stderr


def present(sandbox, *what):
    return sandbox.kubectl("get", HERE, "-oname", "--ignore-not-found", *what).stdout.split()


@pytest.mark.parametrize("option", ["--service-monitor", "--platform=openshift"])
def test_a_kind_that_the_cluster_lacks_is_found_before_anything_is_made(sandbox, option):
    before = present(sandbox, "namespace", names.NAMESPACE)
    result = install(sandbox, option)
    assert result.exit_code == 1
    assert "does not know the kind" in result.stderr
    assert present(sandbox, "namespace", names.NAMESPACE) == before


def test_an_account_that_can_only_read_is_told_what_it_lacks(sandbox, tmp_path):
    sandbox.kubectl("create", "serviceaccount", "reader")
    sandbox.kubectl("create", "clusterrole", "reader", "--verb=get,list", "--resource=*.*")
    binding = "--clusterrole=reader", "--serviceaccount=default:reader"
    sandbox.kubectl("create", "clusterrolebinding", "reader", *binding)
    config = json.loads(sandbox.kubectl("config", "view", "--raw", "-ojson").stdout)
    config["users"][0]["user"] = {
        "token": sandbox.kubectl("create", "token", "reader").stdout.strip()
    }
    (tmp_path / "config").write_text(json.dumps(config))
    result = install(sandbox, "--kubeconfig", str(tmp_path / "config"))
    assert result.exit_code == 1
    assert "may not create namespaces, patch namespaces" in result.stderr


def test_says_which_nodes_another_plugin_serves(sandbox):
    operated = {"labels": {"nvidia.com/gpu.deploy.device-plugin": "true"}}
    managed = {"labels": {"kubernetes.azure.com/cluster": "rg"}}
    gpus = {"capacity": {names.GPU_RESOURCE: "1"}}
    create(
        sandbox,
        thing(kinds.NODE, "operated", metadata=operated, status=gpus),
        thing(kinds.NODE, "managed", metadata=managed, status=gpus),
    )
    sandbox.kubectl("delete", HERE, "daemonset", "--all")
    said = installs(sandbox)
    sandbox.kubectl("delete", "nodes", "--all")
    assert "Platform: aks" in said
    assert "GPU Operator serves operated." in said
    assert "already offers the GPUs of managed." in said


def test_an_upgrade_prunes_what_is_ours_and_leaves_a_foreign_runtime_class(sandbox):
    installs(sandbox)
    mark = {"labels": {"gpuyard.io/installed": "older"}}
    create(sandbox, *(thing(kinds.CLUSTER_ROLE, it, metadata=mark) for it in ("older", "a-copy")))
    installs(sandbox, "--no-runtime-class")
    left = present(sandbox, "clusterrole/older", "clusterrole/a-copy", "runtimeclass/nvidia")
    assert left == ["clusterrole.rbac.authorization.k8s.io/a-copy"]

    create(sandbox, thing(kinds.RUNTIME_CLASS, "nvidia", handler="nvidia"))
    before = sandbox.kubectl("get", "runtimeclass/nvidia", "-ojson").stdout
    assert "stays as it is" in installs(sandbox)
    assert sandbox.kubectl("get", "runtimeclass/nvidia", "-ojson").stdout == before
    sandbox.kubectl("delete", "runtimeclass/nvidia")


def test_critical_pods_are_admitted_where_they_need_a_quota_as_on_gke(sandbox):
    def critical(namespace, priority):
        made = pod(None, gpus=0, spec={"priorityClassName": f"system-{priority}-critical"})
        made["metadata"]["namespace"] = namespace
        return made

    installs(sandbox)
    with Cluster(sandbox) as cluster:
        with pytest.raises(ApiError, match="insufficient quota to match these scopes"):
            cluster.create(critical("default", "node"))
        for priority in ("node", "cluster"):
            made = critical(names.NAMESPACE, priority)
            made["spec"]["serviceAccountName"] = names.AGENT
            cluster.api("delete", kinds.POD, cluster.create(made), namespace=names.NAMESPACE)
        (quota,) = cluster.api("list", kinds.RESOURCE_QUOTA, dict, namespace=names.NAMESPACE)
    # So no number of nodes is too many, and admission neither reads nor writes its status.
    assert "hard" not in quota["spec"]


def test_an_upgrade_on_eks_replaces_the_runtime_class_whose_handler_the_nodes_lack(sandbox):
    def handler():
        return sandbox.kubectl("get", "runtimeclass/nvidia", "-ojsonpath={.handler}").stdout

    installs(sandbox, "--platform=plain")
    assert handler() == "runc"
    installs(sandbox, "--platform=eks")
    assert handler() == "nvidia"
    installs(sandbox, "--platform=plain")


def test_openshift_is_detected_and_its_real_crd_accepts_the_constraints(sandbox, shared):
    installs(sandbox)
    (crd,) = (shared / "data/openshift-api").glob("*securitycontextconstraints.crd.yaml")
    sandbox.kubectl("create", "-f", str(crd))
    sandbox.kubectl("wait", "--for=condition=Established", "-f", str(crd))
    assert "Platform: openshift" in installs(sandbox)
    listed = install(sandbox, "--platform=openshift", "--dry-run").stdout
    strictly = "--server-side", "--force-conflicts", "--dry-run=server", "--validate=strict"
    assert (
        "securitycontextconstraints"
        in sandbox.kubectl("apply", "-f-", *strictly, stdin=listed).stdout
    )
    assert sandbox.kubectl("get", "runtimeclass/nvidia", "-ojsonpath={.handler}").stdout == "crun"

    def may_use(account):
        who = f"--as=system:serviceaccount:{names.NAMESPACE}:{account}"
        ask = "auth", "can-i", "use", "securitycontextconstraints/gpuyard", HERE, who
        return sandbox.kubectl(*ask, check=False).returncode == 0

    eventually(lambda: may_use(names.AGENT) and may_use("gpuyard-driver"))
    assert not may_use(names.CONTROLLER)
    installs(sandbox, "--platform=plain")
    assert not present(sandbox, "securitycontextconstraints")


def test_service_monitors_select_the_services_ports_and_send_the_token(sandbox):
    anything = {"openAPIV3Schema": {"type": "object", "x-kubernetes-preserve-unknown-fields": True}}
    spec = {
        "group": "monitoring.coreos.com",
        "scope": "Namespaced",
        "names": {"kind": "ServiceMonitor", "plural": "servicemonitors"},
        "versions": [{"name": "v1", "served": True, "storage": True, "schema": anything}],
    }
    create(sandbox, thing(kinds.CRD, name := "servicemonitors.monitoring.coreos.com", spec=spec))
    sandbox.kubectl("wait", "--for=condition=Established", f"crd/{name}")
    installs(sandbox, "--service-monitor")
    ports = []
    for monitor in json.loads(sandbox.kubectl("get", HERE, name, "-ojson").stdout)["items"]:
        (label,) = map("=".join, monitor["spec"]["selector"]["matchLabels"].items())
        port = f'.items[*].spec.ports[?(@.name=="{monitor["spec"]["endpoints"][0]["port"]}")].port'
        ports += sandbox.kubectl(
            "get", HERE, "services", "-l", label, f"-ojsonpath={{{port}}}"
        ).stdout.split()
    assert ports == [str(names.AGENT_PORT), str(names.CONTROLLER_PORT)]
    with Cluster(sandbox) as cluster:
        monitor = cluster.get(kinds.SERVICE_MONITOR, names.AGENT, names.NAMESPACE)
        sent = monitor["spec"]["endpoints"][0]["authorization"]["credentials"]
        data = eventually(
            lambda: cluster.get(kinds.SECRET, sent["name"], names.NAMESPACE).get("data")
        )
        assert base64.b64decode(data[sent["key"]]).decode() == metrics_token(cluster)


def test_an_uninstall_that_stops_half_way_can_be_taken_back_or_finished(sandbox):
    """The node claims to be up, but no kubelet ends its agent. Then it is seen to be down."""
    room = {"cpu": "8", "memory": "8Gi", "pods": "10"}
    status = {"capacity": room, "conditions": [{"type": "Ready", "status": "True"}]}
    linux = {"labels": {"kubernetes.io/os": "linux"}}
    with Cluster(sandbox) as cluster:
        installs(sandbox)
        cluster.create(thing(kinds.NODE, "mute", metadata=linux, status=status))
        eventually(lambda: cluster.agent("mute"))

        def specs():
            pair = (kinds.DAEMON_SET, names.AGENT), (kinds.DEPLOYMENT, names.CONTROLLER)
            return [cluster.get(*each, names.NAMESPACE)["spec"] for each in pair]

        before = specs()
        assert "Still running after 1 s" in uninstall(cluster, "--yes", "--timeout=1").stderr
        assert specs() != before
        installs(sandbox)
        assert specs() == before

        down = {"status": {"conditions": [{"type": "Ready", "status": "Unknown"}]}}
        cluster.api("patch", kinds.NODE, "mute", down, subresource="status")
        result = uninstall(cluster, "--yes")
    assert result.exit_code == 0, result.output
    assert "goes when the pods on mute have" in result.stdout
    assert "is still being deleted" in install(sandbox).stderr
