"""What OpenShift's installer leaves on AWS: the Machine API's kinds, and the workers' sets."""

import json
from pathlib import Path

from gpuyard.clouds.openshift.objects import NAMESPACE
from gpuyard.kube import kinds

CLUSTER = "demo-x7k2p"
REGION = "us-east-1"
ZONES = tuple(REGION + letter for letter in "abc")
PREFIX = "machine.openshift.io/"
KINDS = (kinds.MACHINE_SET, kinds.MACHINE, kinds.MACHINE_AUTOSCALER)

_DATA = Path(__file__).resolve().parents[4] / "shared/data"


def install(sandbox):
    """With OpenShift's real CRDs where they are at hand. Safe to repeat."""
    apply = "apply", "--server-side", "--force-conflicts"
    real = [*_DATA.glob("openshift-api/*_machine-api_*"), *_DATA.glob("openshift-*/*autoscaler*")]
    texts = [path.read_text() for path in real] or [json.dumps(_schemaless(it)) for it in KINDS]
    namespace = f"apiVersion: v1\nkind: Namespace\nmetadata: {{name: {NAMESPACE}}}"
    sandbox.kubectl(*apply, "-f-", stdin="\n---\n".join([namespace, *texts]))
    served = [f"crd/{_schemaless(kind)['metadata']['name']}" for kind in KINDS]
    sandbox.kubectl("wait", "--for=condition=Established", *served)
    sandbox.kubectl(*apply, "-f-", stdin="\n".join(map(json.dumps, worker_sets())))


def uninstall(sandbox):
    sandbox.kubectl("delete", *(f"crd/{_schemaless(kind)['metadata']['name']}" for kind in KINDS))


def worker_sets():
    return [machine_set(f"{CLUSTER}-worker-{zone}", zone, "m6i.xlarge") for zone in ZONES]


def machine_set(name, zone, instance_type, **node):
    """Of size 0. `node` has further fields of its Machines' spec."""
    cluster = {f"{PREFIX}cluster-api-cluster": CLUSTER}
    selector = cluster | {f"{PREFIX}cluster-api-machineset": name}
    role = {f"{PREFIX}cluster-api-machine-{key}": "worker" for key in ("role", "type")}
    aws = {
        "apiVersion": kinds.MACHINE.api_version,
        "kind": "AWSMachineProviderConfig",
        "ami": {"id": "ami-0123456789abcdef0"},
        "blockDevices": [{"ebs": {"encrypted": True, "volumeSize": 120, "volumeType": "gp3"}}],
        "credentialsSecret": {"name": "aws-cloud-credentials"},
        "iamInstanceProfile": {"id": f"{CLUSTER}-worker-profile"},
        "instanceType": instance_type,
        "placement": {"availabilityZone": zone, "region": REGION},
        "securityGroups": [{"filters": [{"name": "tag:Name", "values": [f"{CLUSTER}-node"]}]}],
        "subnet": {"filters": [{"name": "tag:Name", "values": [f"{CLUSTER}-private-{zone}"]}]},
        "tags": [{"name": f"kubernetes.io/cluster/{CLUSTER}", "value": "owned"}],
        "userDataSecret": {"name": "worker-user-data"},
    }
    from_zero = {
        f"{PREFIX}vCPU": "4",
        "capacity.cluster-autoscaler.kubernetes.io/labels": "kubernetes.io/arch=amd64",
    }
    metadata = {"name": name, "namespace": NAMESPACE, "labels": cluster, "annotations": from_zero}
    template = {
        "metadata": {"labels": selector | role},
        "spec": {"providerSpec": {"value": aws}, **node},
    }
    spec = {"replicas": 0, "selector": {"matchLabels": selector}, "template": template}
    return of_kind(kinds.MACHINE_SET, metadata=metadata, spec=spec)


def of_kind(kind, **fields):
    return {"apiVersion": kind.api_version, "kind": kind.kind, **fields}


def _schemaless(kind):
    group, version = kind.api_version.split("/")
    anything = {"type": "object", "x-kubernetes-preserve-unknown-fields": True}
    served = {
        "name": version,
        "served": True,
        "storage": True,
        "schema": {"openAPIV3Schema": anything},
        "subresources": {"status": {}},
    }
    spec = {
        "group": group,
        "scope": "Namespaced",
        "names": {"kind": kind.kind, "plural": kind.plural},
        "versions": [served],
    }
    return of_kind(kinds.CRD, metadata={"name": f"{kind.plural}.{group}"}, spec=spec)
