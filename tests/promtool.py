"""Runs `promtool`. It comes from the distribution, since conda-forge does not package it."""

import shutil
import subprocess
import tempfile
from pathlib import Path

from gpuyard.sandbox import cache
from gpuyard.sandbox.programs import apt

MONITORING = Path(__file__).parents[1] / "monitoring"


def promtool(*arguments, stdin=""):
    path = shutil.which("promtool") or cache.entry("tools", "promtool", _fetch) / "promtool"
    return subprocess.run([path, *arguments], input=stdin, capture_output=True, text=True)


def _fetch(directory):
    with tempfile.TemporaryDirectory() as scratch:
        tree = apt.unpack(["promtool"], Path(scratch), lambda *progress: None)
        shutil.copy(tree / "usr/bin/promtool", directory)
