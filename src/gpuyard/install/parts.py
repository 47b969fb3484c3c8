"""The pieces that manifests share."""

from typing import Any

from gpuyard.api import names
from gpuyard.kube import kinds

Manifest = dict[str, Any]

NAME_LABEL = "app.kubernetes.io/name"
PART_OF = {"app.kubernetes.io/part-of": "gpuyard"}
# Marks what upgrading and uninstalling may remove.
INSTALLED_LABEL = f"{names.GROUP}/installed"
# The service account of driver pods, and the value of their name label.
DRIVER = "gpuyard-driver"


def manifest(kind: kinds.Kind, name: str, **fields: Any) -> Manifest:
    place = {"namespace": names.NAMESPACE} if kind.namespaced else {}
    metadata = {"name": name, **place, "labels": {**PART_OF, INSTALLED_LABEL: "true"}}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, **fields}


def labelled(made: Manifest, labels: dict[str, str]) -> Manifest:
    made["metadata"]["labels"] |= labels
    return made
