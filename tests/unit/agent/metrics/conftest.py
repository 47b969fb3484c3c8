import pytest

from tests.unit.agent.metrics.node import Node
from tests.unit.rigs import build  # noqa: F401


@pytest.fixture
def start(build, tmp_path):  # noqa: F811
    return lambda gpus: Node(build(gpus), tmp_path).scan()
