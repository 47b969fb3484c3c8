"""What Azure's errors mean."""

import re
from collections.abc import Iterator, Mapping
from typing import Any

from gpuyard.clouds.provider import Cause, CloudError, Failure

# The first that occurs wins. AKS wraps Compute's codes in its own, at times only in the text.
_CODES = {
    Cause.QUOTA: r"InsufficientVCPUQuota|QuotaExceeded|exceeding approved .{0,80}quota",
    Cause.STOCK_OUT: r"AllocationFailed|Overconstrained\w*AllocationRequest|SkuNotAvailable",
    Cause.DENIED: r"AuthorizationFailed|AuthenticationToken|RequestDisallowedByPolicy",
    # A new role takes a while to reach every region.
    Cause.BUSY: r"Throttled|TooManyRequests|RoleDefinitionDoesNotExist|operation.{0,80}in progress",
}
_STATUSES = {
    401: Cause.DENIED,
    403: Cause.DENIED,
    **dict.fromkeys((408, 409, 412, 429, 500, 502, 503, 504), Cause.BUSY),
}
# Conflicts that waiting does not end.
_LASTING = r"ScopeLocked|ReadOnlyDisabledSubscription|RoleAssignmentExists|WithSameNameExists"
_NEXT_STEPS = {
    Cause.QUOTA: "Ask for more vCPUs under Quotas in the Azure portal.",
    Cause.STOCK_OUT: "Try later, or add a pool of another size or zone.",
    Cause.DENIED: "docs/aks.md lists the rights. A new role can take ten minutes to work.",
    Cause.BUSY: "Try again in a while.",
    Cause.OTHER: "",
}
_SECRET = re.compile(r"(?i:bearer) \S+|eyJ[\w.-]{10,}|\b(?:sig|client_secret|access_token)=[^&\s]+")
_LONGEST = 600


def refusal(action: str, status: int, body: object) -> CloudError:
    """For an answer of that status, whose JSON is `body`."""
    found = failure(body, f"HTTP {status}")
    cause = found.cause
    if cause is Cause.OTHER and not re.search(_LASTING, found.message):
        cause = _STATUSES.get(status, Cause.OTHER)
    return error(action, Failure(cause, found.message))


def error(action: str, found: Failure) -> CloudError:
    message = f"Cannot {action}: {found.message.rstrip('.')}."
    return CloudError(found.cause, message, _NEXT_STEPS[found.cause])


def failure(body: object, otherwise: str) -> Failure:
    """The most telling of the errors nested in `body`."""
    innermost_first = [
        _SECRET.sub("(hidden)", " ".join(text.split())) for text in reversed([*_texts(body)])
    ]
    for cause, pattern in _CODES.items():
        for text in innermost_first:
            if re.search(pattern, text):
                return Failure(cause, text[:_LONGEST])
    return Failure(Cause.OTHER, next(iter(innermost_first), otherwise)[:_LONGEST])


def _texts(body: Any, depth: int = 8) -> Iterator[str]:
    if not isinstance(body, Mapping) or not depth:
        return
    if parts := [str(body[key]) for key in ("code", "subcode", "message") if body.get(key)]:
        yield ": ".join(parts)
    details = body.get("details")
    for inner in (body.get("error"), *(details if isinstance(details, list) else ())):
        yield from _texts(inner, depth - 1)
