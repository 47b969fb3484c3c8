"""Ends the GPU processes of a pod that stays over its limit.

MPS limits each process alone, and a process can avoid MPS. NVML sees them all.

A process that is killed while its kernels run gives its server's other clients an illegal memory
access. So MPS is first told to end that process's work, also when kubelet is about to kill it.
"""

import asyncio
import contextlib
import logging
import os
import signal
from collections.abc import Mapping, Sequence, Set
from typing import TYPE_CHECKING

from gpuyard.agent.mps.overruns import Overrun, Use, find_overruns
from gpuyard.agent.mps.state import MpsSetup
from gpuyard.agent.observe.informers import NodeInformers
from gpuyard.api import names
from gpuyard.api.fractions import MEMORY_EXCEEDED
from gpuyard.api.meta import timestamp
from gpuyard.hook.mps.records import Server
from gpuyard.host import mps_servers
from gpuyard.host.nvml.client import Nvml, NvmlError
from gpuyard.host.root import Root
from gpuyard.kube import kinds
from gpuyard.kube.events import Recorder
from gpuyard.kube.objects import Meta
from gpuyard.model.readings import Process
from gpuyard.runtime.clock import Clock

if TYPE_CHECKING:
    from gpuyard.hook.mps.records import Member

log = logging.getLogger(__name__)

# A pod may be over its limit for a moment, as when one process takes over from another.
_GRACE_SECONDS = 2.0
# How long before the end of a deleted pod's grace period its work is ended. More than one check.
_NOTICE_SECONDS = 2
_EVENT_ATTEMPTS, _EVENT_RETRY_SECONDS = 10, 5.0
_MAX_QUEUED_EVENTS = 100


class Watchdog:
    """Compares each pod's use with the grants that the MPS hook recorded for its containers."""

    def __init__(self, root: Root, nvml: Nvml, cluster: NodeInformers, clock: Clock) -> None:
        self._root, self._nvml, self._clock = root, nvml, clock
        self._cluster = cluster
        self._recorder = Recorder(cluster.client, names.AGENT, clock)
        # By GPU UUID and owner.
        self._over_since: dict[tuple[str, str], float] = {}
        self._events: asyncio.Queue[tuple[Meta, str]] = asyncio.Queue(_MAX_QUEUED_EVENTS)

    async def check(self, setup: MpsSetup, unreadable: Set[str]) -> None:
        """Looks at each GPU that has a container with a limit, once."""
        containers = {
            member["id"]: (member, server)
            for server in mps_servers.servers(self._root)
            for member in server.members()
        }
        members = [member for member, _ in containers.values()]
        limited = {uuid for m in members for grant in m["grants"] for uuid in grant["memory_mib"]}
        earlier, self._over_since = self._over_since, {}
        doomed = self._about_to_be_killed(list(containers.values()))
        async with asyncio.TaskGroup() as tasks:
            for uuid in sorted(limited & setup.gpus.keys() - unreadable):
                if (uses := await self._uses(setup.gpus[uuid][0], members)) is None:
                    # As during another GPU's reset. The neighbours of a pod still need protection.
                    uses = self._processes_of([containers[id][0] for id in doomed])
                for use in uses:
                    if server := doomed.get(use.container_id):
                        tasks.create_task(self._terminate(setup, server, use.pid))
                now = self._clock.monotonic()
                for overrun in find_overruns(uuid, members, uses):
                    since = earlier.get((uuid, overrun.owner), now)
                    if now - since < _GRACE_SECONDS:
                        self._over_since[uuid, overrun.owner] = since
                    else:
                        tasks.create_task(self._end(setup, uuid, overrun, containers))

    async def post_events(self) -> None:
        """Posts the Events until cancelled, so that no check waits for the API server."""
        while True:
            pod, message = await self._events.get()
            for _ in range(_EVENT_ATTEMPTS):
                if await self._recorder.record(
                    kinds.POD, pod, MEMORY_EXCEEDED, message, warning=True
                ):
                    break
                await asyncio.sleep(_EVENT_RETRY_SECONDS)

    def _about_to_be_killed(
        self, containers: Sequence[tuple["Member", Server]]
    ) -> dict[str, Server]:
        """Returns, by container ID, the servers that another pod shares with a pod out of time."""
        soon = timestamp(self._clock.time() + _NOTICE_SECONDS)
        pods = (pod.metadata for pod in self._cluster.live_pods())
        uids = {it.uid for it in pods if it.deletion_timestamp and it.deletion_timestamp <= soon}
        return {
            member["id"]: server
            for member, server in containers
            if member["pod_uid"] in uids
            if any(
                s.name == server.name and m["pod_uid"] != member["pod_uid"] for m, s in containers
            )
        }

    async def _terminate(self, setup: MpsSetup, server: Server, pid: int) -> None:
        await mps_servers.terminate_client(self._root, setup.driver_files, server, pid)

    async def _uses(self, address: str, members: list["Member"]) -> list[Use] | None:
        try:
            processes = await self._nvml.call(
                list[Process], "samples.processes", address, start=False
            )
        except NvmlError as error:
            log.debug("The processes of GPU %s are unknown: %s", address, error)
            return None
        return [
            Use(process.pid, (process.memory_bytes or 0) >> 20, member["id"])
            for process in processes
            if (member := mps_servers.container_of(self._root, process.pid, members))
        ]

    def _processes_of(self, members: list["Member"]) -> list[Use]:
        """Returns every process of these containers from /proc, counted as using no GPU memory."""
        pids = map(int, filter(str.isdigit, self._root.names("/proc") if members else ()))
        return [
            Use(pid, 0, member["id"])
            for pid in pids
            if (member := mps_servers.container_of(self._root, pid, members))
        ]

    async def _end(
        self,
        setup: MpsSetup,
        uuid: str,
        overrun: Overrun,
        containers: Mapping[str, tuple["Member", Server]],
    ) -> None:
        uses = [(use.pid, *containers[use.container_id]) for use in overrun.uses]
        ended = await self._end_processes(setup, uses)
        message = (
            f"The pod used {overrun.used_mib} MiB of GPU {uuid} in {len(uses)} "
            f"process{'es' if len(uses) > 1 else ''}, and its limit is {overrun.limit_mib} MiB. "
            "gpuyard ended its processes on that GPU. The limit covers all processes together, "
            "with their CUDA contexts: request a larger fraction, or run fewer processes."
        )
        pods = {
            member["pod_uid"]: Meta(
                name=member["pod"], namespace=member["namespace"], uid=member["pod_uid"]
            )
            for member in ended
        }
        with contextlib.suppress(asyncio.QueueFull):
            for pod in pods.values():
                self._events.put_nowait((pod, message))

    async def _end_processes(
        self, setup: MpsSetup, processes: Sequence[tuple[int, "Member", Server]]
    ) -> list["Member"]:
        """Ends those processes that are still their containers', and returns these containers."""
        with contextlib.ExitStack() as stack:
            found = []
            for pid, member, server in processes:
                with contextlib.suppress(OSError):
                    # The descriptor stays with this process, even if another is given its ID.
                    stack.callback(os.close, pidfd := os.pidfd_open(pid))
                    if mps_servers.container_of(self._root, pid, [member]):
                        found.append((pid, pidfd, member, server))
            # The end of a container's first process kills the rest, so no kill comes before this.
            await asyncio.gather(*(self._terminate(setup, s, pid) for pid, _, _, s in found))
            for _, pidfd, _, _ in found:
                with contextlib.suppress(ProcessLookupError):
                    signal.pidfd_send_signal(pidfd, signal.SIGKILL)
        return [member for _, _, member, _ in found]
