import errno
import os
import stat

import pytest

from gpuyard.runtime.files import write_atomically


@pytest.fixture
def path(tmp_path):
    (path := tmp_path / "state.json").write_bytes(b"old")
    return path


def test_an_open_reader_keeps_the_old_content(path):
    with path.open("rb") as reader:
        write_atomically(str(path), b"new\n")
        assert reader.read() == b"old"
    assert path.read_bytes() == b"new\n"
    assert list(path.parent.iterdir()) == [path]


@pytest.mark.parametrize(("mode", "expected"), [(None, 0o640), (0o600, 0o600), (0o755, 0o755)])
def test_an_explicit_mode_overrides_the_umask(path, mode, expected):
    umask = os.umask(0o027)
    try:
        write_atomically(path, b"new", mode=mode)
    finally:
        os.umask(umask)
    assert stat.S_IMODE(path.stat().st_mode) == expected


def test_the_file_is_synced_before_the_rename_and_the_directory_after(path, monkeypatch):
    synced = []

    def fsync(descriptor):
        status = os.fstat(descriptor)
        what = "directory" if stat.S_ISDIR(status.st_mode) else status.st_size
        synced.append((what, path.read_bytes()))

    monkeypatch.setattr(os, "fsync", fsync)
    write_atomically(path, b"first")
    write_atomically(path, b"second", fsync=True)
    assert synced == [(6, b"first"), ("directory", b"second")]


def test_a_failed_write_leaves_only_the_old_file(path, monkeypatch):
    def full(descriptor):
        raise OSError(errno.ENOSPC, "No space left on device")

    monkeypatch.setattr(os, "fsync", full)
    with pytest.raises(OSError, match="No space"):
        write_atomically(path, b"new", fsync=True)
    assert path.read_bytes() == b"old"
    assert list(path.parent.iterdir()) == [path]


def test_a_symbolic_link_is_replaced_and_not_followed(path):
    (link := path.with_name("link")).symlink_to(path)
    write_atomically(link, b"new")
    assert (link.read_bytes(), path.read_bytes()) == (b"new", b"old")
