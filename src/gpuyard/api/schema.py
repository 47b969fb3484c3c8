"""Converts msgspec types to the structural OpenAPI schemas that a CRD needs.

msgspec's own JSON Schema does not work: the API server refuses `$ref`, `anyOf` with null, `const`
and an `enum` with no type. Defaults are left out, so that they are defined only in the types.
"""

import inspect
from collections.abc import Mapping
from typing import Any

from msgspec import Meta
from msgspec import inspect as types

Schema = dict[str, Any]

_LIMITS = {
    types.StrType: {"min_length": "minLength", "max_length": "maxLength", "pattern": "pattern"},
    types.ListType: {"min_length": "minItems", "max_length": "maxItems"},
    types.VarTupleType: {"min_length": "minItems", "max_length": "maxItems"},
    types.DictType: {"min_length": "minProperties", "max_length": "maxProperties"},
}


def checked(rules: Mapping[str, str], **bounds: int) -> Meta:
    """Annotates a field with CEL validation rules, each mapped to its error message.

    The API server estimates the rules' cost from `bounds`, such as `maxLength`. Only the API server
    checks the rules and bounds. Decoding does not.
    """
    validations = [{"rule": rule, "message": message} for rule, message in rules.items()]
    return Meta(extra_json_schema={"x-kubernetes-validations": validations, **bounds})


def bounded(**bounds: int) -> Meta:
    """Annotates a field with OpenAPI bounds, such as `maxItems`.

    The API server checks the bounds on each write. Decoding does not, so an object that was stored
    before a bound existed can still be read.
    """
    return Meta(extra_json_schema=bounds)


def structural(model: Any) -> Schema:
    """Returns the structural schema of a type, or raises TypeError if the type can have none."""
    return _convert(types.type_info(model), ())


def allow_emptying(schema: Schema, *, defaults: bool) -> Schema:
    """Returns `schema` changed so that a server-side apply can replace a filled object with `{}`.

    When an apply removes the last field of an object, the API server leaves null in its place and
    then refuses that null. With `defaults`, such objects get the default `{}`, which replaces the
    null. A default would hide the difference between an absent and an empty optional struct, so
    those are atomic: an apply replaces them whole. Without `defaults` every struct is atomic, and
    maps stay as they are, because gpuyard's own writers leave empty maps out.
    """
    if schema.get("type") != "object":
        return schema
    if not schema.get("required"):
        if defaults and not schema.get("nullable"):
            schema = schema | {"default": {}}
        elif defaults or "properties" in schema:
            return schema | {"x-kubernetes-map-type": "atomic"}
    return allow_emptying_fields(schema, defaults=defaults)


def allow_emptying_fields(schema: Schema, *, defaults: bool) -> Schema:
    """Applies `allow_emptying` to each field of a struct, or to the values of a map."""
    if values := schema.get("additionalProperties"):
        return schema | {"additionalProperties": allow_emptying(values, defaults=defaults)}
    fields = schema["properties"].items()
    return schema | {"properties": {k: allow_emptying(v, defaults=defaults) for k, v in fields}}


def without_empty(fields: Mapping[str, Any]) -> dict[str, Any]:
    """Returns `fields` without the objects that hold no value, such as the defaults `{}`."""
    pruned = {k: without_empty(v) if isinstance(v, dict) else v for k, v in fields.items()}
    return {key: value for key, value in pruned.items() if value != {}}


def _convert(info: types.Type, parents: tuple[type, ...]) -> Schema:
    schema: Schema
    match info:
        case types.Metadata():
            return _convert(info.type, parents) | (info.extra_json_schema or {})
        case types.StructType() if info.cls not in parents and info.tag is None:
            return _struct(info, (*parents, info.cls))
        case types.UnionType():
            return _union(info, parents)
        case types.ListType() | types.VarTupleType():
            schema = {"type": "array", "items": _convert(info.item_type, parents)}
        case types.DictType():
            schema = {"type": "object", "additionalProperties": _convert(info.value_type, parents)}
        case _:
            schema = _scalar(info)
    limits = {name: getattr(info, key) for key, name in _LIMITS.get(type(info), {}).items()}
    return schema | {name: value for name, value in limits.items() if value is not None}


def _struct(info: types.StructType, parents: tuple[type, ...]) -> Schema:
    schema: Schema = {"type": "object"}
    if info.cls.__doc__:
        schema["description"] = inspect.cleandoc(info.cls.__doc__)
    schema["properties"] = {each.encode_name: _convert(each.type, parents) for each in info.fields}
    if required := [each.encode_name for each in info.fields if each.required]:
        schema["required"] = required
    return schema


def _union(info: types.UnionType, parents: tuple[type, ...]) -> Schema:
    choices = [_convert(each, parents) for each in info.types if each != types.NoneType()]
    nullable = {"nullable": True} if info.includes_none else {}
    if len(choices) == 1:
        return choices[0] | nullable
    if sorted(each.get("type", "") for each in choices) == ["integer", "string"]:
        bounds: Schema = {
            k: each[k] for each in choices for k in ("minimum", "maximum") if k in each
        }
        return {"x-kubernetes-int-or-string": True, **bounds, **nullable}
    if sorted(each.get("type", "") for each in choices) == ["array", "string"]:
        # A string or a list, as in mig-parted's `devices`. No OpenAPI type allows both, so the
        # value is checked when it is decoded.
        return {"x-kubernetes-preserve-unknown-fields": True, **nullable}
    raise TypeError(f"a structural schema cannot describe {info}; str may join int or a list")


def _scalar(info: types.Type) -> Schema:
    match info:
        case types.StrType():
            return {"type": "string"}
        case types.BoolType():
            return {"type": "boolean"}
        case types.IntType():
            return {"type": "integer", "format": "int64", **_bounds(info)}
        case types.FloatType():
            return {"type": "number", **_bounds(info)}
        case types.LiteralType() if all(type(each) is str for each in info.values):
            return {"type": "string", "enum": list(info.values)}
        case types.LiteralType() if all(type(each) is int for each in info.values):
            return {"type": "integer", "enum": list(info.values)}
        case types.AnyType():
            return {"x-kubernetes-preserve-unknown-fields": True}
    raise TypeError(f"a structural schema cannot describe {info}")


def _bounds(info: types.IntType | types.FloatType) -> Schema:
    schema = {"minimum": info.ge, "maximum": info.le, "multipleOf": info.multiple_of}
    # In OpenAPI 3.0, which CRDs follow, exclusiveness is a flag and not a second bound.
    if info.gt is not None:
        schema |= {"minimum": info.gt, "exclusiveMinimum": True}
    if info.lt is not None:
        schema |= {"maximum": info.lt, "exclusiveMaximum": True}
    return {name: value for name, value in schema.items() if value is not None}
