import pytest
from msgspec.structs import replace

from gpuyard.agent.discovery import remember
from gpuyard.agent.neighbours import foreign_holder, other_plugin
from gpuyard.kube.objects import Meta, Pod, Reference
from gpuyard.model.hardware import Card
from gpuyard.model.holders import Holder
from tests.unit.model.machines import machine

UUID = "GPU-00000000-1111-2222-3333-444444444444"


@pytest.mark.parametrize(
    ("daemon_set", "serves"),
    [
        ("nvidia-device-plugin-daemonset", True),
        ("nvdp-nvidia-device-plugin", True),
        ("hami-device-plugin", True),
        ("nvidia-device-plugin-gpu-feature-discovery", False),
        ("nvidia-sandbox-device-plugin-daemonset", False),
        ("amdgpu-device-plugin", False),
    ],
)
def test_only_a_gpu_plugins_pod_makes_the_agent_stand_back(tmp_path, daemon_set, serves):
    pod = Pod(Meta(name="p", owner_references=(Reference(kind="DaemonSet", name=daemon_set),)))
    assert bool(other_plugin("node", {}, [pod], tmp_path)) == serves


@pytest.mark.parametrize(
    ("resource", "id", "foreign"),
    [
        ("nvidia.com/gpu", "nvidia0", True),
        ("nvidia.com/gpu", f"{UUID}-3", True),
        ("nvidia.com/gpu.shared", f"{UUID}::3", False),
        ("nvidia.com/hostdev", "0000:3b:00.2", False),
    ],
)
def test_a_gpu_held_under_an_unknown_id_keeps_all_from_being_offered(resource, id, foreign):
    holder = Holder(pod="default/old", container="c", resource=resource, id=id)
    assert bool(foreign_holder([holder])) == foreign


def test_a_card_that_the_driver_lacks_does_not_shift_its_neighbours_indices():
    cards = machine("l4", "l4", "l4").cards
    renumbered = replace(cards[2], gpu=replace(cards[2].gpu, index=1))
    known = {card.pci.address: card for card in cards}
    found = remember((cards[0], Card(cards[1].pci), renumbered), known)
    assert [card.gpu for card in found.values()] == [card.gpu for card in cards]
