"""What the cards say about their health, asked or unasked."""

from collections.abc import Iterable
from contextlib import suppress

from gpuyard.host.nvml.client import Nvml, NvmlError, NvmlTimeout
from gpuyard.model.health import HealthSample


async def vitals(nvml: Nvml, address: str) -> HealthSample:
    """Raises NvmlError if the card is lost or does not answer."""
    return await nvml.call(HealthSample, "vitals.read", address)


async def listen(nvml: Nvml, addresses: Iterable[str]) -> None:
    """Have these cards' events go to `nvml.on_event`, until the child ends.

    Call it again and again: it costs nothing while the child that listens lives. A card that
    fails is left for next time, and for `vitals` to report.
    """
    new = [address for address in addresses if address not in nvml.listening]
    for address in new:
        # Taken first: a child that ends meanwhile takes its set with it.
        listening = nvml.listening
        try:
            await nvml.call(object, "events.watch", address)
        except NvmlTimeout:
            return  # The child is gone, with all that it watched.
        except NvmlError:
            continue
        listening.add(address)
    if nvml.listening.intersection(new):
        with suppress(NvmlError):
            await nvml.call(object, "events.start", start=False)
