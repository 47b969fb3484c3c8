import os
import secrets
from contextlib import contextmanager
from pathlib import Path

import pytest

from gpuyard.sandbox.cluster import Sandbox


@pytest.fixture(scope="session", autouse=True)
def _root():
    if os.geteuid() != 0:
        reason = "cluster tests need root, for the sandbox's namespaces and cgroups"
        if os.environ.get("CI") == "true":
            pytest.fail(f"{reason}, and CI may not skip them", pytrace=False)
        pytest.skip(reason)


@pytest.fixture(scope="session")
def start_sandbox():
    """`with start_sandbox(NodeSpec(...), ...) as sandbox` gives a cluster, and removes it."""
    binaries = os.environ.get("GPUYARD_BINARIES")

    @contextmanager
    def start(*nodes, install=True, mounts=()):
        sandbox = Sandbox.up(
            f"test-{secrets.token_hex(4)}",
            nodes,
            install=install,
            mounts=mounts,
            binaries=Path(binaries) if binaries else None,
        )
        try:
            yield sandbox
        finally:
            sandbox.down()

    return start


@pytest.fixture(scope="session")
def control_plane(start_sandbox):
    """A cluster with no nodes and nothing installed, which all tests share."""
    with start_sandbox(install=False) as sandbox:
        yield sandbox
