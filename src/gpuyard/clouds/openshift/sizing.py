"""Changes a MachineSet's replicas without letting OpenShift delete a busy Machine.

A set with too many Machines first deletes those that have failed or are marked with the delete
annotation, and then those that its deletePolicy chooses. So replicas are lowered only once exactly
the Machines to delete are marked. Each write follows from a fresh read, so that an interruption is
harmless.
"""

import asyncio
from collections.abc import Callable, Sequence
from contextlib import suppress
from typing import NamedTuple

from gpuyard.clouds.openshift import api
from gpuyard.clouds.openshift.groups import counted_as_replicas
from gpuyard.clouds.openshift.objects import (
    DELETE_ANNOTATION,
    NAMESPACE,
    OUR_DELETE_MARK,
    Machine,
    MachineSet,
)
from gpuyard.clouds.provider import Cause, CloudError
from gpuyard.kube import kinds
from gpuyard.kube.client import Client, retry_on_conflict
from gpuyard.kube.errors import Conflict, NotFound

_MAX_ATTEMPTS = 20
# The pause between reads. It also lets OpenShift see a delete mark before the lower replicas,
# which reach it through a separate watch.
_PAUSE_SECONDS = 0.5

MachineFilter = Callable[[Machine], bool]


class ShrinkStep(NamedTuple):
    """The next write in shrinking a MachineSet: delete marks to set or remove, or the replicas.

    With neither, the step is to wait until OpenShift has acted on the current replicas.
    """

    marks: Sequence[tuple[Machine, str | None]] = ()
    replicas: int | None = None


def next_shrink_step(
    machine_set: MachineSet,
    machines: Sequence[Machine],
    chosen: MachineFilter,
    *,
    drop_missing: bool,
) -> ShrinkStep | None:
    """Return the next step towards deleting the `chosen` Machines, or None if it is done.

    With `drop_missing`, replicas that have no Machine yet are given up too.
    """
    replicas, present = machine_set.spec.replicas, counted_as_replicas(machines)
    staying = [each for each in present if not chosen(each)]
    to_delete = [each for each in present if chosen(each)]
    if len(present) > replicas:
        # An earlier call may have lowered the replicas, and OpenShift still needs its marks.
        return ShrinkStep() if to_delete else None
    if stale := [each for each in staying if each.mark == OUR_DELETE_MARK]:
        return ShrinkStep([(each, None) for each in stale])
    lacking = len(present) < replicas
    if not (to_delete or (lacking and drop_missing)):
        return None
    if lacking and not drop_missing:
        return ShrinkStep()
    check_delete_policy(machine_set)
    _check_no_other_candidate(machine_set.name, staying)
    if unmarked := [each for each in to_delete if not each.mark]:
        return ShrinkStep([(each, OUR_DELETE_MARK) for each in unmarked])
    return ShrinkStep(replicas=len(staying))


async def shrink(
    client: Client, name: str, chosen: MachineFilter, *, drop_missing: bool = False
) -> None:
    """Delete the `chosen` Machines of a MachineSet, and lower its replicas to match."""
    for _ in range(_MAX_ATTEMPTS):
        if not (machine_set := await api.find(client, kinds.MACHINE_SET, name, MachineSet)):
            return None
        machines = await api.machines_of(client, machine_set)
        if (
            step := next_shrink_step(machine_set, machines, chosen, drop_missing=drop_missing)
        ) is None:
            return None
        with suppress(Conflict, NotFound):
            for machine, mark in step.marks:
                marked = {"metadata": {"annotations": {DELETE_ANNOTATION: mark}}}
                await api.patch_if_unchanged(client, kinds.MACHINE, machine.metadata, marked)
            if step.replicas is not None:
                return await _resize(client, machine_set, step.replicas)
        await asyncio.sleep(_PAUSE_SECONDS)
    raise _unsettled(name)


async def grow(client: Client, name: str, size: int) -> None:
    async def attempt() -> None:
        if not (machine_set := await api.find(client, kinds.MACHINE_SET, name, MachineSet)):
            raise CloudError(
                Cause.OTHER, f"The MachineSet {name} is gone.", "Run `gpuyard pool create` again."
            )
        if machine_set.spec.replicas < size:
            await _resize(client, machine_set, size)

    await retry_on_conflict(attempt)


def check_delete_policy(machine_set: MachineSet) -> None:
    """Raise CloudError if the MachineSet's deletePolicy could choose a busy Machine.

    If somebody else deletes the marked Machine just as replicas go down, the policy chooses
    another. Random and Newest choose the replacement, which has no node yet. Oldest does not.
    """
    if machine_set.spec.delete_policy == "Oldest":
        raise CloudError(
            Cause.OTHER,
            f"The MachineSet {machine_set.name} has the deletePolicy Oldest, which could delete "
            "a busy machine.",
            f"Run: oc -n {NAMESPACE} patch machinesets.machine.openshift.io {machine_set.name} "
            """--type=merge -p '{"spec":{"deletePolicy":"Random"}}'""",
        )


def _check_no_other_candidate(name: str, staying: Sequence[Machine]) -> None:
    for each in staying:
        if each.mark:
            raise CloudError(
                Cause.OTHER,
                f"Somebody has marked the Machine {each.name} for deletion, so shrinking {name} "
                "could delete it.",
                f"Delete it, or remove its annotation {DELETE_ANNOTATION}.",
            )
        if each.status.error_message:
            raise CloudError(Cause.BUSY, f"The failed Machine {each.name} has to go first.")


async def _resize(client: Client, machine_set: MachineSet, size: int) -> None:
    await api.patch_if_unchanged(
        client, kinds.MACHINE_SET, machine_set.metadata, {"spec": {"replicas": size}}
    )


def _unsettled(name: str) -> CloudError:
    return CloudError(
        Cause.BUSY,
        f"The MachineSet {name} has not settled at its replicas.",
        "If this goes on, look at: oc get clusteroperator machine-api",
    )
