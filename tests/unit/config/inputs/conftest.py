import pytest

from tests.unit.config.inputs import formats


@pytest.fixture(scope="module")
def read(tmp_path_factory):
    """`read(FORMAT, CONTENT)` gives what gpuyard makes of a file that is called `input`."""
    path = tmp_path_factory.mktemp("files") / "input"

    def read(name, content):
        path.write_bytes(content if isinstance(content, bytes) else content.encode())
        return formats.ALL[name][1](path)

    return read
