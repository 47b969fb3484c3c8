"""The limits on what an agent may write allow everything that a real agent writes."""

import re

import jsonschema
import msgspec
import pytest

from gpuyard.api import crd
from gpuyard.api.gpunode import GpuNodeStatus
from gpuyard.install import agent_labels
from gpuyard.model import catalog
from gpuyard.model.devices import advertised_devices
from gpuyard.model.report import gpu_status
from gpuyard.model.report_checks import sanitized_status
from tests.unit.model.machines import machine, policy


@pytest.fixture(params=catalog.MODELS)
def hardware(request):
    """Whole cards of two models, and a card for each MIG profile and each part of the largest."""
    profiles = catalog.card(request.param).gpu.profiles
    names = [each.name for each in profiles]
    names += [f"1c.{max(profiles, key=lambda each: each.size).name}"] if profiles else []
    return machine("t4", request.param, *((request.param, {name: 1}) for name in names))


@pytest.mark.parametrize("strategy", ["none", "single", "mixed"])
def test_the_admission_policy_allows_every_gpu_label(hardware, strategy):
    labels = advertised_devices(hardware, policy(mig={"strategy": strategy}).spec).labels
    assert labels
    assert [key for key in labels if not re.search(agent_labels.PATTERN, key)] == []


def test_the_report_of_every_model_is_valid(hardware):
    status = GpuNodeStatus(
        gpus=tuple(gpu_status(card, "Ready", "Passed", "") for card in hardware.cards),
        profiles={card.gpu.name: card.gpu.profiles for card in hardware.cards},
    )
    schema = crd.definitions()[0]["spec"]["versions"][0]["schema"]["openAPIV3Schema"]
    encoded = msgspec.json.decode(msgspec.json.encode({"status": status}))
    jsonschema.Draft4Validator(schema).validate(encoded)
    assert sanitized_status(status) == status
