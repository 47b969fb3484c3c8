"""The objects of an installation, as a pure function of its options."""

import re
from dataclasses import dataclass
from typing import Any, Literal, get_args

from gpuyard.api import crd, names
from gpuyard.errors import UsageError
from gpuyard.install import admission
from gpuyard.kube import kinds

Injection = Literal["auto", "cdi", "mounts"]
Manifest = dict[str, Any]

NAME_LABEL = "app.kubernetes.io/name"
_PART_OF = {"app.kubernetes.io/part-of": "gpuyard"}


@dataclass(frozen=True, kw_only=True)
class InstallOptions:
    """`driver_root` is a directory on the nodes. With none, agents look in the usual places."""

    image: str
    image_pull_secrets: tuple[str, ...] = ()
    injection: Injection = "auto"
    driver_root: str | None = None

    def __post_init__(self) -> None:
        if not re.fullmatch(r"[\w\[][\w.:/@+\[\]-]*", self.image, re.ASCII) or "//" in self.image:
            raise UsageError(
                f"{self.image!r} is not an image reference.", "Write it as REGISTRY/NAME:TAG."
            )
        for secret in self.image_pull_secrets:
            if not re.fullmatch(r"[a-z0-9]([a-z0-9.-]{0,251}[a-z0-9])?", secret):
                raise UsageError(
                    f"{secret!r} cannot be the name of a Secret.",
                    f"Name one in the namespace {names.NAMESPACE}.",
                )
        if self.injection not in get_args(Injection):
            raise UsageError(
                f"{self.injection!r} is not an injection mode.",
                f"Use one of {', '.join(get_args(Injection))}.",
            )
        root = self.driver_root
        if root is not None and not (root.startswith("/") and root.isprintable()):
            raise UsageError(
                f"The driver root {root!r} is not an absolute path.",
                "Give the directory as the nodes see it, such as /run/nvidia/driver.",
            )


def objects(options: InstallOptions, *, nodes: int = 0) -> list[Manifest]:
    """In the order to apply them. `nodes`, the number that run an agent now, paces an upgrade."""
    namespace = _object(kinds.NAMESPACE, names.NAMESPACE)
    for mode in ("enforce", "audit", "warn"):
        namespace["metadata"]["labels"][f"pod-security.kubernetes.io/{mode}"] = "privileged"
    return [
        namespace,
        *(_object(kinds.CRD, it["metadata"]["name"], spec=it["spec"]) for it in crd.definitions()),
        _object(kinds.SERVICE_ACCOUNT, names.AGENT),
        # The limits come before the rights that they narrow.
        _object(kinds.ADMISSION_POLICY, names.AGENT, spec=admission.policy_spec()),
        _object(
            kinds.ADMISSION_POLICY_BINDING,
            names.AGENT,
            spec={"policyName": names.AGENT, "validationActions": ["Deny"]},
        ),
        *_agent_rights(),
        _agent_daemon_set(options, nodes),
    ]


def _object(kind: kinds.Kind, name: str, **fields: Any) -> Manifest:
    place = {"namespace": names.NAMESPACE} if kind.namespaced else {}
    metadata = {"name": name, **place, "labels": dict(_PART_OF)}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, **fields}


def _agent_rights() -> list[Manifest]:
    rights = [
        ("", "nodes", ["get", "list", "watch", "patch"]),
        ("", "nodes/status", ["patch"]),
        ("", "pods", ["list", "watch"]),
        (names.GROUP, "gpupolicies", ["list", "watch"]),
        ("", "events", ["create"]),
        (names.GROUP, "gpunodes", ["get", "list", "watch", "create", "patch", "delete"]),
        (names.GROUP, "gpunodes/status", ["patch"]),
    ]
    rules = [
        {"apiGroups": [group], "resources": [resource], "verbs": verbs}
        for group, resource, verbs in rights
    ]
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": "ClusterRole", "name": names.AGENT}
    account = {"kind": "ServiceAccount", "name": names.AGENT, "namespace": names.NAMESPACE}
    return [
        _object(kinds.CLUSTER_ROLE, names.AGENT, rules=rules),
        _object(kinds.CLUSTER_ROLE_BINDING, names.AGENT, roleRef=role, subjects=[account]),
    ]


