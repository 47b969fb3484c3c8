import json
import re

import pytest
from hypothesis import given
from hypothesis import strategies as st
from msgspec.structs import replace

from gpuyard.api.gpunode import GpuNodeStatus
from gpuyard.errors import GpuyardError
from gpuyard.model import report
from gpuyard.model.devices import advertised_devices
from gpuyard.model.hardware import Problem
from gpuyard.model.labels import label_value
from gpuyard.planner.node.predict import predict_devices
from tests.unit.model.machines import machine, policy

GPU = "nvidia.com/gpu"
BALANCED = ("h100-80gb", {"1g.10gb": 2, "2g.20gb": 1, "3g.40gb": 1})
SEVEN = ("h100-80gb", {"1g.10gb": 7})
DUMPS = "data/cloud-native-docs/gpu-operator/manifests/output"
NOT_FEATURE_DISCOVERYS = re.compile(r"gfd\.|gpu\.(deploy|machine)|gpu-driver|mig\.config")


def spec(**fields):
    read = policy(**fields)
    assert not read.error
    return read.spec


@pytest.mark.parametrize(
    ("dump", "card", "strategy"),
    [("mig-mixed-node-labels", BALANCED, "mixed"), ("mig-node-labels", "h100-80gb", "single")],
)
def test_labels_agree_with_those_of_a_real_h100(shared, dump, card, strategy):
    real = json.loads((shared / DUMPS / f"{dump}.json").read_text())
    real = {
        key: value
        for key, value in real.items()
        if key.startswith("nvidia.com/") and not NOT_FEATURE_DISCOVERYS.search(key)
    }
    # The dump's driver, 550, gave this profile 128 MiB less than driver 580 does.
    if real.get("nvidia.com/mig-3g.40gb.memory") == "40320":
        real["nvidia.com/mig-3g.40gb.memory"] = "40448"
    ours = advertised_devices(machine(card), spec(mig={"strategy": strategy})).labels
    assert {key: ours.get(key) for key in real} == real


def test_under_single_the_slices_take_the_place_of_the_gpus():
    offered = advertised_devices(machine(SEVEN, SEVEN), spec(mig={"strategy": "single"}))
    assert offered.allocatable == {GPU: 14}
    assert offered.labels.items() >= {
        ("nvidia.com/gpu.product", "NVIDIA-H100-80GB-HBM3-MIG-1g.10gb"),
        ("nvidia.com/gpu.count", "14"),
        ("nvidia.com/gpu.memory", "9984"),
        ("nvidia.com/gpu.slices.gi", "1"),
    }


def test_under_none_the_parents_are_advertised_and_there_is_no_strategy_label():
    offered = advertised_devices(machine(BALANCED, "h100-80gb"), spec(mig={"strategy": "none"}))
    assert offered.allocatable == {GPU: 2}
    assert "nvidia.com/mig.strategy" not in offered.labels


@pytest.mark.parametrize("strategy", ["single", "mixed"])
@pytest.mark.parametrize("odd", [("h100-80gb", {}), ("h100-80gb", {"1c.3g.40gb": 2}), "t4"])
def test_one_odd_gpu_never_hides_the_others(strategy, odd):
    offered = advertised_devices(machine(odd, SEVEN), spec(mig={"strategy": strategy}))
    assert offered.allocatable[GPU if strategy == "single" else "nvidia.com/mig-1g.10gb"] == 7


def test_a_profile_has_one_name_in_layout_resource_and_label():
    labels = {"nvidia.com/mig.config": "all-1g.18gb.me"}
    offered = predict_devices(machine("h200-141gb"), spec(), labels)
    assert offered.allocatable == {"nvidia.com/mig-1g.18gb.me": 1}
    assert offered.labels["nvidia.com/mig-1g.18gb.me.product"] == "NVIDIA-H200-MIG-1g.18gb.me"


def test_sharing_is_per_gpu_with_its_own_name_and_exclusion_wins():
    rules = [{"resource": GPU, "replicas": 4, "gpus": [0, 1], "rename": f"{GPU}.shared"}]
    hardware = machine("l4", "l4", "l4")
    offered = advertised_devices(
        hardware, spec(sharing=rules, exclude=[hardware.cards[1].gpu.uuid])
    )
    assert offered.allocatable == {f"{GPU}.shared": 4, GPU: 1}
    assert offered.devices[3].id == f"{hardware.cards[0].gpu.uuid}::3"


def test_shared_devices_that_keep_their_name_say_so_in_the_product():
    rules = [{"resource": "nvidia.com/mig-2g.20gb", "replicas": 3}]
    labels = advertised_devices(machine(BALANCED), spec(sharing=rules)).labels
    assert labels["nvidia.com/mig-2g.20gb.product"].endswith("-MIG-2g.20gb-SHARED")
    assert labels["nvidia.com/mig-2g.20gb.replicas"] == "3"
    assert labels["nvidia.com/mig-1g.10gb.sharing-strategy"] == "none"


def test_too_many_devices_are_refused_before_kubelet_sees_them():
    rules = [{"resource": "nvidia.com/mig-1g.10gb", "replicas": 1000}]
    with pytest.raises(GpuyardError, match="14000 devices, and the limit is 10000"):
        predict_devices(machine(SEVEN, SEVEN), spec(sharing=rules), {})


def test_a_slices_problem_takes_that_slice_alone():
    hardware = machine(SEVEN)
    struck = hardware.cards[0].gpu.instances[2].slices[0].uuid
    offered = advertised_devices(hardware.with_problems({struck: Problem("Xid94", "")}))
    assert [device.uuid for device in offered.devices if not device.healthy] == [struck]


@given(st.permutations(["gtx-1080-ti", "a100-80gb", "a100-80gb", "l4", "l4"]))
def test_labels_of_mixed_cards_do_not_depend_on_their_order(models):
    labels = advertised_devices(machine(*models)).labels
    assert labels == advertised_devices(machine(*sorted(models))).labels
    assert labels["nvidia.com/gpu.product"] == "NVIDIA-A100-SXM4-80GB"


@given(st.text())
def test_any_text_becomes_a_valid_label_value(text):
    assert re.fullmatch(r"([A-Za-z0-9]([-\w.]{0,61}[A-Za-z0-9])?)?", label_value(text), re.ASCII)


def test_a_report_gives_back_hardware_with_the_same_devices():
    hardware = machine(BALANCED, "h100-80gb", "t4")
    cards = (*hardware.cards[:2], replace(hardware.cards[2], problem=Problem("GpuLost", "")))
    status = GpuNodeStatus(
        gpus=tuple(
            report.gpu_status(c, "Unusable" if c.problem else "Ready", "", "") for c in cards
        ),
        profiles={card.gpu.name: card.gpu.profiles for card in cards},
        driver=report.driver_status(hardware.driver),
    )
    assert advertised_devices(report.hardware_of(status)) == advertised_devices(
        replace(hardware, cards=cards)
    )


def test_a_gpu_with_no_memory_of_its_own_has_no_memory_label():
    hardware = machine("t4")
    (card,) = hardware.cards
    unified = replace(card, gpu=replace(card.gpu, memory_bytes=0))
    lost = (
        advertised_devices(hardware).labels.keys()
        - advertised_devices(replace(hardware, cards=(unified,))).labels.keys()
    )
    assert lost == {"nvidia.com/gpu.memory"}
