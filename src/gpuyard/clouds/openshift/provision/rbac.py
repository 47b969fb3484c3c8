"""The controller's rights for one pool, which come and go with that pool."""

from collections.abc import Iterable
from typing import Any

from gpuyard.api import names
from gpuyard.clouds.openshift.objects import manifest
from gpuyard.kube import kinds


def role_name(pool: str) -> str:
    return f"gpuyard-pool-{pool}"


def manifests(pool: str, sets: Iterable[str], autoscalers: Iterable[str]) -> list[dict[str, Any]]:
    """They serve either scaler, since editing the GpuPool can change that."""
    name, own = role_name(pool), sorted(sets)
    rules = [
        _rule(kinds.MACHINE_SET, "list"),
        _rule(kinds.MACHINE_SET, "get patch", own),
        # Their names are random, so RBAC cannot tell the pool's from the rest.
        _rule(kinds.MACHINE, "list patch"),
        _rule(kinds.MACHINE_AUTOSCALER, "list"),
        _rule(kinds.MACHINE_AUTOSCALER, "create patch delete", sorted({*own, *autoscalers})),
    ]
    role = {"apiGroup": "rbac.authorization.k8s.io", "kind": kinds.ROLE.kind, "name": name}
    account = {"kind": "ServiceAccount", "name": names.CONTROLLER, "namespace": names.NAMESPACE}
    return [
        manifest(kinds.ROLE, name, pool, rules=rules),
        manifest(kinds.ROLE_BINDING, name, pool, roleRef=role, subjects=[account]),
    ]


def _rule(kind: kinds.Kind, verbs: str, only: list[str] | None = None) -> dict[str, Any]:
    rule = {"apiGroups": [kind.api_version.partition("/")[0]], "resources": [kind.plural]}
    return rule | {"verbs": verbs.split()} | ({} if only is None else {"resourceNames": only})
