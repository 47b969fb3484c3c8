"""The errors of the Kubernetes API client."""

import msgspec

from gpuyard.errors import GpuyardError, StaleReadError


class KubeError(GpuyardError):
    """Any failure to reach the API server, to log in to it, or to understand its answer."""


class Unreachable(KubeError):
    """No complete answer came. A write may still have taken effect."""


class ApiError(KubeError):
    """The server refused a request. `status` is the HTTP code, and `reason` is the Status's."""

    advice = "If this goes on, look at the API server's log."

    def __init__(self, message: str, *, status: int, reason: str = "") -> None:
        super().__init__(message, self.advice)
        self.status = status
        self.reason = reason


class Unauthorized(ApiError):
    """HTTP 401: the credentials are missing, wrong or expired."""

    advice = "The credentials were refused: log in to the cluster again, or check the context."


class Forbidden(ApiError):
    """HTTP 403: RBAC or admission control denies the request."""

    advice = "Use an account that may do this; `kubectl auth can-i --list` shows your permissions."


class NotFound(ApiError):
    """HTTP 404: the object, or its whole kind, does not exist."""

    advice = "Check the name, the context, and that `gpuyard install` has been run."


class Conflict(ApiError, StaleReadError):
    """HTTP 409: the object exists already, or has changed since it was read."""

    advice = "Another client created or changed the object first. Try again."


class Gone(ApiError):
    """HTTP 410: the resource version of a list or watch is too old."""

    advice = "The server no longer has that version. Try again."


class Invalid(ApiError):
    """HTTP 400 or 422: the request or the object is malformed."""

    advice = "Correct what the message names and try again."


class TooManyRequests(ApiError):
    """HTTP 429: the server is overloaded, or a disruption budget refuses an eviction."""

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
    """The ApiError for a failed response, whose body is a Status or any text from a proxy."""
    try:
        answer = msgspec.json.decode(body, type=_Status)
    except ValueError:
        answer = _Status(message=" ".join(body[:200].decode(errors="replace").split()))
    status = status or answer.code
    return _BY_STATUS.get(status, ApiError)(
        f"Cannot {action}: {answer.message.rstrip('. ') or 'no reason given'} (HTTP {status}).",
        status=status,
        reason=answer.reason,
    )
