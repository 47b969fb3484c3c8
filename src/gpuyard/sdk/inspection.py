"""`sdk.inspect`: the GPUs of this machine, or of a simulated one."""

from pathlib import Path

from gpuyard.errors import UsageError, require_linux
from gpuyard.host import inspection
from gpuyard.host.inspection import Inspection
from gpuyard.sandbox.simulator.spec import parse_gpus


def inspect(gpus: str = "host", *, driver_root: Path | str | None = None) -> Inspection:
    """Returns the GPUs, and the labels and resources that their machine would have as a node.

    `gpus` is `host` or simulated GPUs, such as `h100-80gb:8`. The function changes nothing, and
    needs Linux. It runs its own event loop, so a coroutine calls it through `asyncio.to_thread`.
    """
    require_linux("Inspecting GPUs")
    if (wanted := parse_gpus(gpus)).host:
        return inspection.inspect(
            driver_root=str(Path(driver_root).resolve()) if driver_root else None
        )
    if driver_root:
        raise UsageError("Simulated GPUs bring their own driver.", "Leave out the driver's root.")
    from gpuyard.sandbox.simulator.loader import scratch_machine  # It imports fcntl.

    with scratch_machine(wanted.cards) as (root, environment):
        return inspection.inspect(root, environment=environment)
