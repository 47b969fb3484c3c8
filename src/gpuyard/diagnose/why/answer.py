"""The result of `gpuyard why`, and helpers that quote Kubernetes in it."""

from msgspec import Struct

from gpuyard.kube.objects import Pod


class Answer(Struct, frozen=True):
    """What is wrong with a pod, and what to do about it."""

    # One CamelCase word, for programs.
    reason: str
    cause: str
    # Empty if nothing is wrong.
    fix: str = ""

    @property
    def ok(self) -> bool:
        return not self.fix


def sentence(text: str) -> str:
    """Another program's message, on one line and with one full stop."""
    return f"{' '.join(text.split()).rstrip('.')}." if text.strip() else ""


def quote_scheduler(pod: Pod) -> str:
    """A sentence with the scheduler's message about the pod, less its remarks on preemption."""
    message = next((c.message for c in pod.status.conditions if c.type == "PodScheduled"), "")
    message = message.partition(" preemption:")[0].partition(" no new claims")[0]
    if not message:
        return "The scheduler has said nothing yet."
    return f"The scheduler says: {sentence(message)}"


def see_describe(pod: Pod) -> str:
    """A fix that points to `kubectl describe`."""
    return f"See `kubectl describe pod -n {pod.metadata.namespace} {pod.metadata.name}`."
