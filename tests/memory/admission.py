"""What the API server does to an object before storing it: defaults, pruning and validation."""

import re
from functools import cache

from gpuyard.api import crd
from tests.memory.status import invalid

_LABEL_VALUE = re.compile(r"([A-Za-z0-9]([\w.-]{0,61}[A-Za-z0-9])?)?")
_TYPES = {
    "object": (dict,),
    "array": (list,),
    "string": (str,),
    "integer": (int,),
    "number": (int, float),
    "boolean": (bool,),
}
_CHECKS = {
    "type": lambda value, name: type(value) in _TYPES[name],
    "enum": lambda value, choices: value in choices,
    "required": lambda value, keys: all(key in value for key in keys),
    # An int-or-string field has both kinds of rule, and each applies only to its own type.
    "pattern": lambda value, pattern: not isinstance(value, str) or re.search(pattern, value),
    "minimum": lambda value, least: isinstance(value, str) or value >= least,
    "maximum": lambda value, most: isinstance(value, str) or value <= most,
    **{
        f"min{each}": lambda value, n: len(value) >= n for each in ("Length", "Items", "Properties")
    },
    **{
        f"max{each}": lambda value, n: len(value) <= n for each in ("Length", "Items", "Properties")
    },
}


def admit(kind, obj, *, applied=False):
    """A new copy of the object as it would be stored. Raises a Refusal if it is invalid."""
    metadata = {key: value for key, value in _without_nulls(obj["metadata"]).items() if value}
    for key, value in metadata.get("labels", {}).items():
        if not _LABEL_VALUE.fullmatch(value):
            raise invalid(("metadata", "labels"), f"Invalid value for {key}: {value!r}")
    if schema := _schemas().get(kind.kind):
        return _conform(obj, schema, (), applied) | {"metadata": metadata}
    obj = _without_nulls(obj) | {"metadata": metadata}
    if kind.kind == "Pod":
        _default_pod(obj["spec"])
    elif kind.kind == "Node":
        status = obj.setdefault("status", {})
        for key in status.keys() & {"capacity", "allocatable"}:
            status[key] = _quantities(status[key])
        if status.get("capacity") and not status.get("allocatable"):
            status["allocatable"] = status["capacity"]
    return obj


@cache
def _schemas():
    specs = [each["spec"] for each in crd.definitions()]
    return {s["names"]["kind"]: s["versions"][0]["schema"]["openAPIV3Schema"] for s in specs}


def _conform(value, schema, path, applied):
    if value is None and schema.get("nullable"):
        return None
    if isinstance(value, dict) and (schema.keys() & {"properties", "additionalProperties"}):
        known, other = schema.get("properties", {}), schema.get("additionalProperties")
        defaulted = [key for key, part in known.items() if "default" in part]
        value = value | {key: known[key]["default"] for key in defaulted if value.get(key) is None}
        # A patch loses its unknown fields and its nulls. An apply is refused for them.
        parts = {key: known.get(key, other) for key in value}
        if applied and (unknown := [key for key in parts if parts[key] is None]):
            raise invalid((*path, unknown[0]), "field not declared in schema")
        value = {
            key: _conform(value[key], part, (*path, key), applied)
            for key, part in parts.items()
            if part is not None and (value[key] is not None or applied or part.get("nullable"))
        }
    elif isinstance(value, list) and "items" in schema:
        value = [
            _conform(each, schema["items"], (*path, n), applied) for n, each in enumerate(value)
        ]
    for keyword, holds in _CHECKS.items():
        if keyword in schema and not holds(value, schema[keyword]):
            raise invalid(path, f"Invalid value: {value!r:.80}: {keyword} is {schema[keyword]}")
    return value


def _without_nulls(value):
    if isinstance(value, dict):
        return {key: _without_nulls(each) for key, each in value.items() if each is not None}
    return [_without_nulls(each) for each in value] if isinstance(value, list) else value


def _default_pod(spec):
    spec.setdefault("terminationGracePeriodSeconds", 30)
    for container in (*spec.get("initContainers", ()), *spec["containers"]):
        resources = container.setdefault("resources", {})
        if limits := _quantities(resources.get("limits", {})):
            resources["limits"] = limits
        if requests := limits | _quantities(resources.get("requests", {})):
            resources["requests"] = requests


def _quantities(amounts):
    return {name: str(amount) for name, amount in amounts.items()}
