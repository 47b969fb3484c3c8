"""Decides which GPUs and slices must pass the CUDA check before pods may use them.

A device is advertised as unhealthy until it has passed, so a check never competes with a pod.
"""

from collections.abc import Set

from msgspec import Struct

from gpuyard.agent.checkpoint import Checkpoint, ValidationResult
from gpuyard.agent.desired import CheckRequest
from gpuyard.agent.observed import Observed
from gpuyard.agent.problem_source import with_source
from gpuyard.host.cuda.check import FAILED
from gpuyard.model.hardware import Hardware, Problem
from gpuyard.model.physical_devices import all_physical_devices
from gpuyard.model.problems import VALIDATING


class ValidationPlan(Struct, frozen=True):
    """The validation state of the node's devices. Each mapping is by GPU or slice UUID."""

    results: dict[str, ValidationResult]
    failures: dict[str, Problem]
    # These two have the devices that have yet to pass.
    requests: dict[str, CheckRequest]
    problems: dict[str, Problem]


def plan_validation(
    observed: Observed, saved: Checkpoint, hardware: Hardware, skip: Set[str]
) -> ValidationPlan:
    """Adds the finished checks to the saved results, and requests a check for what has none.

    A device that has any other problem loses its result, and is checked again afterwards. The
    UUIDs in `skip` will not be advertised, so they are not checked.
    """
    version = hardware.driver.version if hardware.driver else ""
    plan = ValidationPlan({}, dict(saved.failed_checks), {}, {})
    for unit in filter(lambda unit: unit.healthy, all_physical_devices(hardware)):
        uuid = unit.uuid
        earlier, check = saved.validations.get(uuid), observed.checks.get(uuid)
        result = check.result if check and check.driver_version == version else None
        if earlier and earlier.driver_version == version:
            plan.results[uuid] = earlier
        elif isinstance(result, str):
            plan.results[uuid] = ValidationResult(version, result)
            plan.failures.pop(uuid, None)
        elif uuid not in skip:
            if result and result.reason == FAILED:
                plan.failures[uuid] = result
            failure = plan.failures.get(uuid)
            plan.requests[uuid] = CheckRequest(unit.card, version, failure)
            plan.problems[uuid] = with_source(result or failure or VALIDATING, "validation")
    return plan
