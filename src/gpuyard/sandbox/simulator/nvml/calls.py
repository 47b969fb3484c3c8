"""The framework that the fake NVML functions are written in.

A function takes the `Call` and then its C inputs. Its result is written to the C outputs: a tuple
to several outputs, and a `Listing` to an array and its count.
"""

from __future__ import annotations

from .. import models
from ..store import Failure, Holds, Store
from . import status

TYPE_CHECKING = False
if TYPE_CHECKING:
    from collections.abc import Callable
    from typing import Any

    from ..schema import ComputeInstance, GpuInstance, State

    Function = Callable[..., Any]

# A handle holds its kind, its card and the serial number of its instance.
GPU, MIG_DEVICE, GPU_INSTANCE, COMPUTE_INSTANCE = 1, 2, 3, 4

FUNCTIONS: dict[str, Export] = {}


class Listing(list["Any"]):
    """Items for an array that comes with a count."""


class Export:
    """A registered NVML function, with the arguments that `export` was given."""

    def __init__(self, function: Function, inputs: str, writes: bool = False) -> None:
        self.function, self.inputs, self.writes = function, inputs, writes


def export(
    symbols: str, inputs: str = "", *, writes: bool = False
) -> Callable[[Function], Function]:
    """Registers a function under C symbol names. If it `writes`, it runs with the state locked.

    `inputs` has a letter for each: g a GPU, m a MIG device, d either, i a GPU instance, c a compute
    instance, n a number, s a string, p a pointer to a structure.
    """

    def register(function: Function) -> Function:
        FUNCTIONS.update(dict.fromkeys(symbols.split(), Export(function, inputs, writes)))
        return function

    return register


def require(condition: object, code: int) -> None:
    if not condition:
        raise Failure(code)


class Session:
    """The fake library's state in one process."""

    def __init__(self, store: Store, version: str) -> None:
        self.store, self.version = store, version
        self.users = 0
        # False under NVML_INIT_FLAG_NO_ATTACH, with which driver 580 finds no GPU.
        self.attached = False
        self.holds = Holds(store)
        self.event_sets: dict[int, dict[int, tuple[int, int]]] = {}
        # GPM's buffers: when each was filled, and the load then.
        self.samples: dict[int, tuple[float, float] | None] = {}


class Call:
    """One call of an NVML function, with the machine's state at that moment."""

    def __init__(self, symbol: str, session: Session, state: State) -> None:
        self.symbol, self.session, self.state = symbol, session, state

    def gpus(self) -> list[int]:
        """The cards that NVML knows, in the order of its indices."""
        cards = self.state["cards"] if self.session.attached else ()
        return [gpu for gpu, card in enumerate(cards) if card["driven"]]


def handle(kind: int, gpu: int, serial: int = 0) -> int:
    return kind << 40 | gpu << 32 | serial


def split(value: int) -> tuple[int, int, int]:
    return value >> 40, value >> 32 & 0xFF, value & 0xFFFFFFFF


class Target:
    """The GPU, MIG device or instance that an NVML handle names.

    `instance` and `compute` are set only for the kinds of handle that have them.
    """

    instance: GpuInstance
    compute: ComputeInstance

    def __init__(self, state: State, value: int) -> None:
        self.kind, self.gpu, serial = split(value)
        self.card = state["cards"][self.gpu]
        self.model = models.load(self.card["model"])
        require(self.card["driven"], status.INVALID_ARGUMENT)
        require(not self.card["lost"], status.GPU_IS_LOST)
        require(self.kind == GPU or self._find(serial), status.INVALID_ARGUMENT)

    def _find(self, serial: int) -> bool:
        for instance in self.card["instances"]:
            self.instance = instance
            for compute in instance["computes"]:
                if compute["serial"] == serial:
                    self.compute = compute
                    return True
            if instance["serial"] == serial:
                return True
        return False

    @property
    def uuid(self) -> str:
        return self.card["uuid"] if self.kind == GPU else self.compute["uuid"]
