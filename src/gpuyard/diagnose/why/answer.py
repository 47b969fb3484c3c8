"""What `why` says."""

from msgspec import Struct

from gpuyard.kube.pod_detail import PodDetail


class Answer(Struct, frozen=True):
    """`reason` is one CamelCase word, for programs. With nothing wrong there is no `fix`."""

    reason: str
    cause: str
    fix: str = ""

    @property
    def ok(self) -> bool:
        return not self.fix


def sentence(text: str) -> str:
    """Somebody else's message, on one line and with one full stop."""
    return f"{' '.join(text.split()).rstrip('.')}." if text.strip() else ""


def schedulers_word(pod: PodDetail) -> str:
    said = next((c.message for c in pod.status.conditions if c.type == "PodScheduled"), "")
    said = said.partition(" preemption:")[0].partition(" no new claims")[0]
    return (
        f"The scheduler says: {sentence(said)}" if said else "The scheduler has said nothing yet."
    )


def describe(pod: PodDetail) -> str:
    return f"See `kubectl describe pod -n {pod.metadata.namespace} {pod.metadata.name}`."
