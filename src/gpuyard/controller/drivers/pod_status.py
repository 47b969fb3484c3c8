"""Reads a driver's progress, and any problem, from the status of its pod."""

from typing import Any

import msgspec

from gpuyard.api.driver import DRIVER, DriverSpec
from gpuyard.controller.drivers import pods
from gpuyard.kube.pod_detail import ContainerStatus, PodDetail
from gpuyard.planner.driver_upgrade import CRASHED, HOST_DRIVER, NO_IMAGE, NOUVEAU, PodProgress

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")
_LONGEST_QUOTE = 300


class DriverPod(PodDetail, frozen=True):
    """A pod that runs the driver image, or a check pod that only pulls it."""

    @property
    def driver_spec(self) -> DriverSpec | None:
        try:
            return msgspec.json.decode(
                self.metadata.annotations.get(pods.DRIVER_SPEC_ANNOTATION, ""), type=DriverSpec
            )
        except ValueError:
            return None

    @property
    def is_driver(self) -> bool:
        return self.metadata.labels.get("app.kubernetes.io/name") == DRIVER

    @property
    def is_serving(self) -> bool:
        return any(c.name == pods.CONTAINER and c.ready for c in self.status.container_statuses)

    @property
    def unpulled_image(self) -> str:
        """The reference of the driver image, while the node fails to pull it."""
        containers = self.all_container_statuses
        failing = any(
            each.waiting.reason in _PULL_FAILURES
            for each in containers
            if each.name in (pods.GUARD, pods.CONTAINER, "driver")
        )
        return self.metadata.annotations.get(pods.DRIVER_IMAGE_ANNOTATION, "") if failing else ""

    def matches(self, manifest: dict[str, Any]) -> bool:
        """Whether the pod has the manifest's driver and images. Other differences are ignored."""
        ours, theirs = self.metadata.annotations, manifest["metadata"]["annotations"]
        return all(
            ours.get(key) == theirs[key]
            for key in (pods.DRIVER_SPEC_ANNOTATION, pods.IMAGES_ANNOTATION)
        )

    def progress(self) -> PodProgress:
        if self.metadata.deletion_timestamp:
            return PodProgress()
        if self.is_serving or (self.status.phase == "Succeeded" and not self.is_driver):
            return PodProgress(ready=True)
        containers = self.all_container_statuses
        return next(filter(None, map(self._container_problem, containers)), PodProgress())

    def _container_problem(self, container: ContainerStatus) -> PodProgress | None:
        if container.waiting.reason in _PULL_FAILURES:
            return PodProgress(
                reason=NO_IMAGE,
                problem=f"The node cannot pull {container.image}. Check that it exists, and "
                f"driver.imagePullSecrets; `{self._kubectl('describe pod')}` has the details.",
            )
        ended = container.last_exit
        if ended.exit_code == pods.HOST_DRIVER_STATUS:
            return PodProgress(reason=HOST_DRIVER, problem="The host has loaded a driver.")
        log_tail = " ".join(ended.message.split())[-_LONGEST_QUOTE:].rstrip(".")
        if ended.exit_code == pods.NOUVEAU_STATUS:
            return PodProgress(
                reason=NOUVEAU,
                problem=f'nouveau could not be unloaded: "{log_tail}". '
                "Run `gpuyard host prepare` on the node, and reboot.",
            )
        if ended.exit_code and "Unknown" not in ended.reason:  # Unknown means a reboot.
            return PodProgress(
                reason=CRASHED,
                problem=f'The driver image exited with status {ended.exit_code}: "{log_tail}". '
                f"See `{self._kubectl('logs')} -c {container.name}`.",
            )
        return None

    def _kubectl(self, verb: str) -> str:
        return f"kubectl -n {self.metadata.namespace} {verb} {self.metadata.name}"
