import json
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import gpuyard
from gpuyard.errors import GpuyardError
from gpuyard.sandbox import images
from gpuyard.sandbox.images import python
from gpuyard.sandbox.programs import Programs
from gpuyard.sandbox.simulator.loader import HOOK_DIRECTORY

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def workshop(tmp_path_factory):
    folder = tmp_path_factory.mktemp("images")
    (folder / "bin").mkdir()
    (folder / "bin/busybox").touch(0o755)
    (folder / "bin/busybox").write_text("#!/bin/sh\necho sh sleep\n")
    return folder


@pytest.fixture
def build(workshop, monkeypatch):
    monkeypatch.setenv("GPUYARD_CACHE", str(workshop / "cache"))
    return lambda: images.build(Programs(workshop))


@pytest.fixture
def checkout(tmp_path, monkeypatch):
    """A small package in gpuyard's place."""
    (tmp_path / "gpuyard").mkdir()
    (tmp_path / "gpuyard/__init__.py").write_text("answer = 1\n")
    monkeypatch.setattr(gpuyard, "__file__", str(tmp_path / "gpuyard/__init__.py"))
    return tmp_path / "gpuyard"


def describe(built):
    """The gpuyard image's environment, and the digest and file names of each layer."""
    with tarfile.open(built.archives[-1]) as archive:

        def blob(descriptor):
            return archive.extractfile("blobs/" + descriptor["digest"].replace(":", "/"))

        manifest = json.load(blob(json.load(archive.extractfile("index.json"))["manifests"][0]))
        env = json.load(blob(manifest["config"]))["config"]["Env"]
        layers = []
        for layer in manifest["layers"]:
            with tarfile.open(fileobj=blob(layer)) as tar:
                layers.append((layer["digest"], {f"/{name}" for name in tar.getnames()}))
    return dict(setting.split("=", 1) for setting in env), layers


def test_the_image_holds_the_agents_requirements_and_not_the_commands(build):
    _, [(_, runtime), _] = describe(build())
    packages = {Path(name).name for name in runtime if Path(name).parent.name == "site-packages"}
    assert {"aiohttp", "multidict", "grpclib", "h2", "google", "pynvml.pyc", "yaml"} <= packages
    assert not {"click", "rich", "rattler", "pip", "grpc", "pytest"} & packages
    libraries = {Path(name).name for name in runtime}
    assert {"libdl.so.2", "libm.so.6", "libpthread.so.0", "librt.so.1"} <= libraries


def test_the_simulators_hook_is_on_the_images_python_path(build):
    env, [_, (_, package)] = describe(build())
    inside = Path(python.PACKAGE) / HOOK_DIRECTORY.relative_to(Path(gpuyard.__file__).parent)
    assert env["PYTHONPATH"] == str(inside)
    assert f"{inside}/sitecustomize.py" in package


def test_only_an_edit_makes_a_new_image_and_it_keeps_the_large_layer(build, checkout):
    before = build()
    (checkout / "__init__.py").touch()
    assert build() == before
    (checkout / "__init__.py").write_text("answer = 2\n")
    after = build()
    assert after.gpuyard != before.gpuyard
    (_, [lower, upper]), (_, [new_lower, new_upper]) = describe(before), describe(after)
    assert new_lower == lower
    assert new_upper != upper


def test_a_syntax_error_in_gpuyard_is_reported_with_its_place(build, checkout):
    (checkout / "broken.py").write_text("\ndef (\n")
    with pytest.raises(GpuyardError, match=r"gpuyard/broken\.py, line 2"):
        build()


def test_bytecode_is_used_whatever_the_time_of_its_source(tmp_path):
    for name, file in python.package_layer({"./module.py": b"print('compiled')"}).items():
        (tmp_path / name).parent.mkdir(exist_ok=True)
        (tmp_path / name).write_bytes(file.content)
    (tmp_path / "module.py").write_text("print('source')")
    # -E: with PYTHONPYCACHEPREFIX set, Python would not look in __pycache__.
    output = subprocess.check_output([sys.executable, "-E", "-c", "import module"], cwd=tmp_path)
    assert output == b"compiled\n"


def test_a_program_still_runs_when_cut_to_what_is_loaded(tmp_path):
    original = Path(shutil.which("echo"))
    (tmp_path / "echo").touch(0o755)
    assert (tmp_path / "echo").write_bytes(python.loaded_part(original)) < original.stat().st_size
    assert subprocess.check_output([tmp_path / "echo", "whole"]) == b"whole\n"


def test_requirements_are_followed_except_extras_and_those_of_other_pythons(tmp_path, monkeypatch):
    requires = {
        "top": ["below>=1", 'optional; extra == "speed"', 'backport; python_version < "3"'],
        "below": ["top[all]"],
        "optional": [],
        "broken": ["absent (>=2)"],
    }
    for name, requirements in requires.items():
        info = tmp_path / f"{name}-1.dist-info"
        info.mkdir()
        (info / "RECORD").write_text(f"{name}.py,,\n")
        lines = [f"Name: {name}", *(f"Requires-Dist: {line}" for line in requirements)]
        (info / "METADATA").write_text("\n".join(lines))
    monkeypatch.syspath_prepend(tmp_path)
    assert [found.name for found in python.distributions(["top"])] == ["top", "below"]
    with pytest.raises(GpuyardError, match="needs absent,"):
        python.distributions(["broken"])
