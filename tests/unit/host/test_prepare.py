"""`gpuyard host prepare`, on a scratch root whose tools are stand-ins."""

import os

import pytest
from click.testing import CliRunner

from gpuyard.cli.main import main
from gpuyard.host import prepare

SECURE_BOOT = "sys/firmware/efi/efivars/SecureBoot-8be4df61-93ca-11d2-aa0d-00e098032b8c"


def put(path, text=""):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text(text)
    path.chmod(0o755)


@pytest.fixture
def root(tmp_path, monkeypatch):
    """A machine whose stand-in for chroot runs the tool of that root, in that root."""
    put(tmp_path / "bin/chroot", '#!/bin/sh\ncd "$1" && tool=$2 && shift 2 && exec ".$tool" "$@"\n')
    monkeypatch.setenv("PATH", f"{tmp_path / 'bin'}:{os.defpath}")
    (tmp_path / "root").mkdir()
    return tmp_path / "root"


def give_tool(root, path="usr/sbin/update-initramfs", script=""):
    put(root / path, f'#!/bin/sh\necho "$* $(ls etc/modprobe.d)" >>rebuilds\n{script}')


def run(root, *options, answer=None):
    return CliRunner().invoke(main, ["host", "prepare", f"--root={root}", *options], input=answer)


def blacklist(root):
    return root / prepare.FILE.lstrip("/")


@pytest.mark.parametrize(
    ("tool", "arguments"),
    [("usr/sbin/update-initramfs", "-u -k all"), ("usr/bin/dracut", "--force --regenerate-all")],
)
def test_it_blacklists_and_rebuilds_once_and_can_be_undone(root, tool, arguments):
    give_tool(root, tool)
    put(root / "sys/module/nouveau/refcnt")
    assert "Reboot" in run(root, answer="y\n").output
    assert "blacklist nouveau\n" in blacklist(root).read_text()
    assert "already" in run(root, "--yes").output

    assert run(root, "--undo", "--yes").exit_code == 0
    assert not blacklist(root).exists()
    assert "nothing to undo" in run(root, "--undo", "--yes").output
    rebuilds = (root / "rebuilds").read_text()
    assert rebuilds == f"{arguments} gpuyard-nouveau.conf\n{arguments} \n"


@pytest.mark.parametrize(
    ("options", "answer", "status"),
    [(["--dry-run", "--yes"], None, 0), ([], "n\n", 1), ([], "", 1)],
)
def test_it_shows_its_changes_and_makes_none_without_consent(root, options, answer, status):
    give_tool(root)
    result = run(root, *options, answer=answer)
    assert result.exit_code == status
    assert "+ blacklist nouveau" in result.output
    assert "update-initramfs -u -k all" in result.output
    assert [path.name for path in root.iterdir()] == ["usr"]


def test_a_failed_rebuild_takes_the_file_back(root):
    give_tool(root, script="exit 1")
    result = run(root, "--yes")
    assert result.exit_code == 1
    assert "Cannot rebuild the initramfs" in result.output
    assert not blacklist(root).exists()


def test_a_file_that_someone_has_edited_is_kept(root):
    put(blacklist(root), "blacklist nouveau\nblacklist other\n")
    assert "not as gpuyard wrote it" in run(root, "--undo", "--yes").output
    assert "other" in blacklist(root).read_text()


def test_an_image_based_system_is_told_to_use_a_kernel_argument(root):
    put(root / "run/ostree-booted")
    assert "modprobe.blacklist=nouveau" in run(root, "--yes").output
    assert not blacklist(root).exists()


def test_secure_boot_and_a_missing_tool_are_reported(root):
    assert "Secure Boot is off" in run(root, "--dry-run").output
    put(root / SECURE_BOOT, "\x06\0\0\0\x01")
    output = run(root, "--yes").output
    assert "Secure Boot is on" in output
    assert "Found no tool" in output
