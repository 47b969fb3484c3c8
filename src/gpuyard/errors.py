"""The errors that people are meant to read."""

import sys


class GpuyardError(Exception):
    """A failure with a known cause. Commands print it without a traceback and exit with 1.

    `message` names the object and the cause, and `next_step` says what to do about it.
    """

    def __init__(self, message: str, next_step: str = "") -> None:
        super().__init__(message, next_step)
        self.message = message
        self.next_step = next_step

    def __str__(self) -> str:
        return f"{self.message} {self.next_step}".rstrip()


class UsageError(GpuyardError):
    """An argument that makes no sense. Commands exit with 2."""


class StaleReadError(GpuyardError):
    """A write was refused because the object had changed since it was read."""


def require_linux(what: str) -> None:
    if sys.platform != "linux":
        raise UsageError(f"{what} needs Linux.", "Run it on the node, or in a Linux VM.")
