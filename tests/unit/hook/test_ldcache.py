"""The cache writer, with glibc's own `ldconfig` as the oracle."""

import errno
import platform
import struct
import tempfile
from pathlib import Path

import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

from gpuyard.hook import ldcache
from tests.cuda_images import LDCONFIG, build_cache, library, listed, write_files

pytestmark = pytest.mark.skipif(not LDCONFIG, reason="needs glibc's ldconfig")

DRIVER = {b"libcuda.so.1": b"/driver/libcuda.so.1"}
NAMES = st.sets(
    st.from_regex(r"lib[abcC_+-]{0,3}([1-9][0-9]{0,2})?[a-]?\.so\.[1-9][0-9]?", fullmatch=True),
    min_size=1,
    max_size=12,
)


def rewritten(root, cache, libraries=DRIVER):
    (root / "new").write_bytes(ldcache.with_libraries(cache, libraries, platform.machine()))
    return listed(root / "new")


@settings(max_examples=25)
@given(own=NAMES, added=NAMES)
def test_the_result_is_what_ldconfig_makes_of_the_same_libraries(own, added):
    with tempfile.TemporaryDirectory() as folder:
        root = write_files(Path(folder), {f"/app/{name}": library(name) for name in own})
        before = build_cache(root, "/app")
        for name in own & added:
            (root / "app" / name).unlink()
        write_files(root, {f"/driver/{name}": library(name) for name in added})
        build_cache(root, "/app", "/driver")
        paths = {name.encode(): f"/driver/{name}".encode() for name in added}
        assert rewritten(root, before, paths) == listed(root / "etc/ld.so.cache")


@pytest.mark.parametrize("format", ["new", "compat"])
def test_the_images_entries_stay_in_either_format(tmp_path, format):
    write_files(tmp_path, {f"/app/{it}": library(it) for it in ("libz.so.1", "libcuda.so.1")})
    entries = rewritten(tmp_path, build_cache(tmp_path, "/app", format=format))
    assert [path for *_, path in entries] == ["/app/libz.so.1", "/driver/libcuda.so.1"]


def test_libraries_for_newer_processors_keep_their_subdirectory_and_order(tmp_path):
    folders = ("/app", "/app/glibc-hwcaps/x86-64-v2", "/app/glibc-hwcaps/x86-64-v3")
    write_files(tmp_path, {f"{it}/libblas.so.3": library("libblas.so.3") for it in folders})
    cache = build_cache(tmp_path, "/app")
    before = listed(tmp_path / "etc/ld.so.cache")
    assert sum("x86-64-v" in attributes for _, attributes, _ in before) == 2
    assert rewritten(tmp_path, cache)[1:] == before


def test_this_machines_whole_cache_is_kept(tmp_path):
    before = listed(ldcache.PATH)
    added = {b"libmadeup.so.1": b"/driver/libmadeup.so.1"}
    after = rewritten(tmp_path, Path(ldcache.PATH).read_bytes(), added)
    assert len(after) == len(before) + 1
    assert [entry for entry in after if entry[0] != "libmadeup.so.1"] == before


SOUND = ldcache.with_libraries(b"", {b"liba.so.1": b"/a", b"libz.so.9": b"/z"}, "x86_64")


@given(
    changes=st.dictionaries(st.integers(0, len(SOUND) - 1), st.integers(0, 255), max_size=6),
    length=st.integers(0, 2 * len(SOUND)),
)
def test_a_damaged_cache_becomes_a_sound_one_with_the_driver(changes, length):
    damaged = bytes(changes.get(at, byte) for at, byte in enumerate(SOUND))[:length]
    with tempfile.TemporaryDirectory() as folder:
        assert "/driver/libcuda.so.1" in [path for *_, path in rewritten(Path(folder), damaged)]


def test_a_small_cache_that_would_expand_without_bound_is_refused():
    count = 20_000
    entry = struct.pack("<iIIIQ", 0x303, *[48 + 24 * count] * 2, 0, 0)
    header = struct.pack("<20sI24x", b"glibc-ld.so.cache1.1", count)
    with pytest.raises(OSError, match=f"Errno {errno.EFBIG}"):
        ldcache.with_libraries(header + entry * count + b"x" * 4000 + b"\0", DRIVER, "x86_64")
