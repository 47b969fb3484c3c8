"""The ValidatingAdmissionPolicy that confines each agent to its own Node and GpuNode.

RBAC cannot express "only the Node that this pod runs on".
"""

from typing import Any

from gpuyard.api import names
from gpuyard.install import agent_labels

_RESOURCE_PREFIXES = ["nvidia.com/"]
_NODE_CLAIM = "authentication.kubernetes.io/node-name"


def _under(prefixes: list[str]) -> str:
    return f"{prefixes}.exists(prefix, key.startsWith(prefix))"


# For each part of a Node, which of its keys may change. Fields that Kubernetes adds later are
# refused without being named here.
_MAY_CHANGE = {
    "spec": "key == 'taints' && variables.other_taints_stay",
    "metadata": "key in ['labels', 'annotations', 'managedFields', 'resourceVersion']",
    "metadata.labels": f"key.matches('{agent_labels.PATTERN}')",
    # The controller keeps the state of driver rollouts there.
    "metadata.annotations": "false",
    "status": "key in ['capacity', 'allocatable']",
    "status.capacity": _under(_RESOURCE_PREFIXES),
    "status.allocatable": _under(_RESOURCE_PREFIXES),
}


def policy_spec() -> dict[str, Any]:
    """Returns the spec of the ValidatingAdmissionPolicy."""
    account = f"system:serviceaccount:{names.NAMESPACE}:{names.AGENT}"
    variables = {"node": f"request.userInfo.?extra[?'{_NODE_CLAIM}'][?0].orValue('')"}
    others = (
        "dyn({}).?spec.?taints.orValue([])"
        f".filter(taint, taint.key != '{names.STOPPING_TAINT}' || taint.effect != 'NoSchedule')"
    )
    variables["other_taints_stay"] = f"{others.format('object')} == {others.format('oldObject')}"
    validations = [
        _rule("variables.node != ''", "'this token is not bound to a pod on a node'"),
        _rule(
            "request.name == variables.node",
            "'the agent of node ' + variables.node + ' may write only its own Node and GpuNode'",
        ),
        _rule(
            "request.resource.resource != 'gpunodes' || object == null"
            " || dyn(object).?spec.orValue({})"
            " == (oldObject == null ? {} : dyn(oldObject).?spec.orValue({}))",
            "'an agent may not change the spec of its GpuNode'",
        ),
        # A finalizer would hold up the deletion of the CRD, and so an uninstall.
        _rule(
            "request.resource.resource != 'gpunodes' || object == null"
            " || dyn(object).metadata.?finalizers.orValue([])"
            " == (oldObject == null ? [] : dyn(oldObject).metadata.?finalizers.orValue([]))",
            "'an agent may not change the finalizers of its GpuNode'",
        ),
    ]
    for part, allowed in _MAY_CHANGE.items():
        name = part.rpartition(".")[2]
        variables |= _refused_keys(name, part, allowed)
        validations.append(
            _rule(
                f"request.resource.resource != 'nodes' || size(variables.{name}) == 0",
                f"'an agent may not change ' + variables.{name}[0] + ' in the {part} of its Node'",
            )
        )
    return {
        "failurePolicy": "Fail",
        "matchConstraints": {
            "resourceRules": [_writes("", "nodes"), _writes(names.GROUP, "gpunodes")]
        },
        "matchConditions": [
            {"name": "agent", "expression": f"request.userInfo.username == '{account}'"}
        ],
        "variables": [{"name": name, "expression": each} for name, each in variables.items()],
        "validations": validations,
    }


def _refused_keys(name: str, part: str, allowed: str) -> dict[str, str]:
    """Returns CEL variables, of which `name` lists the forbidden changes to the keys of `part`."""
    path = part.replace(".", ".?")
    new, old = f"variables.new_{name}", f"variables.old_{name}"
    written = f"{new}.filter(key, !(key in {old}) || {old}[key] != {new}[key])"
    removed = f"{old}.filter(key, !(key in {new}))"
    return {
        f"new_{name}": f"dyn(object).?{path}.orValue({{}})",
        f"old_{name}": f"dyn(oldObject).?{path}.orValue({{}})",
        name: f"({written} + {removed}).filter(key, !({allowed}))",
    }


def _rule(holds: str, message: str) -> dict[str, str]:
    return {"expression": holds, "messageExpression": message, "reason": "Forbidden"}


def _writes(group: str, resource: str) -> dict[str, list[str]]:
    return {
        "apiGroups": [group],
        "apiVersions": ["*"],
        "resources": [resource, f"{resource}/status"],
        "operations": ["CREATE", "UPDATE", "DELETE"],
    }
