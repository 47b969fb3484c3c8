from typing import Annotated, Literal

import jsonschema
import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api import crd
from gpuyard.api.gpunode import GpuNodeStatus, GpuStatus
from gpuyard.api.meta import Model, condition, doc
from gpuyard.api.policy import PolicySpec
from gpuyard.api.schema import structural


class Part(Model):
    """A part.

    With more to say.
    """

    long_name: str
    count: Annotated[int | None, doc("How many.")] = None


class Tree(Model):
    children: "tuple[Tree, ...]"


def test_a_struct_has_wire_names_descriptions_and_required_fields():
    assert structural(Part) == {
        "type": "object",
        "description": "A part.\n\nWith more to say.",
        "properties": {
            "longName": {"type": "string"},
            "count": {
                "type": "integer",
                "format": "int64",
                "nullable": True,
                "description": "How many.",
            },
        },
        "required": ["longName"],
    }


def test_a_fields_description_wins_over_its_types_and_rules_pass_through():
    rules = {"x-kubernetes-validations": [{"rule": "self.longName != ''"}]}
    schema = structural(Annotated[Part, doc("Mine."), msgspec.Meta(extra_json_schema=rules)])
    assert schema == structural(Part) | rules | {"description": "Mine."}


@pytest.mark.parametrize("model", [Tree, bytes, bool | str, Literal["a", 1], tuple[int, str]])
def test_refuses_what_a_structural_schema_cannot_say(model):
    with pytest.raises(TypeError, match="cannot describe"):
        structural(model)


@given(
    st.builds(
        GpuNodeStatus,
        conditions=st.tuples(st.builds(condition, st.text(), st.booleans(), st.text())),
        gpus=st.tuples(
            st.builds(
                GpuStatus,
                address=st.text(),
                state=st.sampled_from(["Ready", "Waiting", "Unusable"]),
                reason=st.text(),
                index=st.none() | st.integers(0, 15),
            )
        ),
        resources=st.dictionaries(st.text(), st.integers(0, 99)),
    )
)
def test_every_status_fits_the_schema(status):
    (version,) = crd.definitions()[0]["spec"]["versions"]
    encoded = msgspec.json.decode(msgspec.json.encode({"status": status}))
    jsonschema.Draft4Validator(version["schema"]["openAPIV3Schema"]).validate(encoded)


def with_defaults(schema):
    fields = schema.get("properties", {}).items()
    return {name: with_defaults(each) for name, each in fields if "default" in each}


def test_the_api_servers_defaults_do_not_change_what_a_policy_means():
    (policy,) = (each for each in crd.definitions() if each["spec"]["names"]["kind"] == "GpuPolicy")
    spec = with_defaults(policy["spec"]["versions"][0]["schema"]["openAPIV3Schema"])["spec"]
    assert spec["driver"] == {"upgrade": {}}
    assert msgspec.convert(spec, PolicySpec) == PolicySpec()


def undescribed(schema, path):
    """The paths of the fields for which `kubectl explain` would show no text."""
    inner = schema.get("items") or schema.get("additionalProperties") or schema
    if not (schema.get("description") or inner.get("description")):
        yield path
    while nested := schema.get("items") or schema.get("additionalProperties"):
        schema = nested
    for name, field in schema.get("properties", {}).items():
        yield from undescribed(field, f"{path}.{name}")


@pytest.mark.parametrize("kind", ["GpuNode", "GpuPolicy"])
def test_every_field_has_a_description(kind):
    (spec,) = (each["spec"] for each in crd.definitions() if each["spec"]["names"]["kind"] == kind)
    parts = spec["versions"][0]["schema"]["openAPIV3Schema"]["properties"]
    assert [path for part in ("spec", "status") for path in undescribed(parts[part], part)] == []


def test_a_printer_column_has_the_type_of_its_field_and_cannot_miss_one():
    def columns(**paths):
        made = crd.definition("A", "as", "", fields={"spec": Part}, columns=paths)
        return [each["type"] for each in made["spec"]["versions"][0]["additionalPrinterColumns"]]

    assert columns(Name=".spec.longName", Count=".spec.count") == ["string", "integer", "date"]
    with pytest.raises(KeyError):
        columns(Name=".spec.name")
