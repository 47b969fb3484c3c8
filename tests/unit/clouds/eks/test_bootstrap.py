import base64
from urllib.parse import parse_qs, urlsplit

import pytest
import yaml

from gpuyard.kube import kubeconfig
from tests.clouds.eks import CLUSTER
from tests.commands import gpuyard

pytestmark = pytest.mark.integration

ADMIN = "arn:aws:iam::111122223333:role/platform"


@pytest.fixture
def config(tmp_path):
    return tmp_path / ".kube" / "config"


def bootstrap(config, *more, name=CLUSTER):
    return gpuyard("eks", "bootstrap", name, "--kubeconfig", config, *more)


def test_an_empty_account_gets_a_cluster_even_after_a_failure_and_only_once(account, config):
    result = bootstrap(config, "--dry-run")
    assert (result.exit_code, account.inventory(), config.exists()) == (0, set(), False)
    assert "Create the cluster lab in us-east-1" in result.stdout

    account.aws.eks.doomed["system"] = {"code": "NodeCreationFailure", "message": "Did not join"}
    result = bootstrap(config, "--admin", ADMIN)
    assert (result.exit_code, "Did not join" in result.stderr) == (1, True)
    result = bootstrap(config, "--admin", ADMIN)
    assert (result.exit_code, "Create the cluster" in result.stdout) == (0, False), result.output

    eks = account.aws.eks
    assert account.scaling_group("system").desired_capacity == 2
    assert eks.access[CLUSTER, ADMIN][0]["policyArn"].endswith("/AmazonEKSClusterAdminPolicy")
    assert "addon/eks-pod-identity-agent" in account.inventory()
    assert sorted(len(each.managed_policies) for each in eks.iam.roles.values()) == [1, 3]
    assert kubeconfig.load(config).server == eks.clusters[CLUSTER].endpoint
    assert "nothing to change" in bootstrap(config, "--admin", ADMIN).stdout


def test_somebody_elses_cluster_gets_only_a_context_whose_plugin_signs_for_it(rig, config):
    before = rig.inventory()
    assert bootstrap(config).exit_code == 0
    assert rig.inventory() == before
    plugin = yaml.safe_load(config.read_text())["users"][0]["user"]["exec"]
    credential = yaml.safe_load(gpuyard(*plugin["args"]).stdout)
    assert credential["apiVersion"] == plugin["apiVersion"]
    scheme, _, encoded = credential["status"]["token"].partition(".")
    query = parse_qs(urlsplit(base64.urlsafe_b64decode(encoded + "==").decode()).query)
    assert (scheme, "=" in encoded, query["Action"]) == ("k8s-aws-v1", False, ["GetCallerIdentity"])
    assert query["X-Amz-SignedHeaders"] == ["host;x-k8s-aws-id"]


def test_bad_input_is_refused_before_anything_is_made(account, config, monkeypatch):
    def refusal(*more, **name):
        result = bootstrap(config, *more, **name)
        return f"{result.exit_code} {result.stderr}"

    assert "2 Error: 'a b' cannot be the name" in refusal(name="a b")
    assert "2 Error: 'me' is not the ARN" in refusal("--admin", "me")
    assert "not in two zones" in refusal("--subnet", *account.subnets("us-east-1a"))
    assert "no instance type t3.vast" in refusal("--system-type", "t3.vast")
    config.parent.mkdir()
    config.write_text("clusters: [")
    assert "this is not YAML" in refusal()
    monkeypatch.delenv("AWS_DEFAULT_REGION")
    assert "1 Error: No AWS region is set" in refusal()
    assert account.inventory() == set()


@pytest.mark.parametrize("helper", ["echo hush", "sh -c 'echo hush >&2; exit 1'", "/no/hush"])
def test_a_broken_credential_helper_is_reported_without_its_output(
    account, monkeypatch, tmp_path, helper
):
    (tmp_path / "aws").write_text(f"[default]\ncredential_process = {helper}\n")
    monkeypatch.setenv("AWS_CONFIG_FILE", str(tmp_path / "aws"))
    monkeypatch.delenv("AWS_ACCESS_KEY_ID")
    result = gpuyard("eks", "token", CLUSTER)
    assert (result.exit_code, "credential" in result.stderr) == (1, True)
    assert "hush" not in result.output
