"""The CustomResourceDefinitions, generated from the resources' msgspec types."""

import re
from collections.abc import Mapping
from typing import Any

from gpuyard.api import gpunode, names, policy, pool
from gpuyard.api.schema import Schema, allow_emptying, allow_emptying_fields, structural


def definitions() -> list[dict[str, Any]]:
    """Returns the CustomResourceDefinitions of GpuNode, GpuPolicy and GpuPool."""
    ready = f'.status.conditions[?(@.type=="{gpunode.READY}")]'
    return [
        definition(
            "GpuNode",
            "gpunodes",
            "A GpuNode reports the GPUs of the Node with the same name: their health, their MIG "
            "partitions and the pods that use them. gpuyard's agent on that node creates it.",
            fields={"spec": gpunode.GpuNodeSpec, "status": gpunode.GpuNodeStatus},
            columns={
                "Ready": f"{ready}.status",
                "GPUs": ".status.summary",
                "Driver": ".status.driver.version",
                "Policy": ".status.policy.name",
                "Reason": f"{ready}.reason",
            },
        ),
        definition(
            "GpuPolicy",
            "gpupolicies",
            "A GpuPolicy configures the GPUs of the nodes that it selects: the NVIDIA driver, MIG "
            "partitioning and time-slicing. A node with no policy advertises its GPUs as they are.",
            fields={"spec": policy.PolicySpec, "status": policy.PolicyStatus},
            columns={
                "Ready": f"{ready}.status",
                "Priority": ".spec.priority",
                "Nodes": ".status.nodes",
                "Applied": ".status.applied",
                "Reason": f"{ready}.reason",
            },
        ),
        definition(
            "GpuPool",
            "gpupools",
            "A GpuPool is a group of cloud machines of one GPU instance type, which is scaled up "
            "for pending pods and down when idle. Deleting the GpuPool deletes no machine; "
            "`gpuyard pool delete` does.",
            fields={"spec": pool.CheckedSpec, "status": pool.PoolStatus},
            columns={
                "Ready": f"{ready}.status",
                "Type": ".spec.instanceType",
                "Nodes": ".status.ready",
                "Arriving": ".status.arriving",
                "Max": ".spec.max",
                "Growth": f'.status.conditions[?(@.type=="{pool.CAN_GROW}")].reason',
            },
        ),
    ]


def definition(
    kind: str,
    plural: str,
    description: str,
    *,
    fields: Mapping[str, Any],
    columns: Mapping[str, str],
) -> dict[str, Any]:
    """Returns the CustomResourceDefinition of a cluster-scoped resource.

    `fields` gives the types of `spec` and `status`. `columns` gives the JSONPath of each column
    that `kubectl get` prints.
    """
    properties = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        **{name: _part(kind, name, model) for name, model in fields.items()},
    }
    schema = {"type": "object", "description": description, "properties": properties}
    version = {
        "name": names.API_VERSION.rpartition("/")[2],
        "served": True,
        "storage": True,
        "subresources": {"status": {}},
        "additionalPrinterColumns": [
            *(
                {"name": name, "type": _column_type(schema, path), "jsonPath": path}
                for name, path in columns.items()
            ),
            {"name": "Age", "type": "date", "jsonPath": ".metadata.creationTimestamp"},
        ],
        "schema": {"openAPIV3Schema": schema},
    }
    return {
        "apiVersion": "apiextensions.k8s.io/v1",
        "kind": "CustomResourceDefinition",
        "metadata": {"name": f"{plural}.{names.GROUP}"},
        "spec": {
            "group": names.GROUP,
            "scope": "Cluster",
            "names": {"kind": kind, "plural": plural, "singular": kind.lower()},
            "versions": [version],
        },
    }


def _part(kind: str, name: str, model: Any) -> Schema:
    """The schema of a resource's spec or status."""
    if name == "spec" and kind != "GpuNode":  # People write these, with any tool.
        return allow_emptying(structural(model), defaults=True)
    # Several of gpuyard's components share this part, so only its fields may be atomic.
    return allow_emptying_fields(structural(model), defaults=False)


def _column_type(schema: Schema, path: str) -> str:
    """Returns the type of the field at a JSONPath, or raises KeyError if there is no such field."""
    for step in re.sub(r"\[.*?\]", "", path).split(".")[1:]:
        schema = schema.get("items", schema)["properties"][step]
    return str(schema["type"])
