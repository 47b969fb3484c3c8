"""Stores a simulated machine's state, for every process that can see the machine's directory.

Every CUDA check imports this module, so it avoids slow imports. That is why the format is marshal's
and not JSON.
"""

from __future__ import annotations

import fcntl
import marshal
import os
import struct
import time

from gpuyard.runtime.files import write_atomically

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Collection

    from .schema import State

DIRECTORY = ".simulator"
_MARSHAL_VERSION = 4
_FLOCK = "hhqqi4x"  # struct flock


class Failure(Exception):
    """The status that a simulated C function returns in place of success."""

    def __init__(self, code: int) -> None:
        super().__init__(code)
        self.code = code


class Store:
    """The state file of the simulated machine at `root`."""

    def __init__(self, root: str) -> None:
        self.directory = os.path.join(root, DIRECTORY)
        self._path = os.path.join(self.directory, "state")
        self._last: tuple[bytes, State] | None = None

    def exists(self) -> bool:
        return os.path.exists(self._path)

    def read(self) -> State:
        """Returns the current state, which the caller must not change. Reading needs no lock."""
        data, last = self._bytes(), self._last
        if last is None or last[0] != data:
            last = self._last = data, marshal.loads(data)
        return last[1]

    def write(self, state: State) -> None:
        content = marshal.dumps(state, _MARSHAL_VERSION)  # type: ignore[arg-type]
        write_atomically(self._path, content)

    def edit(self) -> _Edit:
        """A context manager that locks the state, and saves it unless the block raises."""
        return _Edit(self)

    def _bytes(self) -> bytes:
        with open(self._path, "rb", buffering=0) as file:
            return file.readall()

    def uvm_loaded(self) -> bool:
        # Kept outside the state, because the modprobe script sets it.
        with open(os.path.join(self.directory, "proc/devices"), "rb") as devices:
            return b"nvidia-uvm" in devices.read()

    def admit(self, symbol: str, gpus: Collection[int], *, again: bool = False) -> State:
        """Applies hangs and injected rules to a call on these cards, and returns the state.

        The call blocks while one of the cards hangs, and is then delayed or failed if a rule says
        so. A call that learns its card only later passes `again`, which applies only that card's
        own rules.
        """
        while any(self.read()["cards"][gpu]["hung"] for gpu in gpus):
            time.sleep(0.05)
        call = call_name(symbol)
        if any(rule["call"] == call for rule in self.read()["rules"]):
            with self.edit() as state:
                seconds, code = _spend_rules(state, call, gpus if again else [*gpus, None])
            time.sleep(seconds)
            if code:
                raise Failure(code)
        return self.read()


def call_name(symbol: str) -> str:
    """Returns a C function's name without its version suffix, so that rules match all versions."""
    return symbol.partition("_v")[0].removesuffix("WithFlags").removesuffix("V")


def _spend_rules(state: State, call: str, gpus: Collection[int | None]) -> tuple[float, int]:
    seconds, code = 0.0, 0
    for rule in state["rules"]:
        if rule["call"] == call and rule["gpu"] in gpus:
            seconds, code = seconds + rule["seconds"], code or rule["code"]
            if rule["times"] is not None:
                rule["times"] -= 1
    state["rules"] = [rule for rule in state["rules"] if rule["times"] != 0]
    return seconds, code


class _Edit:
    def __init__(self, store: Store) -> None:
        self._store = store

    def __enter__(self) -> State:
        self._lock = os.open(f"{self._store.directory}/lock", os.O_RDWR | os.O_CREAT, 0o644)
        try:
            fcntl.flock(self._lock, fcntl.LOCK_EX)
            state: State = marshal.loads(self._store._bytes())
        except BaseException:
            os.close(self._lock)
            raise
        self._state = state
        return state

    def __exit__(self, kind: type[BaseException] | None, *_: object) -> None:
        try:
            if kind is None:
                self._store.write(self._state)
        finally:
            os.close(self._lock)


class Holds:
    """The devices that one NVML or CUDA client has open.

    Each is a shared lock on one byte of a file. Unlike a list of PIDs, that works across PID
    namespaces and ends when the client is killed.
    """

    def __init__(self, store: Store) -> None:
        self._file = os.open(f"{store.directory}/holds", os.O_RDWR | os.O_CREAT, 0o644)

    def take(self, uuid: str) -> None:
        self._lock(fcntl.F_OFD_SETLK, fcntl.F_RDLCK, uuid)

    def held_by_others(self, uuid: str) -> bool:
        return self._lock(fcntl.F_OFD_GETLK, fcntl.F_WRLCK, uuid) != fcntl.F_UNLCK

    def close(self) -> None:
        os.close(self._file)

    def _lock(self, command: int, kind: int, uuid: str) -> int:
        request = struct.pack(_FLOCK, kind, os.SEEK_SET, int(uuid[-12:], 16), 1, 0)
        return int(struct.unpack(_FLOCK, fcntl.fcntl(self._file, command, request))[0])
