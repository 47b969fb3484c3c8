"""Files of GpuPolicies."""

import re
from collections.abc import Iterable, Iterator, Mapping
from typing import Any, Literal

import msgspec

from gpuyard.api import names
from gpuyard.api.driver import has_tag
from gpuyard.api.meta import Model
from gpuyard.api.policy import PolicySpec
from gpuyard.compat.documents import Document, Steps
from gpuyard.compat.mig_parted import entry_mistakes
from gpuyard.compat.strict import InvalidFileError, Remark, convert, remark
from gpuyard.model.policy import mistakes

HEAD = {"apiVersion": names.API_VERSION, "kind": "GpuPolicy"}
_NAME = re.compile(r"(?=.{,253}$)[a-z0-9]([a-z0-9-]*[a-z0-9])?(\.[a-z0-9]([a-z0-9-]*[a-z0-9])?)*")
_KUBECTL_COPY = "kubectl.kubernetes.io/last-applied-configuration"


class _Metadata(Model, frozen=True, kw_only=True):
    name: str
    labels: dict[str, str] | None = None
    annotations: dict[str, str] | None = None
    # What `kubectl get -o yaml` and kustomize add. It is read past, and never sent.
    namespace: Any = None
    uid: Any = None
    resource_version: Any = None
    generation: Any = None
    creation_timestamp: Any = None
    managed_fields: Any = None


class _Manifest(Model, frozen=True, kw_only=True):
    api_version: Literal["gpuyard.io/v1alpha1"]
    kind: Literal["GpuPolicy"]
    metadata: _Metadata
    spec: PolicySpec = msgspec.field(default_factory=PolicySpec)
    status: Any = None


def manifests(documents: Iterable[Document]) -> list[dict[str, Any]]:
    """Checked, and ready to apply. Raises InvalidFileError with the mistakes of them all."""
    found = []
    places: dict[str, str] = {}
    remarks: list[Remark] = []
    for each in documents:
        try:
            typed = _typed(each)
        except InvalidFileError as error:
            remarks += error.remarks
            continue
        remarks += [remark(each, path, message) for path, message in _mistakes(typed, places)]
        places[typed.metadata.name] = each.place
        found.append(_manifest(typed.metadata, each.at("spec").value or {}))
    if remarks:
        raise InvalidFileError(remarks)
    return found


def _typed(document: Document) -> _Manifest:
    if isinstance(kind := document.at("kind").value, str) and kind.lower() != "gpupolicy":
        message = f"apply takes GpuPolicy, not {kind!r}. `gpuyard import` reads NVIDIA's objects."
        raise InvalidFileError([remark(document, ("kind",), message)])
    return convert(document, _Manifest)


def _mistakes(typed: _Manifest, places: Mapping[str, str]) -> Iterator[tuple[Steps, str]]:
    name = typed.metadata.name
    if not _NAME.fullmatch(name):
        yield ("metadata", "name"), "use lower-case letters and digits, joined by - or a dot."
    if name in places:
        yield ("metadata", "name"), f"the policy at {places[name]} has the same name."
    for mistake in mistakes(typed.spec):
        yield ("spec", *mistake.path), mistake.message
    if has_tag(typed.spec.driver.image):
        yield ("spec", "driver", "image"), "leave the tag out, and set version. Or give a digest."
    for layout, entries in typed.spec.mig.layouts.items():
        for position, entry in enumerate(entries):
            for key, message in entry_mistakes(entry):
                yield ("spec", "mig", "layouts", layout, position, key), message


def _manifest(metadata: _Metadata, spec: Mapping[str, Any]) -> dict[str, Any]:
    """The spec stays as written: a default that is spelled out takes the field over from others."""
    notes = {k: v for k, v in (metadata.annotations or {}).items() if k != _KUBECTL_COPY}
    kept = {"name": metadata.name, "labels": metadata.labels, "annotations": notes}
    return {**HEAD, "metadata": {k: v for k, v in kept.items() if v}, "spec": _filled(spec)}


def _filled(value: Any) -> Any:
    if isinstance(value, dict):
        return {key: _filled(each) for key, each in value.items() if each is not None}
    return [_filled(each) for each in value] if isinstance(value, list) else value
