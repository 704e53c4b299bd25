"""What can go wrong between us and the API server."""

from typing import Any

import msgspec

from moorage.objects.errors import MoorageError


class KubeError(MoorageError):
    """A request did not succeed."""

    code = 0
    """The HTTP status, if an answer came."""


class CredentialError(KubeError):
    """No credentials could be had, so nothing was sent."""


class NotSent(KubeError):
    """The request cannot be written as JSON, or is no longer wanted. Repeating it is no use."""


class Unreadable(KubeError):
    """The object came, and cannot be decoded. `remains` has the fields that can."""

    def __init__(self, message: str, remains: Any) -> None:
        super().__init__(message)
        self.remains = remains


class TransportError(KubeError):
    """No usable answer came. A write may have been applied, or may yet be."""


class Unreachable(TransportError):
    """No connection could be made, so nothing was sent."""


class TimedOut(TransportError):
    """The connection stayed open, and the answer did not end in time."""


class ApiError(KubeError):
    """The server, or a proxy in front of it, answered with an error."""

    def __init__(self, code: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.code = code
        self.reason = reason


class Unauthorized(ApiError):
    """401."""


class Forbidden(ApiError):
    """403."""


class NotFound(ApiError):
    """404: no such object, or no such resource."""


class Conflict(ApiError):
    """409: it already exists, or a precondition failed."""


class Gone(ApiError):
    """410: the version or continue token is too old."""


class Invalid(ApiError):
    """422, which a patch also gets if it names the wrong UID."""


class TooManyRequests(ApiError):
    """429, with no Retry-After, or still after the retries."""


_BY_CODE = {
    401: Unauthorized,
    403: Forbidden,
    404: NotFound,
    409: Conflict,
    410: Gone,
    422: Invalid,
    429: TooManyRequests,
}


class _Status(msgspec.Struct):
    code: int = 0
    reason: str = ""
    message: str = ""


def api_error(code: int, body: Any) -> ApiError:
    """The error for a response whose body is a Status, or whatever a proxy sent in its place."""
    try:
        status = msgspec.json.decode(body, type=_Status)
    except (msgspec.DecodeError, UnicodeDecodeError):
        status = _Status()
    code = code or status.code
    text = " ".join(bytes(body)[:200].decode(errors="replace").split())
    message = status.message or f"HTTP {code} {text}".rstrip()
    return _BY_CODE.get(code, ApiError)(code, message, status.reason)


def may_pass(error: KubeError) -> bool:
    """Whether the same request could succeed later, with nothing changed on our side."""
    if isinstance(error, ApiError):
        return error.code in (401, 408, 429) or error.code >= 500
    return not isinstance(error, NotSent | Unreadable)


def may_have_applied(error: KubeError) -> bool:
    """Whether the write that raised `error` may have been applied, or may yet be."""
    if isinstance(error, ApiError):
        # Admission comes before storage.
        return error.code == 408 or (
            error.code >= 500 and "failed calling webhook" not in str(error)
        )
    return isinstance(error, TransportError) and not isinstance(error, Unreachable)
