"""The CustomResourceDefinitions, made from the resources' types."""

import re
from collections.abc import Mapping
from typing import Any

from gpuyard.api import gpunode, names, policy, pool
from gpuyard.api.schema import Schema, structural


def definitions() -> list[dict[str, Any]]:
    ready = f'.status.conditions[?(@.type=="{gpunode.READY}")]'
    return [
        definition(
            "GpuNode",
            "gpunodes",
            "The GPUs of the Node of the same name, and how they are doing.",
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
            "How the GPUs of the nodes that it selects are driven, cut and shared.",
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
            "GPU machines of one type in a cloud. Deleting this object deletes none of them.",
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
    """A cluster-scoped resource. `fields` types its spec and status; `columns` are JSONPaths."""
    properties = {
        "apiVersion": {"type": "string"},
        "kind": {"type": "string"},
        "metadata": {"type": "object"},
        **{name: structural(model) for name, model in fields.items()},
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


def _column_type(schema: Schema, path: str) -> str:
    """Raises KeyError for a path to no field, whose column would be blank for ever."""
    for step in re.sub(r"\[.*?\]", "", path).split(".")[1:]:
        schema = schema.get("items", schema)["properties"][step]
    return str(schema["type"])
