"""The labels that mark installed objects, and the helpers that build labelled manifests."""

from collections.abc import Callable
from typing import Any

from gpuyard.api import names
from gpuyard.kube import kinds
from gpuyard.kube.objects import Meta

Manifest = dict[str, Any]
Progress = Callable[[str], None]

NAME_LABEL = "app.kubernetes.io/name"
PART_OF = {"app.kubernetes.io/part-of": "gpuyard"}
# Marks what an upgrade or an uninstall may remove. Its value is the object's own name, so that
# somebody's copy of one of our objects is not taken for ours.
INSTALLED_LABEL = f"{names.GROUP}/installed"


def manifest(kind: kinds.Kind, name: str, **fields: Any) -> Manifest:
    """Returns a manifest with gpuyard's labels and, for a namespaced kind, its namespace."""
    place = {"namespace": names.NAMESPACE} if kind.namespaced else {}
    metadata = {"name": name, **place, "labels": {**PART_OF, INSTALLED_LABEL: name}}
    return {"apiVersion": kind.api_version, "kind": kind.kind, "metadata": metadata, **fields}


def labelled(made: Manifest, labels: dict[str, str]) -> Manifest:
    """Adds labels to a manifest, and returns that manifest."""
    made["metadata"]["labels"] |= labels
    return made


def is_ours(metadata: Meta) -> bool:
    """Returns whether gpuyard installed the object."""
    return metadata.labels.get(INSTALLED_LABEL) == metadata.name


def quiet(line: str) -> None:
    """Discards a line of progress. It is the default for `progress` parameters."""
