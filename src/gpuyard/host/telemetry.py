"""Gets a GPU's health signals from the NVML child: polled samples, and pushed events."""

import logging
from collections.abc import Iterable
from contextlib import suppress

from gpuyard.host.nvml.client import Nvml, NvmlError, NvmlTimeout
from gpuyard.model.health import HealthSample

log = logging.getLogger(__name__)


async def read_health(nvml: Nvml, address: str) -> HealthSample:
    """Polls a GPU's health signals. Raises NvmlError if the GPU is lost or does not answer."""
    return await nvml.call(HealthSample, "health.read", address)


async def listen(nvml: Nvml, addresses: Iterable[str]) -> None:
    """Sends these GPUs' events to `nvml.on_event`, until the NVML child ends.

    Call this regularly, since a new child has to be told again. The call costs nothing while the
    child is the same. A GPU that fails is skipped until the next call, and polling it reports the
    failure.
    """
    new = [address for address in addresses if address not in nvml.listening]
    for address in new:
        # Read before the call: if the child ends meanwhile, `nvml.listening` is replaced, and the
        # address must not be added to the next child's set.
        listening = nvml.listening
        try:
            types = await nvml.call(list[str], "events.watch", address)
        except NvmlTimeout:
            return  # The child is gone, with all that it watched.
        except NvmlError:
            continue
        listening.add(address)
        log.info("Listening to %s for NVML events: %s.", address, ", ".join(types) or "none")
    if nvml.listening.intersection(new):
        with suppress(NvmlError):
            await nvml.call(object, "events.start", start=False)
