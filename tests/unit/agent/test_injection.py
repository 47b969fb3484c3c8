import json
from typing import get_args

import jsonschema
import pytest
from referencing import Registry, Resource
from referencing.jsonschema import DRAFT7

from gpuyard.agent.actuate.injection import LINKS, Injection
from gpuyard.agent.desired import InstalledHook
from gpuyard.agent.plan.injection import choose_mode
from gpuyard.api.runtime import CdiState
from gpuyard.host.driver import find_driver
from gpuyard.host.node_paths import CDI_SPEC
from gpuyard.host.root import Root
from gpuyard.model import catalog
from gpuyard.sandbox.simulator.loader import scratch_machine


@pytest.mark.parametrize(
    ("wanted", "with_cdi"), [("auto", {"on"}), ("cdi", {"on", "unknown"}), ("mounts", set())]
)
def test_cdi_is_never_chosen_where_it_may_have_been_turned_off(wanted, with_cdi):
    assert {cdi for cdi in get_args(CdiState) if choose_mode(wanted, cdi) == "cdi"} == with_cdi


HOOK = InstalledHook("/hook", ("/hook/run",), ("LC_ALL=C",))


@pytest.fixture
def prepared():
    card = catalog.card("t4")
    with scratch_machine(["t4"]) as (path, _):
        injection = Injection(Root(path), lambda: None)
        injection.prepare(find_driver(path), [card])
        yield Root(path), injection, card.gpu.uuid


def test_the_spec_fits_the_cdi_schema(shared, prepared):
    folder = shared / "data/container-device-interface/schema"
    schema, definitions = (
        json.loads((folder / f"{n}.json").read_text()) for n in ("schema", "defs")
    )
    registry = Registry().with_resource("defs.json", Resource(definitions, DRAFT7))
    root, injection, _ = prepared
    injection.prepare(find_driver(root.path), [catalog.card("t4")], HOOK)
    spec = json.loads((root / CDI_SPEC).read_text())
    assert list(jsonschema.Draft7Validator(schema, registry=registry).iter_errors(spec)) == []


def test_both_modes_give_a_container_the_same_things(prepared):
    root, injection, uuid = prepared
    spec = json.loads((root / CDI_SPEC).read_text())
    common, (own,) = spec["containerEdits"], spec["devices"]
    plain = injection.allocate_response([uuid])
    assert {m.container_path: root.resolve(m.host_path) for m in plain.mounts} == {
        m["containerPath"]: m["hostPath"] for m in common["mounts"]
    }
    nodes = common.get("deviceNodes", []) + own["containerEdits"]["deviceNodes"]
    assert [device.host_path for device in plain.devices] == [node["path"] for node in nodes]
    assert {f"{name}={value}" for name, value in plain.envs.items()} == set(common["env"])
    injection.mode = "cdi"
    assert injection.allocate_response([uuid]).envs == plain.envs


def test_plain_mounts_tell_files_of_one_name_apart_and_mend_their_links(prepared):
    root, injection, uuid = prepared
    (root / "/usr/share/vulkan/icd.d/nvidia_layers.json").write_text("{}")
    made_by_the_runtime = root / f"{LINKS}/nvidia-smi"
    made_by_the_runtime.unlink()
    made_by_the_runtime.mkdir()
    files = find_driver(root.path)
    injection.prepare(files, [catalog.card("t4")])
    given = {
        m.container_path: root.resolve(m.host_path)
        for m in injection.allocate_response([uuid]).mounts
    }
    assert sum(path.endswith("/nvidia_layers.json") for path in files.others) == 2
    assert given.items() >= files.others.items()


@pytest.mark.parametrize(
    ("installed", "has_hook"), [(HOOK, True), (InstalledHook(failure="noexec"), False)]
)
def test_the_spec_has_either_the_hook_or_the_cuda_images_search_path(prepared, installed, has_hook):
    root, injection, uuid = prepared
    injection.prepare(find_driver(root.path), [catalog.card("t4")], installed)
    edits = json.loads((root / CDI_SPEC).read_text())["containerEdits"]
    assert [each["env"] for each in edits.get("hooks", ())] == [["LC_ALL=C"]] * has_hook
    assert ("/usr/local/nvidia/lib64" in {m["containerPath"] for m in edits["mounts"]}) != has_hook
    assert "/usr/local/nvidia/lib64" in {
        m.container_path for m in injection.allocate_response([uuid]).mounts
    }


@pytest.mark.parametrize(("model", "compat"), [("t4", "compat"), ("gtx-1080-ti", "no-compat")])
def test_forward_compatibility_is_only_for_professional_cards(prepared, model, compat):
    root, injection, _ = prepared
    injection.prepare(find_driver(root.path), [catalog.card(model)], HOOK)
    (hook,) = json.loads((root / CDI_SPEC).read_text())["containerEdits"]["hooks"]
    assert hook["args"][:3] == ["/hook/run", "580.178.04", compat]
