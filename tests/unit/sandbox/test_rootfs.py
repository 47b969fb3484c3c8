import os
import platform
import shutil
import subprocess

import pytest

from gpuyard.sandbox import rootfs
from gpuyard.sandbox.programs import Programs, catalog

pytestmark = pytest.mark.integration


@pytest.fixture(scope="module")
def programs(tmp_path_factory):
    folder = tmp_path_factory.mktemp("programs")
    for file in catalog.PACKAGE_OF:
        (folder / file).parent.mkdir(exist_ok=True)
        shutil.copy(shutil.which("true"), folder / file)
    (folder / "bin/busybox").write_text("#!/bin/sh\necho busybox sh env mount modprobe rmmod\n")
    return Programs(folder)


@pytest.fixture
def root(tmp_path, programs):
    rootfs.populate(tmp_path / "root", programs)
    return tmp_path / "root"


def test_util_linux_mount_runs_on_the_roots_own_loader_and_libraries(root):
    [loader], [libc] = root.rglob("ld-linux*"), root.rglob("libc.so.6")
    run = [loader, "--library-path", libc.parent]
    assert b"util-linux" in subprocess.check_output([*run, root / "bin/mount", "--version"])
    listing = subprocess.check_output([*run, "--list", root / "bin/mount"], text=True)
    sources = [line.split()[2] for line in listing.splitlines() if "=>" in line]
    assert sources
    assert [source for source in sources if not source.startswith(str(root))] == []


def test_there_is_a_shell_and_no_applet_that_loads_kernel_modules(root):
    assert (root / "bin/sh").resolve() == root / "bin/busybox"
    assert sorted(os.listdir(root / "bin")) == ["busybox", "env", "mount", "sh", "umount"]


def test_nothing_is_shared_with_the_host_or_setuid(root):
    for path in root.rglob("*"):
        assert path.resolve().is_relative_to(root)
        if path.is_file():
            assert (path.stat().st_nlink, path.stat().st_mode & 0o6000) == (1, 0)


def test_the_node_names_the_hosts_distribution(root):
    lines = (root / "etc/os-release").read_text().splitlines()
    host = platform.freedesktop_os_release()
    assert {f"ID={host['ID']}", f'PRETTY_NAME="{host["PRETTY_NAME"]}"'} <= set(lines)


def test_populating_again_keeps_other_files_and_writes_through_no_link(root, programs, tmp_path):
    (root / "sbin/modprobe").write_text("simulated")
    (tmp_path / "outside").write_text("the host's")
    (root / "etc/passwd").unlink()
    (root / "etc/passwd").symlink_to(tmp_path / "outside")
    rootfs.populate(root, programs)
    assert (root / "sbin/modprobe").read_text() == "simulated"
    assert (tmp_path / "outside").read_text() == "the host's"
    assert (root / "etc/passwd").read_text().startswith("root:x:0:0:")