def _agent_daemon_set(options: InstallOptions, nodes: int) -> Manifest:
    may_have_gpus = {"matchExpressions": [{"key": names.NO_GPU_LABEL, "operator": "DoesNotExist"}]}
    pod = {
        "serviceAccountName": names.AGENT,
        "priorityClassName": "system-node-critical",
        "nodeSelector": {"kubernetes.io/os": "linux"},
        "affinity": {
            "nodeAffinity": {
                "requiredDuringSchedulingIgnoredDuringExecution": {
                    "nodeSelectorTerms": [may_have_gpus]
                }
            }
        },
        "tolerations": [{"operator": "Exists"}],
        "hostPID": True,
        "enableServiceLinks": False,
        "terminationGracePeriodSeconds": 30,
        "containers": [_agent_container(options)],
        "volumes": [
            {"name": "host", "hostPath": {"path": "/", "type": "Directory"}},
            {"name": "tmp", "emptyDir": {}},
        ],
    }
    if options.image_pull_secrets:
        pod["imagePullSecrets"] = [{"name": it} for it in dict.fromkeys(options.image_pull_secrets)]
    # An agent that is rightly unready, as over a broken driver, holds one place in this budget for
    # good, so there must be a second. A percentage alone is one place on up to ten nodes.
    budget = "10%" if nodes > 10 else 2
    spec = {
        "selector": {"matchLabels": {NAME_LABEL: names.AGENT}},
        "updateStrategy": {"type": "RollingUpdate", "rollingUpdate": {"maxUnavailable": budget}},
        "template": {"metadata": {"labels": {NAME_LABEL: names.AGENT, **_PART_OF}}, "spec": pod},
    }
    daemon_set = _object(kinds.DAEMON_SET, names.AGENT, spec=spec)
    daemon_set["metadata"]["labels"][NAME_LABEL] = names.AGENT
    return daemon_set


def _agent_container(options: InstallOptions) -> dict[str, Any]:
    args = ["--injection", options.injection]
    if options.driver_root:
        # Kubelet expands $(NAME) in arguments, and turns $$ into $.
        args += ["--driver-root", options.driver_root.replace("$", "$$")]
    return {
        "name": "agent",
        "image": options.image,
        "imagePullPolicy": "IfNotPresent",
        "command": ["python3", "-m", "gpuyard.agent"],
        "args": args,
        "env": [
            {"name": "NODE_NAME", "valueFrom": {"fieldRef": {"fieldPath": "spec.nodeName"}}},
            # Importing aiohttp parses the system's CA bundle twice. The agent trusts none of it.
            {"name": "SSL_CERT_FILE", "value": "/dev/null"},
        ],
        "ports": [{"name": "http", "containerPort": names.AGENT_PORT}],
        "livenessProbe": _probe("/healthz", period=10, failures=6),
        "readinessProbe": _probe("/readyz", period=1, failures=2),
        # No memory limit: the CUDA contexts of validation count against it, and grow with the node.
        "resources": {"requests": {"cpu": "10m", "memory": "96Mi"}},
        "securityContext": {"privileged": True, "runAsUser": 0, "readOnlyRootFilesystem": True},
        "terminationMessagePolicy": "FallbackToLogsOnError",
        "volumeMounts": [
            {"name": "host", "mountPath": "/host", "mountPropagation": "HostToContainer"},
            {"name": "tmp", "mountPath": "/tmp"},
        ],
    }


def _probe(path: str, *, period: int, failures: int) -> dict[str, Any]:
    return {
        "httpGet": {"path": path, "port": "http"},
        "periodSeconds": period,
        "timeoutSeconds": 5,
        "failureThreshold": failures,
    }
