"""Fake NVML calls for initialization, shutdown, versions and finding devices."""

from __future__ import annotations

from .. import mig
from ..store import Failure, Holds
from . import status
from .calls import GPU, MIG_DEVICE, Call, export, handle, require

TYPE_CHECKING = False
if TYPE_CHECKING:
    from ..schema import State

_NO_ATTACH = 2
# The first driver branch of each CUDA version.
_CUDA_VERSIONS = {
    0: 11040,
    525: 12000,
    535: 12020,
    550: 12040,
    560: 12060,
    570: 12080,
    575: 12090,
    580: 13000,
    590: 13010,
    595: 13020,
}


def check_module(state: State, version: str) -> None:
    if state["module"] is None:
        raise Failure(status.DRIVER_NOT_LOADED)
    require(state["module"]["version"] == version, status.LIB_RM_VERSION_MISMATCH)


@export("nvmlInit_v2")
@export("nvmlInitWithFlags", "n")
def initialise(call: Call, flags: int = 0) -> None:
    call.session.users += 1
    call.session.attached |= not flags & _NO_ATTACH
    for gpu in call.gpus():
        call.session.holds.take(call.state["cards"][gpu]["uuid"])


@export("nvmlShutdown")
def shut_down(call: Call) -> None:
    session = call.session
    session.users -= 1
    if not session.users:
        session.attached = False
        session.event_sets.clear()
        session.holds.close()
        session.holds = Holds(session.store)


@export("nvmlSystemGetDriverVersion")
def driver_version(call: Call) -> str:
    return call.session.version


@export("nvmlSystemGetCudaDriverVersion nvmlSystemGetCudaDriverVersion_v2")
def cuda_version(call: Call) -> int:
    branch = int(call.session.version.partition(".")[0])
    return max(version for first, version in _CUDA_VERSIONS.items() if first <= branch)


@export("nvmlSystemGetNVMLVersion")
def nvml_version(call: Call) -> str:
    return f"{cuda_version(call) // 1000}.{call.session.version}"


@export("nvmlDeviceGetCount_v2")
def count(call: Call) -> int:
    return len(call.gpus())


def _attach(call: Call, gpu: int) -> int:
    card = call.session.store.admit(call.symbol, [gpu], again=True)["cards"][gpu]
    require(not card["lost"], status.GPU_IS_LOST)
    call.session.holds.take(card["uuid"])
    return handle(GPU, gpu)


@export("nvmlDeviceGetHandleByIndex_v2", "n")
def by_index(call: Call, index: int) -> int:
    require(index < len(call.gpus()), status.INVALID_ARGUMENT)
    return _attach(call, call.gpus()[index])


@export("nvmlDeviceGetHandleByPciBusId_v2", "s")
def by_address(call: Call, address: str) -> int:
    wanted = _parse_address(address)
    for gpu in call.gpus():
        if _parse_address(call.state["cards"][gpu]["address"]) == wanted:
            return _attach(call, gpu)
    raise Failure(status.NOT_FOUND)


def _parse_address(address: str) -> list[int]:
    try:
        numbers = [int(part, 16) for part in address.replace(".", ":").split(":")]
    except ValueError:
        raise Failure(status.INVALID_ARGUMENT) from None
    return [0, *numbers] if len(numbers) == 3 else numbers


@export("nvmlDeviceGetHandleByUUID", "s")
def by_uuid(call: Call, uuid: str) -> int:
    for gpu in call.gpus():
        card = call.state["cards"][gpu]
        if card["uuid"] == uuid:
            return _attach(call, gpu)
        for _, compute in mig.devices(card):
            if compute["uuid"] == uuid:
                _attach(call, gpu)
                return handle(MIG_DEVICE, gpu, compute["serial"])
    raise Failure(status.NOT_FOUND)
