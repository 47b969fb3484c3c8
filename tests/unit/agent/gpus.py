"""Runs the agent's NVML and CUDA calls on simulated GPUs inside the test's own process.

The code that the NVML child and the CUDA child would run is called directly, with the simulator in
place of NVIDIA's libraries. Only the child processes and their pipes are left out.
"""

import asyncio
import importlib
import os
from unittest.mock import patch

import msgspec
import pynvml

from gpuyard.host.child import Finished
from gpuyard.host.cuda import vector_add
from gpuyard.host.nvml import mig
from gpuyard.host.nvml.client import Nvml, NvmlClosed, NvmlError, NvmlTimeout
from gpuyard.model.health import DriverEvent
from gpuyard.sandbox.simulator import cuda, smi
from gpuyard.sandbox.simulator.fake_library import FakeLibrary
from gpuyard.sandbox.simulator.nvml import library

_EVENT_POLL_SECONDS = 0.5
_XID_EVENT = pynvml.nvmlEventTypeXidCriticalError


class InProcessNvml(Nvml):
    """An Nvml client whose child is a session of the simulator. `starts` counts the sessions."""

    def __init__(self, store, environment):
        super().__init__(environment)
        self.starts = 0
        # The virtual seconds that each function takes, by its name in `call`.
        self.delays = {}
        self.last_call = ""
        self._store = store
        self._library = self._relay = None
        self._functions = {}
        self._last_event = {}
        self._lock = asyncio.Lock()

    async def _call(self, function, arguments, seconds, start):
        async with self._lock:
            if not self._library:
                if not (start and self.may_start):
                    raise NvmlClosed
                self._start()
            if arguments and self.detached:
                raise NvmlClosed
            self.last_call = function
            session, cards = self._library, self._store.read()["cards"]
            hung = any(card["hung"] and card["address"] in arguments for card in cards)
            try:
                await asyncio.sleep(seconds if hung else self.delays.get(function, 0))
                if hung:
                    raise NvmlTimeout(seconds)
            except BaseException:
                self.close()  # As the real client does, also when the call is cancelled.
                raise
            if self._library is not session:
                raise NvmlClosed
            value = self._run(function, *msgspec.json.decode(msgspec.json.encode(arguments)))
        return msgspec.json.decode(msgspec.json.encode(value))

    def close(self):
        if self._library:
            self._library.nvmlShutdown()
            self._relay.cancel()
        self._library, self._functions, self._last_event = None, {}, {}
        super().close()

    def _start(self):
        self.starts += 1
        mig._tables.clear()  # A new child has not cached the profiles of another test's GPU.
        version = self._store.read()["installed"]["version"]
        self._library = FakeLibrary("libnvidia-ml", library.Nvml(self._store, version).function)
        self._relay = asyncio.create_task(self._relay_events())
        self._run(self._start_function)

    def _run(self, name, *arguments):
        module, function = name.split(".")
        if module == "events":
            for address in arguments:
                events = self._store.read()["events"]
                self._last_event[address] = events[-1]["serial"] if events else 0
            return []
        calls = importlib.import_module(f"gpuyard.host.nvml.{module}")
        pynvml.nvmlLib, pynvml._nvmlGetFunctionPointer_cache = self._library, self._functions
        try:
            return getattr(calls, function)(*arguments)
        except pynvml.NVMLError as error:
            raise NvmlError(type(error).__name__.removeprefix("NVMLError_"), str(error)) from None
        finally:
            pynvml.nvmlLib, pynvml._nvmlGetFunctionPointer_cache = None, {}

    async def _relay_events(self):
        while True:
            await asyncio.sleep(_EVENT_POLL_SECONDS)
            state = self._store.read()
            for event in state["events"]:
                address = state["cards"][event["gpu"]]["address"]
                if event["serial"] > self._last_event.get(address, event["serial"]):
                    self._last_event[address] = event["serial"]
                    xid = event["data"] if event["type"] == _XID_EVENT else None
                    self.on_event(DriverEvent(address, xid, *event["instances"]))


async def run_cuda_child(store, environment):
    """Returns what the vector add's child process would have printed."""
    await asyncio.sleep(0.2)
    version = store.read()["installed"]["version"]
    driver = FakeLibrary("libcuda", cuda.Cuda(store, version).function)
    with (
        patch.dict(os.environ, CUDA_VISIBLE_DEVICES=environment["CUDA_VISIBLE_DEVICES"]),
        patch.object(vector_add, "BLOCKS", 1),
    ):
        try:
            wrong = vector_add.count_wrong_sums(driver)
        except vector_add.CudaError as error:
            return Finished(0, f"error {error}", "")
    return Finished(0, f"wrong {wrong}" if wrong else "simulated", "")


async def run_nvidia_smi(store, command, seconds):
    """Returns what the simulated nvidia-smi would have printed, or raises at the deadline."""
    async with asyncio.timeout(seconds):
        await asyncio.sleep(0.1 + smi.duration(store, command[1:]))
    return Finished(*smi.run(store, command[1:]), "")
