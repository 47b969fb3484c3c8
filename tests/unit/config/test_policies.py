import json
from pathlib import Path

import msgspec
import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.api.policy import PolicySpec
from gpuyard.config import files, policies, writing
from gpuyard.config.document import Document
from gpuyard.config.validate import InvalidFileError

HEAD = "apiVersion: gpuyard.io/v1alpha1\nkind: GpuPolicy\nmetadata: {name: a}\n"
LAYOUT = "mig: {layouts: {a: [{devices: all, %s}]}}"


def refused(found):
    with pytest.raises(InvalidFileError) as caught:
        policies.manifests(found)
    return [str(each) for each in caught.value.diagnostics]


@pytest.mark.parametrize(
    ("line", "said"),
    [
        ("nodeselector: {}", "spec.nodeselector: unknown key. Did you mean nodeSelector?"),
        ("layout: a", "spec.layout: unknown key. It belongs under spec.mig."),
        ("colour: red", "The keys here are nodeSelector, priority, injection"),
        ("mig: {strategy: mix}", "give mixed, none or single, not 'mix'. Did you mean mixed?"),
        ("mig: {strategy: off}", "give mixed, none or single, not off."),
        ("mig: {layout: no}", 'YAML reads no as false. Put it in quotes: "no".'),
        ("driver: {version: 580.10}", 'YAML reads 580.10 as a number. Put it in quotes: "580.10".'),
        ("nodeSelector: {gpu: true}", "spec.nodeSelector.gpu: YAML reads true as true."),
        ("priority: 010", "may read 010 as octal"),
        ("priority: '1'", "give a whole number, not '1'."),
        ("sharing: {replicas: 2}", "spec.sharing: give a list, not keys with values."),
        ("sharing: [{resource: nvidia.com/gpu}]", "missing. Give a whole number from 2 to 1000."),
        ("sharing: [{resource: nvidia.com/gpu, replica: 2}]", "Did you mean replicas?"),
        (
            "sharing: [{resource: gpu, replicas: 2}]",
            "spec.sharing[0].resource: name nvidia.com/gpu",
        ),
        ("exclude: ['0']", "spec.exclude[0]: '0' names no GPU."),
        (LAYOUT % "mig-enabled: false, device-filter: 0x233010DE", 'quotes: "0x233010DE".'),
        (LAYOUT % "mig-enabled: true, mig-devices: {1g: 1}", "'1g' is not a MIG profile"),
        ('"a\\nb\\e": 1', "spec.a\\nb\\x1b: unknown key."),
    ],
)
def test_an_error_comes_with_its_line_and_a_remedy(read, line, said):
    (diagnostic_at,) = refused(read(a=f"{HEAD}spec:\n  {line}"))
    assert diagnostic_at.startswith("a.yaml:5: ")
    assert said in diagnostic_at


def test_the_mistakes_of_all_files_come_at_once(read):
    found = read(a=f"{HEAD}prio: 1\nspec: {{exclude: 1}}\n---\n{HEAD}", b=HEAD, c="kind: Pod")
    assert [each.split(": ")[:2] for each in refused(found)] == [
        ["a.yaml:4", "prio"],
        ["a.yaml:5", "spec.exclude"],
        ["b.yaml:3", "metadata.name"],
        ["c.yaml:1", "kind"],
    ]


def test_what_kubectl_get_prints_is_sent_without_the_servers_fields(read):
    metadata = {"name": "a", "uid": "1", "resourceVersion": "2", "labels": {"team": "x"}}
    spec = {"priority": 0, "mig": None}
    text = json.dumps({**policies.HEAD, "metadata": metadata, "spec": spec, "status": {"nodes": 1}})
    assert policies.manifests(read(a=text)) == [
        {
            **policies.HEAD,
            "metadata": {"name": "a", "labels": {"team": "x"}},
            "spec": {"priority": 0},
        }
    ]


def test_the_examples_have_no_mistakes():
    paths = sorted(map(str, (Path(__file__).parents[3] / "examples").glob("*.yaml")))
    assert len(policies.manifests(files.read_all(paths))) == len(paths) > 0


_TRICKY = st.text() | st.sampled_from(["y", "off", "1e3", "0o7", "1_0", "08", ".5", "~", "<<"])


@given(st.dictionaries(st.text("ab1."), _TRICKY))
def test_written_policies_read_back_unchanged(selector):
    spec = PolicySpec(node_selector=selector)
    written = files.embedded(Document("out", 1, writing.to_yaml({"a": spec})))
    (manifest,) = policies.manifests([written])
    assert msgspec.convert(manifest["spec"], PolicySpec) == spec
