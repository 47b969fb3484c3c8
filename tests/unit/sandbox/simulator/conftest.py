import ctypes
import importlib.util
import os
import subprocess
import sys
from contextlib import ExitStack

import pytest

from gpuyard.sandbox.simulator import fake_library, loader
from gpuyard.sandbox.simulator.machine import Driver, Machine
from gpuyard.sandbox.simulator.spec import parse_gpus


class Rig:
    """A scratch machine, and ways to be its client."""

    def __init__(self, root, env):
        self.root, self.env, self.machine = root, env, Machine(root)

    def load(self, name):
        """Open a library as a new process would."""
        fake_library._loaded.clear()
        return fake_library.find(name, self.env["LD_LIBRARY_PATH"])

    def nvml(self, init=True):
        """A private copy of the real nvidia-ml-py, with this machine's library underneath."""
        spec = importlib.util.find_spec("pynvml")
        spec = importlib.util.spec_from_file_location("private_pynvml", spec.origin)
        module = sys.modules[spec.name] = importlib.util.module_from_spec(spec)
        spec.loader.exec_module(module)
        del sys.modules[spec.name]
        module.CDLL = self.load
        if init:
            module.nvmlInit()
        return module

    def start(self, code, **env):
        return subprocess.Popen(
            [sys.executable, "-c", code],
            env=os.environ | self.env | env,
            stdin=subprocess.PIPE,
            stdout=subprocess.PIPE,
            text=True,
        )

    def run(self, code, **env):
        with self.start(code, **env) as child:
            output, _ = child.communicate()
        assert child.returncode == 0
        return output.strip()


@pytest.fixture
def build(monkeypatch):
    monkeypatch.delenv("CUDA_VISIBLE_DEVICES", raising=False)
    with ExitStack() as stack:

        def build(gpus, **driver):
            scratch = loader.scratch_machine(parse_gpus(gpus).cards, driver=Driver(**driver))
            return Rig(*stack.enter_context(scratch))

        yield build


@pytest.fixture
def listed():
    """Calls one of the functions that fill an array and a count."""

    def listed(function, kind, *arguments):
        array, count = (kind * 8)(), ctypes.c_uint()
        function(*arguments, array, ctypes.byref(count))
        return array[: count.value]

    return listed


@pytest.fixture
def modprobe():
    def modprobe(root, *arguments):
        return subprocess.run([root / "sbin/modprobe", *arguments], capture_output=True).returncode

    return modprobe
