import os
import subprocess
import sys
from pathlib import Path

import pytest

from gpuyard.errors import GpuyardError
from gpuyard.sandbox import cache

pytestmark = pytest.mark.integration


@pytest.fixture(autouse=True)
def shelf(tmp_path, monkeypatch):
    monkeypatch.setenv("GPUYARD_CACHE", str(tmp_path / "cache"))
    return tmp_path / "cache/shelf"


def start(code):
    """Another user of the cache, which runs until its input is closed."""
    program = f"import os, sys; from gpuyard.sandbox.cache import entry\n{code}"
    return subprocess.Popen(
        [sys.executable, "-uc", program], stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    )


def visible(folder):
    return sorted(name for name in os.listdir(folder) if name != ".lock")


def test_the_folder_follows_gpuyard_cache_then_xdg_then_home(monkeypatch):
    monkeypatch.setenv("HOME", "/home/a")
    monkeypatch.setenv("XDG_CACHE_HOME", "/xdg")
    monkeypatch.setenv("GPUYARD_CACHE", "/chosen")
    assert cache.directory() == Path("/chosen")
    monkeypatch.delenv("GPUYARD_CACHE")
    assert cache.directory() == Path("/xdg/gpuyard")
    monkeypatch.setenv("XDG_CACHE_HOME", "")
    assert cache.directory() == Path("/home/a/.cache/gpuyard")


def test_an_interrupted_entry_leaves_nothing(shelf):
    def fill(folder):
        (folder / "half").touch()
        raise KeyboardInterrupt

    with pytest.raises(KeyboardInterrupt):
        cache.entry("shelf", "a", fill)
    assert visible(shelf) == []


def test_what_a_killed_process_left_is_not_taken_for_the_entry(shelf):
    with start("entry('shelf', 'a', lambda to: ((to / 'half').touch(), os._exit(9)))") as killed:
        assert killed.wait() == 9
    assert visible(cache.entry("shelf", "a", lambda to: (to / "whole").touch())) == ["whole"]
    assert visible(shelf) == ["a"]


def test_a_second_process_waits_for_the_first_instead_of_filling_again():
    with start("entry('shelf', 'a', lambda to: (print('filling'), sys.stdin.read()))") as first:
        assert first.stdout.readline() == "filling\n"
        with start("print('asking'); entry('shelf', 'a', print)") as second:
            assert second.stdout.readline() == "asking\n"
            first.stdin.close()
            assert second.stdout.read() == ""
    assert (first.returncode, second.returncode) == (0, 0)


def test_the_least_recently_used_entries_go_unless_a_running_process_has_them(shelf):
    with start("entry('shelf', 'held', id); print('holding'); sys.stdin.read()") as holder:
        holder.stdout.readline()
        for name in ("old", "recent"):
            (shelf / name).mkdir()
        for moment, name in enumerate(("held", "old", "recent")):
            os.utime(shelf / name, (moment, moment))
        cache.entry("shelf", "new", id, keep=2)
        assert visible(shelf) == ["held", "new", "recent"]
    cache.entry("shelf", "newer", id, keep=2)
    assert visible(shelf) == ["new", "newer"]


def test_a_cache_that_cannot_be_written_names_the_setting(shelf):
    shelf.parent.touch()
    with pytest.raises(GpuyardError, match="GPUYARD_CACHE"):
        cache.entry("shelf", "a", id)
