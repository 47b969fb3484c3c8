"""Calls NVML in a child process, with a deadline on every call.

An NVML call can hang forever, and a loaded library outlives a driver upgrade. Ending the child
solves both problems, and the next call starts a new child.
"""

import asyncio
import os
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeVar

import msgspec

from gpuyard.host.child import kill, python_module
from gpuyard.model.hardware import Gpu
from gpuyard.model.health import DriverEvent
from gpuyard.model.topology import Link

T = TypeVar("T")

CALL_SECONDS = 5.0
# Without persistence mode the driver brings each card up on first contact, which takes seconds.
FIRST_CONTACT_SECONDS = 15.0
# Some drivers bring up all cards in nvmlInit, and a child that is killed starts from cold again.
_START_SECONDS = 120.0


class NvmlError(Exception):
    """An NVML call failed. `kind` is nvidia-ml-py's name for the error, such as GpuIsLost."""

    def __init__(self, kind: str, text: str) -> None:
        super().__init__(text)
        self.kind = kind


class NvmlTimeout(NvmlError):
    """An NVML call missed its deadline, and the child was killed."""

    def __init__(self, seconds: float) -> None:
        super().__init__("Deadline", f"no answer within {seconds:g} s")
        self.seconds = seconds


class NvmlClosed(NvmlError):
    """A call was not allowed to start an NVML child, or to open its GPU."""

    def __init__(self) -> None:
        super().__init__("Closed", "the driver is not in use")


class _Reply(msgspec.Struct):
    value: Any = None
    error: tuple[str, str] | None = None


class _EventPipe(asyncio.Protocol):
    """Receives the child's driver events, one JSON line each, and notices the child's death."""

    def __init__(self, nvml: "Nvml") -> None:
        self._nvml, self._listening, self._partial_line = nvml, nvml.listening, b""

    def data_received(self, data: bytes) -> None:
        *lines, self._partial_line = (self._partial_line + data).split(b"\n")
        for line in lines:
            self._nvml.on_event(msgspec.json.decode(line, type=DriverEvent))

    def eof_received(self) -> None:
        # The child has died. A call may have noticed first, and started another.
        if self._nvml.listening is self._listening:
            self._nvml.close()
            self._nvml.on_event(DriverEvent(""))  # Events are being missed from now on.


