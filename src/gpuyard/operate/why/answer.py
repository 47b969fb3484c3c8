"""What `why` says."""

from msgspec import Struct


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
