from types import SimpleNamespace

import pytest

from gpuyard.clouds import registry
from tests.unit.controller.autoscaler.simulation import Simulation

# These log the exceptions that tests inject.
_EXPECTED_LOGGERS = ("gpuyard.controller.autoscaler.cloud", "gpuyard.controller.state.cluster")


@pytest.fixture
def sim(api_server, virtual_clock, monkeypatch, caplog):
    """A Simulation, whose controller runs inside `async with sim`."""
    sim = Simulation(api_server, virtual_clock)
    provider = SimpleNamespace(node_groups=lambda name, *_: sim.clouds[name])
    monkeypatch.setattr(registry, "load_provider", lambda _: provider)
    yield sim
    # The loops survive their own bugs, so only the log shows one.
    crashes = [each for each in caplog.get_records("call") if each.exc_info]
    assert not [each for each in crashes if each.name not in _EXPECTED_LOGGERS]
