from textwrap import dedent

import pytest

from gpuyard.config import files


@pytest.fixture
def read(tmp_path, monkeypatch):
    """`read(a=TEXT, b=TEXT)` gives the documents of a.yaml and b.yaml."""
    monkeypatch.chdir(tmp_path)

    def read(**texts):
        for name, text in texts.items():
            data = text if isinstance(text, bytes) else dedent(text).removeprefix("\n").encode()
            (tmp_path / f"{name}.yaml").write_bytes(data)
        return files.read_all(f"{name}.yaml" for name in texts)

    return read
