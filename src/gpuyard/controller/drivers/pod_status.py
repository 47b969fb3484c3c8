"""What the state of our pods says about a driver."""

from typing import Any

import msgspec

from gpuyard.api.driver import DRIVER, DriverSpec
from gpuyard.controller.drivers import pods
from gpuyard.kube.pod_detail import ContainerStatus, PodDetail
from gpuyard.planner.driver_upgrade import CRASHED, HOST_DRIVER, NO_IMAGE, NOUVEAU, Progress

_PULL_FAILURES = ("ErrImagePull", "ImagePullBackOff", "InvalidImageName")
_LONGEST_QUOTE = 300


class DriverPod(PodDetail, frozen=True):
    """A driver pod or a check pod."""

    @property
    def build(self) -> DriverSpec | None:
        try:
            return msgspec.json.decode(
                self.metadata.annotations.get(pods.BUILD, ""), type=DriverSpec
            )
        except ValueError:
            return None

    @property
    def drives(self) -> bool:
        return self.metadata.labels.get("app.kubernetes.io/name") == DRIVER

    @property
    def serves(self) -> bool:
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
        return self.metadata.annotations.get(pods.DRIVER_IMAGE, "") if failing else ""

    def stands_for(self, manifest: dict[str, Any]) -> bool:
        """Whether it has that pod's driver and images. The rest of a template is no matter."""
        ours, theirs = self.metadata.annotations, manifest["metadata"]["annotations"]
        return all(ours.get(key) == theirs[key] for key in (pods.BUILD, pods.IMAGES))

    def progress(self) -> Progress:
        if self.metadata.deletion_timestamp:
            return Progress()
        if self.serves or (self.status.phase == "Succeeded" and not self.drives):
            return Progress(ready=True)
        containers = self.all_container_statuses
        return next(filter(None, map(self._trouble, containers)), Progress())

    def _trouble(self, container: ContainerStatus) -> Progress | None:
        if container.waiting.reason in _PULL_FAILURES:
            return Progress(
                reason=NO_IMAGE,
                trouble=f"The node cannot pull {container.image}. Check that it exists, and "
                f"driver.imagePullSecrets; `{self._kubectl('describe pod')}` has the details.",
            )
        ended = container.last_exit
        if ended.exit_code == pods.HOST_DRIVER_STATUS:
            return Progress(reason=HOST_DRIVER, trouble="The host has loaded a driver.")
        words = " ".join(ended.message.split())[-_LONGEST_QUOTE:].rstrip(".")
        if ended.exit_code == pods.NOUVEAU_STATUS:
            return Progress(
                reason=NOUVEAU,
                trouble=f'nouveau could not be unloaded: "{words}". '
                "Run `gpuyard host prepare` on the node, and reboot.",
            )
        if ended.exit_code and "Unknown" not in ended.reason:  # That is a reboot.
            return Progress(
                reason=CRASHED,
                trouble=f'Its image ended with status {ended.exit_code}: "{words}". '
                f"See `{self._kubectl('logs')} -c {container.name}`.",
            )
        return None

    def _kubectl(self, verb: str) -> str:
        return f"kubectl -n {self.metadata.namespace} {verb} {self.metadata.name}"
