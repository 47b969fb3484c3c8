"""From one node's objects to the writes that bring it in line with the rollout's plan."""

import re
from collections.abc import Mapping, Sequence

import msgspec
from msgspec import Struct
from msgspec.structs import replace

from gpuyard.api.driver import (
    ASK_KERNEL,
    DRIVER,
    NEXT_KERNEL,
    RECORD,
    UNPULLED,
    DriverSpec,
    UpgradeState,
)
from gpuyard.api.gpunode import GpuNodeStatus, HostStatus
from gpuyard.api.meta import Condition, condition
from gpuyard.controller.drivers import fallback, pods, subscription
from gpuyard.controller.drivers.images import (
    Images,
    NoDriverImage,
    images_for,
    needs_toolkit,
    references,
)
from gpuyard.controller.drivers.pod_status import DriverPod
from gpuyard.controller.drivers.pods import Manifest
from gpuyard.drain import cordon
from gpuyard.kube.objects import GpuNode, Node, Pod
from gpuyard.model.policy import Policy
from gpuyard.model.quantity import amounts
from gpuyard.model.resources import foreign_resources, gpu_requests
from gpuyard.planner import driver_upgrade
from gpuyard.planner.driver_upgrade import (
    CRASHED,
    NO_IMAGE,
    NO_SUBSCRIPTION,
    NodeUpgradeInput,
    Progress,
    UpgradePlan,
)

# The containers of NVIDIA's operator and of GKE's installer.
_INSTALLERS = (pods.CONTAINER, "nvidia-driver-installer")
_KERNEL = re.compile(r"\w[\w.-]{0,99}", re.ASCII)


class NodeObjects(Struct, frozen=True, kw_only=True):
    """`pods` is all those on the node, and `driver` and `check` are ours among them.

    `unpulled` has the image references to pass over for their fallbacks. `changes` works it out.
    """

    node: Node
    gpu_node: GpuNode
    pods: Sequence[Pod]
    driver: DriverPod | None = None
    check: DriverPod | None = None
    unpulled: frozenset[str] = frozenset()


class RolloutContext(Struct, frozen=True, kw_only=True):
    """What bears on a node from outside it. `failed` and `queued` are as in a Situation."""

    now: float
    policy: Policy
    failed: Mapping[str, UpgradeState] = {}
    queued: str = ""
    toolkits: Mapping[str, str] = {}


class Changes(Struct, frozen=True, kw_only=True):
    """`release` is None if the GpuNode's spec is right as it is.

    `in_use` is whether the node has GPU pods that a drain would evict.
    """

    plan: UpgradePlan
    annotations: dict[str, str | None]
    needs_budget: bool
    release: bool | None
    delete: list[DriverPod]
    create: list[Manifest]
    conditions: list[Condition]
    in_use: bool

    @property
    def upgrading(self) -> bool:
        return self.plan.record is not None and self.plan.record.step != "Idle"

    @property
    def disturb(self) -> bool:
        writes = self.delete or self.create or self.plan.evict
        return bool(writes) or self.release is not None


class _DesiredPod(Struct, frozen=True):
    """A pod that should exist. With no manifest, `progress` says why it cannot."""

    manifest: Manifest | None
    progress: Progress


def changes(view: NodeObjects, around: RolloutContext) -> Changes:
    status = view.gpu_node.status
    view = replace(view, unpulled=_unpulled(view, around))
    node = _situation(view, around)
    record, build = node.record, driver_upgrade.wanted(node)
    check = kernel = None
    if record and build and build != record.driver:
        check = _check(view, around, build, status)
        node = replace(node, check=check.progress)
    elif record and build and ASK_KERNEL in view.node.metadata.annotations:
        check, kernel = _next_kernel(view, around, build)
    plan = driver_upgrade.plan(node)

    delete, create = [], []
    runs = plan.record.driver if plan.record else None
    driver = _driver(view, around, runs) if runs else None
    for pod, wish in ((view.driver, driver), (view.check, check)):
        if pod is None and wish and wish.manifest:
            create.append(wish.manifest)
        elif pod and not pod.metadata.deletion_timestamp and _must_go(pod, wish, runs):
            delete.append(pod)
    return Changes(
        plan=plan,
        annotations={
            RECORD: msgspec.json.encode(plan.record).decode() if plan.record else None,
            UNPULLED: ",".join(sorted(view.unpulled)) or None,
        },
        needs_budget=node.needs_budget,
        release=None if plan.release == view.gpu_node.spec.release_driver else plan.release,
        delete=delete,
        create=create,
        conditions=[each for each in (plan.condition, kernel) if each],
        in_use=any(_drain_evicts(pod) for pod in _gpu_pods(view, around)),
    )


