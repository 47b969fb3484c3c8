"""The Role that lets the controller scale one pool, which is created and deleted with the pool."""

from collections.abc import Iterable
from typing import Any

from gpuyard.api import names
from gpuyard.clouds.openshift.objects import manifest
from gpuyard.kube import kinds


def role_name(pool: str) -> str:
    return f"gpuyard-pool-{pool}"


def manifests(pool: str, sets: Iterable[str], autoscalers: Iterable[str]) -> list[dict[str, Any]]:
    """Return the Role and the RoleBinding for these MachineSets and MachineAutoscalers.

    They cover both scalers, because editing the GpuPool can change its scaler.
    """
    name, own = role_name(pool), sorted(sets)
    rules = [
        _rule(kinds.MACHINE_SET, "list"),
        _rule(kinds.MACHINE_SET, "get patch", own),
        # Machines have random names, so RBAC cannot tell the pool's from the rest.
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
