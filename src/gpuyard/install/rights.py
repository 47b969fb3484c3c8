"""Who may do what."""

from typing import Any

from gpuyard.api import names
from gpuyard.install import admission
from gpuyard.install.parts import DRIVER, Manifest, manifest
from gpuyard.kube import kinds


def objects() -> list[Manifest]:
    limits = {"policyName": names.AGENT, "validationActions": ["Deny"]}
    return [
        *(manifest(kinds.SERVICE_ACCOUNT, name) for name in (names.AGENT, names.CONTROLLER)),
        manifest(kinds.SERVICE_ACCOUNT, DRIVER, automountServiceAccountToken=False),
        # The limits come before the rights that they narrow.
        manifest(kinds.ADMISSION_POLICY, names.AGENT, spec=admission.policy_spec()),
        manifest(kinds.ADMISSION_POLICY_BINDING, names.AGENT, spec=limits),
        *_granted(
            kinds.CLUSTER_ROLE,
            names.AGENT,
            _rule("", "nodes", "get list watch patch"),
            _rule("", "nodes/status", "patch"),
            _rule("", "pods", "list watch"),
            _rule("", "events", "create"),
            _rule(names.GROUP, "gpupolicies", "list watch"),
            _rule(names.GROUP, "gpunodes", "get list watch create patch delete"),
            _rule(names.GROUP, "gpunodes/status", "patch"),
        ),
        *_granted(
            kinds.CLUSTER_ROLE,
            names.CONTROLLER,
            _rule("", "nodes", "get list watch patch"),
            _rule("", "pods", "get list watch"),
            _rule("", "pods/eviction", "create"),
            _rule("", "events", "create"),
            _rule(names.GROUP, "gpupolicies", "list watch"),
            _rule(names.GROUP, "gpupolicies/status", "patch"),
            _rule(names.GROUP, "gpunodes", "list watch patch"),
            _rule(names.GROUP, "gpunodes/status", "patch"),
            _rule("image.openshift.io", "imagestreams", "get", only="driver-toolkit"),
        ),
        *_granted(
            kinds.ROLE,
            names.CONTROLLER,
            _rule("", "pods", "create delete"),
            _rule("apps", "deployments", "get", only=names.CONTROLLER),
            # RBAC cannot narrow a create to one name.
            _rule("coordination.k8s.io", "leases", "create"),
            _rule("coordination.k8s.io", "leases", "get list watch patch", only=names.CONTROLLER),
        ),
    ]


def _rule(group: str, resource: str, verbs: str, only: str | None = None) -> dict[str, Any]:
    narrowed = {"resourceNames": [only]} if only else {}
    return {"apiGroups": [group], "resources": [resource], **narrowed, "verbs": verbs.split()}


def _granted(kind: kinds.Kind, account: str, *rules: dict[str, Any]) -> list[Manifest]:
    binding = kinds.ROLE_BINDING if kind.namespaced else kinds.CLUSTER_ROLE_BINDING
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": kind.kind, "name": account}
    subject = {"kind": "ServiceAccount", "name": account, "namespace": names.NAMESPACE}
    return [
        manifest(kind, account, rules=list(rules)),
        manifest(binding, account, roleRef=role, subjects=[subject]),
    ]