def _unpulled(view: NodeObjects, around: RolloutContext) -> frozenset[str]:
    host, record = view.gpu_node.status.host, _record(view)
    if record is None:
        return frozenset()
    ours = [pod for pod in (view.driver, view.check) if pod]
    node = NodeUpgradeInput(now=0, policy=around.policy, status=view.gpu_node.status, record=record)
    builds = [each for each in (record.driver, record.good, driver_upgrade.wanted(node)) if each]
    next_kernel = view.node.metadata.annotations.get(ASK_KERNEL, host.kernel)
    hosts = (host, replace(host, kernel=next_kernel))
    choices = {references(build, each) for build in builds for each in hosts}
    return fallback.unpulled(view.node, choices, ours, around.now)


def _gpu_pods(view: NodeObjects, around: RolloutContext) -> list[Pod]:
    allocatable = amounts(view.node.status.allocatable)
    foreign = foreign_resources(allocatable, view.gpu_node.status.resources, around.policy.spec)
    return [pod for pod in view.pods if not pod.finished and gpu_requests(pod.requests(), foreign)]


def _drain_evicts(pod: Pod) -> bool:
    """A drain leaves DaemonSets' pods and static pods, so it would wait for those without end."""
    owners = {owner.kind for owner in pod.metadata.owner_references}
    return not (pod.is_placeholder or owners & {"DaemonSet", "Node"})


def _situation(view: NodeObjects, around: RolloutContext) -> NodeUpgradeInput:
    record = _record(view)
    progress = Progress() if view.driver else None
    if record and record.driver:
        progress = _driver(view, around, record.driver).progress
    alive = [pod for pod in view.pods if not pod.finished]
    users = _gpu_pods(view, around)
    return NodeUpgradeInput(
        now=around.now,
        policy=around.policy,
        status=view.gpu_node.status,
        generation=view.gpu_node.metadata.generation,
        node_ready=view.node.status.ready,
        record=record,
        pod=progress,
        gpu_pods=tuple(sorted(pod.key for pod in users)),
        daemons=tuple(pod.key for pod in users if pod.of_daemon_set),
        other_installer=min((pod.key for pod in alive if _installs_driver(pod)), default=""),
        failed=around.failed,
        queued=around.queued,
    )


def _record(view: NodeObjects) -> UpgradeState | None:
    """Outside a rollout the pod is the truth: a lost or edited annotation must not unload it."""
    record, pod = cordon.upgrade_state_of(view.node), view.driver
    if not pod or pod.metadata.deletion_timestamp or pod.progress().trouble:
        return record
    if pod.build and (record is None or (record.step == "Idle" and record.driver != pod.build)):
        return UpgradeState(driver=pod.build, good=pod.build if pod.serves else None)
    return record


def _installs_driver(pod: Pod) -> bool:
    """Any user can copy a container's name, but only a privileged one can load a module."""
    ours = pod.is_ours and pod.metadata.labels.get("app.kubernetes.io/name") == DRIVER
    return not ours and any(
        container.name in _INSTALLERS and container.security_context.privileged
        for container in (*pod.spec.init_containers, *pod.spec.containers)
    )


