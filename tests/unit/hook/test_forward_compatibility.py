import tempfile
from pathlib import Path

import pytest
from hypothesis import given
from hypothesis import strategies as st

from gpuyard.hook.container_root import ContainerRoot
from gpuyard.hook.forward_compatibility import usable_libraries
from tests.cuda_images import COMPAT, compat_folder, compat_libcuda, write_files

NEWER = "590.48.01"


def is_used(root, files, driver="580.178.04"):
    return "libcuda.so.1" in usable_libraries(ContainerRoot(str(write_files(root, files))), driver)


@pytest.mark.parametrize(
    ("compat", "branches", "driver", "used"),
    [
        ("580.95.05", [535, 570, 580], "580.178.04", False),
        ("580.178.04", [535, 570, 580], "580.178.04", False),
        ("580.178.04", [535, 570, 580], "580.95.05", True),
        ("580.95.05", [535, 570, 580], "535.261.03", True),
        ("580.95.05", [535, 570, 580], "560.35.03", False),
        ("570.124.06", [535, 570], "580.178.04", False),
        # Libraries with no note are judged by their branch alone.
        ("550.54.15", None, "535.261.03", True),
        ("550.163.01", None, "550.54.15", False),
        ("535.261.03", None, "550.54.15", False),
    ],
)
def test_nvidias_rules_decide(tmp_path, compat, branches, driver, used):
    assert is_used(tmp_path, compat_folder(compat, branches), driver) == used


@pytest.mark.parametrize(
    "change",
    [
        {f"{COMPAT}/libcuda.so.595.10.01": compat_libcuda("595.10.01")},
        {f"{COMPAT}/libcuda.so.1": "missing"},
        {f"{COMPAT}/libcuda.so.{NEWER}": b"not a library"},
        {f"{COMPAT}/libcuda.so.{NEWER}": compat_libcuda(NEWER, description=b"{")},
        {f"{COMPAT}/libcuda.so.{NEWER}": compat_libcuda(NEWER, description=b"[" * 60_000)},
        {f"{COMPAT}/libcuda.so.{NEWER}": compat_libcuda(NEWER, description=b'{"Driver": 580}')},
        {f"{COMPAT}/filler-{number}": b"" for number in range(300)},
    ],
    ids=["two", "dangling", "not-elf", "bad-json", "deep-json", "wrong-type", "crowded"],
)
def test_the_driver_stays_where_the_folder_is_ambiguous_or_damaged(tmp_path, change):
    assert is_used(tmp_path / "sound", compat_folder(NEWER, [580]))
    assert not is_used(tmp_path / "changed", compat_folder(NEWER, [580]) | change)


@pytest.mark.parametrize(
    "description",
    [
        # That of the library in NVIDIA's package cuda-compat-13-0, version 580.95.05.
        b'{"format":1,"CUDA version":"13.0","driver":[535,550,565,570,575,580],"device":[1,2,7]}',
        b'{"Driver": [570]}',
    ],
)
def test_the_notes_keys_are_read_in_any_letter_case(tmp_path, description):
    libcuda = compat_libcuda("580.95.05", description=description)
    files = compat_folder("580.95.05") | {f"{COMPAT}/libcuda.so.580.95.05": libcuda}
    assert is_used(tmp_path, files, "570.172.08")


def test_another_owners_note_is_no_note(tmp_path):
    libcuda = {f"{COMPAT}/libcuda.so.{NEWER}": compat_libcuda(NEWER, [535], owner=b"GNU")}
    assert is_used(tmp_path, compat_folder(NEWER) | libcuda)


OLDER = compat_libcuda("570.124.06", [580])


@given(st.dictionaries(st.integers(0, len(OLDER) - 1), st.integers(0, 255), max_size=40))
def test_no_damage_makes_an_older_library_win(changes):
    damaged = bytes(changes.get(at, byte) for at, byte in enumerate(OLDER))
    files = compat_folder("570.124.06") | {f"{COMPAT}/libcuda.so.570.124.06": damaged}
    with tempfile.TemporaryDirectory() as folder:
        assert not is_used(Path(folder), files)
