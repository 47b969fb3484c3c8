"""Verdicts and specs that an earlier agent stored."""

import time
from types import SimpleNamespace

import msgspec

from gpuyard.agent.checkpoint import Checkpoint
from gpuyard.agent.observe.health import Health
from tests.unit.model.machines import machine


async def test_a_stored_list_of_distrusted_faults_offers_no_faulty_gpu():
    hardware = machine("h100-80gb")
    verdict = {"reason": "Xid48", "message": "", "recovery": "reset", "epoch": ""}
    stored = {
        "version": 1,
        "spec": {"distrustedFaults": ["Xid48"]},
        "records": {hardware.cards[0].gpu.uuid: {"verdict": verdict | {"since": time.time()}}},
    }
    state = msgspec.json.decode(msgspec.json.encode(stored), type=Checkpoint)
    health = Health(SimpleNamespace(), SimpleNamespace(vitals={}), None, state, None)

    (card,) = health.review(hardware, state.spec).cards

    assert card.problem.reason == "Xid48"