class Nvml:
    """The client of one NVML child process, which starts at the first call.

    Calls run one at a time. Each names its GPU by PCI address, so that a failed GPU does not affect
    calls about the others.
    """

    def __init__(self, environment: Mapping[str, str]) -> None:
        self.environment = environment
        # While False, no call starts a child, so the driver stays released.
        self.may_start = True
        self.on_event: Callable[[DriverEvent], object] = lambda event: None
        # The cards whose events the present child reports: see `telemetry.listen`.
        self.listening: set[str] = set()
        self._process: asyncio.subprocess.Process | None = None
        self._events: asyncio.ReadTransport | None = None
        self._killed: asyncio.subprocess.Process | None = None
        self._contacted: set[str] = set()
        self._lock = asyncio.Lock()
        self._attached = asyncio.Event()
        self._attached.set()

    @property
    def detached(self) -> bool:
        """Whether a new child opens no GPU, as a reset needs. Close the child after setting this.

        NVML opens every GPU as it starts. If it is told not to, it can open none afterwards.
        """
        return not self._attached.is_set()

    @detached.setter
    def detached(self, detached: bool) -> None:
        self._attached.clear() if detached else self._attached.set()

    async def until_attached(self) -> None:
        await self._attached.wait()

    async def versions(self) -> tuple[str, tuple[int, int]]:
        """Returns the driver's version, and the newest CUDA version that it supports."""
        return await self.call(tuple[str, tuple[int, int]], "calls.versions")

    async def describe(self, address: str) -> Gpu:
        """Returns the GPU at a PCI address, with its MIG profiles and instances."""
        return await self.call(Gpu, "calls.describe", address)

    async def ping(self, address: str) -> None:
        """Raises NvmlError unless the GPU itself answers, and not just NVML's cache."""
        await self.call(object, "calls.ping", address)

    async def links(self, addresses: Sequence[str]) -> list[Link]:
        """Returns the PCIe and NVLink connection between each pair of these GPUs."""
        return await self.call(list[Link], "calls.links", *addresses)

    def close(self) -> None:
        """Kills the child, which releases the driver."""
        if self._process:
            kill(self._process)
            self._killed, self._process = self._process, None
        if self._events:
            self._events.close()
        self._contacted.clear()
        self.listening = set()

    async def wait_closed(self) -> None:
        """Waits until the killed child is gone.

        A child that is stuck in the kernel may never be.
        """
        if self._killed:
            await self._killed.wait()

    async def call(
        self,
        into: type[T],
        function: str,
        *arguments: object,
        seconds: float = CALL_SECONDS,
        start: bool = True,
    ) -> T:
        """Runs `module.function` of this package in the child, and converts the result `into`.

        A GPU's address must be the first argument, and such a call waits while NVML is `detached`.
        If `start` is False, a call raises NvmlClosed instead of waiting or starting a child.
        Cancelling a call kills the child, so shield a call that shares its child with others.
        """
        while True:
            try:
                value = await self._call(function, arguments, seconds, start)
            except NvmlClosed:
                if not (start and arguments and self.detached):
                    raise
                await self.until_attached()
            else:
                return msgspec.convert(value, into, str_keys=True)

    async def _call(
        self, function: str, arguments: Sequence[object], seconds: float, start: bool
    ) -> object:
        async with self._lock:
            try:
                reply = await self._ask(function, arguments, seconds, start)
            except (EOFError, ConnectionError):
                # The child may have been killed from outside, which is no fault of the GPU: try
                # once more.
                try:
                    reply = await self._ask(function, arguments, seconds, start)
                except (EOFError, ConnectionError):
                    raise NvmlError("Crashed", "its process crashed") from None
        if reply.error:
            raise NvmlError(*reply.error)
        return reply.value

    @property
    def _start_function(self) -> str:
        return "handles.start_without_attaching" if self.detached else "calls.start"

    async def _ask(
        self, function: str, arguments: Sequence[object], seconds: float, start: bool
    ) -> _Reply:
        if not self._process:
            if not (start and self.may_start):
                raise NvmlClosed
            try:
                await self._spawn()
            except OSError as error:
                self.close()
                raise NvmlError("NotStarted", f"its process did not start: {error}") from None
            await self._exchange(self._start_function, (), _START_SECONDS, close_on_error=True)
        card = str(arguments[0]) if arguments else ""
        if card and self.detached:
            raise NvmlClosed
        first = bool(card) and card not in self._contacted
        reply = await self._exchange(
            function, arguments, max(seconds, FIRST_CONTACT_SECONDS) if first else seconds
        )
        self._contacted.add(card)
        return reply

    async def _spawn(self) -> None:
        read_end, write_end = os.pipe()
        try:
            self._events, _ = await asyncio.get_running_loop().connect_read_pipe(
                lambda: _EventPipe(self), os.fdopen(read_end, "rb", buffering=0)
            )
            self._process = await asyncio.create_subprocess_exec(
                *python_module("gpuyard.host.nvml.worker"),
                str(write_end),
                env={**os.environ, **self.environment},
                stdin=asyncio.subprocess.PIPE,
                stdout=asyncio.subprocess.PIPE,
                pass_fds=[write_end],
                limit=2**22,
            )
        finally:
            os.close(write_end)

    async def _exchange(
        self,
        function: str,
        arguments: Sequence[object],
        seconds: float,
        *,
        close_on_error: bool = False,
    ) -> _Reply:
        process = self._process
        if not (process and process.stdin and process.stdout):
            raise EOFError
        try:
            async with asyncio.timeout(seconds):
                process.stdin.write(msgspec.json.encode([function, *arguments]) + b"\n")
                line = await process.stdout.readuntil()
            reply = msgspec.json.decode(line, type=_Reply)
            if close_on_error and reply.error:
                raise NvmlError(*reply.error)
        except BaseException as error:
            # This includes cancellation: the late answer would be mistaken for the next call's.
            self.close()
            if isinstance(error, TimeoutError):
                raise NvmlTimeout(seconds) from None
            raise
        return reply
