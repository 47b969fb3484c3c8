"""What can go wrong between us and the API server."""

import msgspec

from gpuyard.errors import GpuyardError, StaleReadError


class KubeError(GpuyardError):
    """Any trouble with the API server, its answers or the credentials for it."""


class Unreachable(KubeError):
    """No complete answer came. A write may still have taken effect."""


class ApiError(KubeError):
    """The server said no. `status` is the HTTP code, and `reason` the server's word for it."""

    advice = "If this goes on, look at the API server's log."

    def __init__(self, message: str, *, status: int, reason: str = "") -> None:
        super().__init__(message, self.advice)
        self.status = status
        self.reason = reason


class Unauthorized(ApiError):
    advice = "The credentials were refused: log in to the cluster again, or check the context."


class Forbidden(ApiError):
    advice = "Use an account that may do this; `kubectl auth can-i --list` shows what one may do."


class NotFound(ApiError):
    advice = "Check the name, the context, and that `gpuyard install` has been run."


class Conflict(ApiError, StaleReadError):
    advice = "Something else made or changed it first. Try again."


class Gone(ApiError):
    advice = "The server no longer has that version. Try again."


class Invalid(ApiError):
    advice = "Correct what the message names and try again."


class TooManyRequests(ApiError):
    advice = "Try again later."


_BY_STATUS = {
    400: Invalid,
    401: Unauthorized,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    410: Gone,
    422: Invalid,
    429: TooManyRequests,
}


class _Status(msgspec.Struct):
    message: str = ""
    reason: str = ""
    code: int = 0


def refusal(action: str, body: bytes, status: int = 0) -> ApiError:
    """The error for an answer that holds a Status or, from a proxy on the way, anything at all."""
    try:
        said = msgspec.json.decode(body, type=_Status)
    except ValueError:
        said = _Status(message=" ".join(body[:200].decode(errors="replace").split()))
    status = status or said.code
    return _BY_STATUS.get(status, ApiError)(
        f"Cannot {action}: {said.message.rstrip('. ') or 'no reason given'} (HTTP {status}).",
        status=status,
        reason=said.reason,
    )
