"""The fixtures of the in-memory tier, which tests/memory describes."""

import pytest

from tests.memory.clock import VirtualClock
from tests.memory.server import ApiServer


@pytest.fixture
async def virtual_clock():
    """Puts the test's event loop on virtual time."""
    with VirtualClock() as clock:
        yield clock


@pytest.fixture
def api_server(virtual_clock):
    """An empty in-memory API server, on virtual time."""
    return ApiServer(virtual_clock)
