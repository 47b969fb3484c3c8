"""Deletes a machine in the cloud."""

from collections.abc import Awaitable, Callable

from gpuyard.clouds.provider import NodeGroups


async def delete_machine(
    cloud: NodeGroups, group: str, machine: str, is_unused: Callable[[], Awaitable[bool]]
) -> bool:
    """Deletes the machine by name unless `is_unused` objects. Returns whether it was deleted.

    `is_unused` must read from the API server, never from a cache. Call this function after any
    wait for a lock, so that nothing comes between that read and the deletion.
    """
    if not await is_unused():
        return False
    await cloud.remove(group, machine)
    return True
