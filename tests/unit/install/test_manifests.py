import json
from pathlib import Path

import pytest
import yaml
from click.testing import CliRunner

from gpuyard import __version__
from gpuyard.cli.main import main
from gpuyard.errors import GpuyardError
from gpuyard.install import chart, manifests, platforms, preflight
from gpuyard.install.options import InstallOptions

REPOSITORY = Path(__file__).parents[3]


@pytest.fixture
def install(tmp_path):
    environment = {"KUBECONFIG": str(tmp_path / "absent")}
    return lambda *args: CliRunner().invoke(main, ["install", *args], env=environment)


def test_a_dry_run_needs_no_cluster_and_prints_the_same_in_both_formats(install):
    as_yaml = install("--image", "a/b:1", "--dry-run").stdout
    as_json = install("--image", "a/b:1", "--dry-run", "-o", "json").stdout
    expected = manifests.objects(InstallOptions(image="a/b:1"))
    assert list(yaml.safe_load_all(as_yaml)) == json.loads(as_json)["items"] == expected
    assert not any(isinstance(token, yaml.AliasToken) for token in yaml.scan(as_yaml))


def test_options_reach_the_agent_as_they_were_typed(install):
    options = ["--image=a/b:1", "--injection=cdi", "--driver-root=/opt/$(NODE_NAME) x"]
    options.append("--kubelet-root=/data/kubelet")
    secrets = ["--image-pull-secret=one", "--image-pull-secret=two", "--image-pull-secret=one"]
    *_, daemon_set = yaml.safe_load_all(install(*options, *secrets, "--dry-run").stdout)
    pod = daemon_set["spec"]["template"]["spec"]
    (agent,) = pod["containers"]
    assert agent["image"] == "a/b:1"
    roots = ["--driver-root", "/opt/$$(NODE_NAME) x", "--kubelet-root", "/data/kubelet"]
    assert agent["args"] == ["--injection", "cdi", *roots]
    assert pod["imagePullSecrets"] == [{"name": "one"}, {"name": "two"}]


def test_the_log_level_reaches_the_agent_and_the_controller(install):
    printed = install("--image=a", "--log-level=debug", "--dry-run").stdout
    *_, deployment, daemon_set = yaml.safe_load_all(printed)
    for workload in (deployment, daemon_set):
        (container,) = workload["spec"]["template"]["spec"]["containers"]
        assert container["args"][-2:] == ["--log-level", "debug"]


@pytest.mark.parametrize(
    ("argument", "said"),
    [
        ("--image=", "not an image reference"),
        ("--image=a b", "not an image reference"),
        ("--image=https://registry.invalid/a", "not an image reference"),
        ("--driver-root=relative", "not an absolute path"),
        ("--kubelet-root=relative", "not an absolute path"),
        ("--image-pull-secret=No_Good", "name of a Secret"),
        ("--injection=hooks", "not one of"),
        ("--platform=gke", "not one of"),
        ("--log-level=trace", "not one of"),
        ("--tolerate=sku=gpu:NoSchedule", "not a taint's key"),
        ("--controller-replicas=0", "not in the range"),
        ("--timeout=0", "not in the range"),
        ("--output=json", "goes with --dry-run"),
        ("--reset=image", "not one of"),
        ("--rollback", "as it was"),
    ],
)
def test_bad_usage_is_refused_before_a_cluster_is_looked_for(install, argument, said):
    result = install("--image=a/b:1", argument)
    assert (result.exit_code, result.stdout) == (2, "")
    assert said in result.stderr


def test_a_missing_kubeconfig_is_an_error_with_a_next_step(install):
    result = install("--image=a/b:1")
    assert result.exit_code == 1
    assert "Pass --kubeconfig" in result.stderr


def test_the_agent_gets_no_rights_before_their_limits_exist():
    order = [each["kind"] for each in manifests.objects(InstallOptions(image="a"))]
    assert order.index("ValidatingAdmissionPolicyBinding") < order.index("ClusterRoleBinding")


@pytest.mark.parametrize(("nodes", "budget"), [(0, 2), (10, 2), (11, "10%"), (5000, "10%")])
def test_an_upgrade_surges_on_two_nodes_or_a_tenth(nodes, budget):
    *_, daemon_set = manifests.objects(InstallOptions(image="a"), nodes=nodes)
    assert daemon_set["spec"]["updateStrategy"]["rollingUpdate"] == {
        "maxSurge": budget,
        "maxUnavailable": 0,
    }


@pytest.mark.parametrize("version", ["v1.29.15-eks-1a2b", "v1.9.0", "unknown"])
def test_refuses_an_older_kubernetes(version):
    preflight.check_version("v1.30.0+k3s1")
    with pytest.raises(GpuyardError, match=r"needs 1\.30 or later"):
        preflight.check_version(version)


@pytest.mark.parametrize(
    ("version", "label", "serves_scc", "platform"),
    [
        ("v1.34.1", "kubernetes.io/os", False, "plain"),
        ("v1.33.5-eks-113cf36", "kubernetes.io/os", False, "eks"),
        ("v1.33.3", "kubernetes.azure.com/cluster", False, "aks"),
        ("v1.32.7", "kubernetes.azure.com/cluster", True, "openshift"),
        ("v1.33.0", "microk8s.io/cluster", False, "microk8s"),
        ("v1.33.4+k3s1", "kubernetes.io/os", False, "k3s"),
        ("v1.33.4+rke2r1", "kubernetes.io/os", False, "rke2"),
    ],
)
def test_detects_the_platform(version, label, serves_scc, platform):
    assert platforms.detect(version, [label], serves_scc=serves_scc) == platform


def test_the_charts_generated_files_are_current():
    folder = REPOSITORY / "charts/gpuyard"
    old = [path for path, text in chart.files().items() if (folder / path).read_text() != text]
    assert not old, "run `python -m gpuyard.install.chart charts/gpuyard`"


def test_the_microk8s_add_on_is_of_this_version():
    (add_on,) = yaml.safe_load((REPOSITORY / "addons.yaml").read_text())["microk8s-addons"][
        "addons"
    ]
    assert add_on["version"] == __version__