def _driver(view: NodeObjects, around: RolloutContext, build: DriverSpec) -> _DesiredPod:
    pod, host = view.driver, view.gpu_node.status.host
    progress = pod.progress() if pod and pod.build == build else Progress()
    try:
        images = _images(view, around, build, view.gpu_node.status)
    except NoDriverImage as error:
        return _DesiredPod(None, progress if progress.ready else _unfit(error))
    mounts = subscription.mounts(build, host, view.node)
    manifest = pods.driver_pod(view.node.metadata, build, images, mounts)
    if progress.reason == NO_IMAGE and pod and not pod.stands_for(manifest):
        progress = Progress()  # Its successor tries another image.
    elif progress.reason == CRASHED and (missing := subscription.missing(build, host)):
        progress = Progress(reason=NO_SUBSCRIPTION, trouble=f"{missing} {progress.trouble}")
    return _DesiredPod(manifest, _naming_both_tags(progress, view, build, host))


def _check(
    view: NodeObjects, around: RolloutContext, build: DriverSpec, status: GpuNodeStatus
) -> _DesiredPod:
    # NVIDIA's image would fail after the old driver has gone. Another may bring its own packages.
    if not build.image and (missing := subscription.missing(build, status.host)):
        return _DesiredPod(None, Progress(reason=NO_SUBSCRIPTION, trouble=missing))
    try:
        manifest = pods.check_pod(view.node.metadata, build, _images(view, around, build, status))
    except NoDriverImage as error:
        return _DesiredPod(None, _unfit(error))
    pod = view.check
    progress = pod.progress() if pod and pod.stands_for(manifest) else Progress()
    return _DesiredPod(manifest, _naming_both_tags(progress, view, build, status.host))


def _naming_both_tags(
    progress: Progress, view: NodeObjects, build: DriverSpec, host: HostStatus
) -> Progress:
    tried = view.unpulled.intersection(references(build, host))
    if progress.reason == NO_IMAGE and tried:
        return replace(progress, trouble=f"{progress.trouble} Nor can it pull {min(tried)}.")
    return progress


def _images(
    view: NodeObjects, around: RolloutContext, build: DriverSpec, status: GpuNodeStatus
) -> Images:
    secrets = around.policy.spec.driver.image_pull_secrets
    return images_for(build, status, around.toolkits, secrets, view.unpulled)


def _unfit(error: NoDriverImage) -> Progress:
    return Progress(reason=NO_IMAGE, trouble=str(error))


def _must_go(pod: DriverPod, wish: _DesiredPod | None, runs: DriverSpec | None) -> bool:
    if wish is None or pod.status.phase == "Failed":
        return True
    if pod.drives and (pod.build != runs or pod.status.phase == "Succeeded"):
        return True
    # A pod that serves stays, whatever a new one would look like. One that does not may be for
    # the kernel from before a reboot, or lack a pull secret.
    return not pod.serves and wish.manifest is not None and not pod.stands_for(wish.manifest)


def _next_kernel(
    view: NodeObjects, around: RolloutContext, build: DriverSpec
) -> tuple[_DesiredPod | None, Condition]:
    asked, status = view.node.metadata.annotations[ASK_KERNEL], view.gpu_node.status
    if not _KERNEL.fullmatch(asked):
        message = f"Set {ASK_KERNEL} to a kernel release, or on OpenShift to an RHCOS version."
        return None, condition(NEXT_KERNEL, False, "NotAKernel", message)
    if not (build.precompiled or needs_toolkit(status.host)):
        message = f"The node compiles {build} at boot, so only a trial shows if {asked} suits it."
        return None, _unknown("CompiledAtBoot", message)
    host = replace(status.host, kernel=asked, ostree_version=asked)
    wish = _check(view, around, build, replace(status, host=host))
    if wish.progress.ready:
        message = f"The node holds the images of {build} for {asked}."
        return wish, condition(NEXT_KERNEL, True, "ImageAvailable", message)
    if wish.progress.trouble:
        return wish, condition(NEXT_KERNEL, False, NO_IMAGE, wish.progress.trouble)
    return wish, _unknown("Checking", f"Pulling the images of {build} for {asked}.")


def _unknown(reason: str, message: str) -> Condition:
    return Condition(type=NEXT_KERNEL, status="Unknown", reason=reason, message=message)
