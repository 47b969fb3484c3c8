"""Builds the Dockerfile with no registry, and runs the result. Needs buildah and debootstrap."""

import shutil
import ssl
import subprocess
from pathlib import Path

import pytest

from gpuyard.sandbox.cluster import NodeSpec
from tests.cluster.helpers import Cluster, pod
from tests.cluster.installing import install, uninstall

pytestmark = [
    pytest.mark.slow,
    pytest.mark.timeout(1800),
    pytest.mark.skipif(
        not (shutil.which("buildah") and shutil.which("debootstrap")),
        reason="needs buildah and debootstrap",
    ),
]

REPOSITORY = Path(__file__).parents[2]
IMAGE = "localhost/gpuyard:test"
LOOK = """
import importlib.util, os, pathlib, gpuyard.clouds.aks.provider, gpuyard.clouds.eks.provider
sources = list(pathlib.Path(gpuyard.__file__).parent.rglob("*.py"))
print(all(os.path.exists(importlib.util.cache_from_source(each)) for each in sources))
print(importlib.util.find_spec("pip"), os.getuid())
print(pathlib.Path(gpuyard.__file__).parent / "sandbox/simulator/hook")
"""


def run(*command):
    return subprocess.run(["nice", *command], check=True, stdout=subprocess.PIPE, text=True).stdout


@pytest.fixture
def archive(tmp_path, monkeypatch):
    monkeypatch.setenv("BUILDAH_ISOLATION", "chroot")

    def buildah(*args):
        own = f"--root={tmp_path}/store", f"--runroot={tmp_path}/run", "--storage-driver=vfs"
        return run("buildah", *own, *args).strip()

    root, bundle = tmp_path / "base", "etc/ssl/certs/ca-certificates.crt"
    packages = "--include=python3,python3-venv,ca-certificates"
    run("debootstrap", "--variant=minbase", packages, "bookworm", root)
    # This machine's pip may go through a proxy that only this machine trusts.
    shutil.copyfile(ssl.get_default_verify_paths().cafile, root / bundle)
    base = buildah("from", "scratch")
    buildah("add", base, root, "/")
    buildah("config", f"--env=PIP_CERT=/{bundle}", base)
    buildah("commit", "--rm", base, "localhost/base")
    buildah("build", "--pull-never", "--build-arg=BASE=localhost/base", "-t", IMAGE, REPOSITORY)

    built = buildah("from", "--pull-never", IMAGE)
    compiled, found, hook = buildah("run", built, "python3", "-c", LOOK).splitlines()
    assert (compiled, found) == ("True", "None 65534")
    # The one change to the image: simulated GPUs need their hook.
    buildah("config", f"--env=PYTHONPATH={hook}", built)
    buildah("commit", "--rm", built, f"docker-archive:{tmp_path}/image.tar:{IMAGE}")
    yield tmp_path / "image.tar"
    shutil.rmtree(tmp_path)


def test_the_dockerfiles_image_installs_serves_a_gpu_and_uninstalls(archive, start_sandbox):
    with (
        start_sandbox(NodeSpec("n", "t4:1"), install=False) as sandbox,
        Cluster(sandbox) as cluster,
    ):
        sandbox.load(archive)
        result = install(sandbox, f"--image={IMAGE}")
        assert result.exit_code == 0, result.output
        assert cluster.run(pod("n", "ls /dev/nvidia0")) == "/dev/nvidia0\n"
        assert cluster.report("n")["host"]["cdiHook"].get("directory")
        result = uninstall(cluster, "--yes")
        assert result.exit_code == 0, result.output
