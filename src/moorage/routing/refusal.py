"""Why a request gets no endpoint."""

import msgspec

SATURATED = "rejected-saturated"
TTL_EXPIRED = "rejected-ttl-expired"
EVICTED = "evicted"
NO_ENDPOINTS = "rejected-no-endpoints"
SHUTTING_DOWN = "rejected-shutting-down"
REASON_HEADER = "x-llm-d-request-dropped-reason"

# The endpoint picker's code, and OpenAI's type, for each status.
_NAMES = {
    401: ("Unauthorized", "authentication_error"),
    403: ("Forbidden", "permission_error"),
    404: ("NotFound", "invalid_request_error"),
    408: ("RequestTimeout", "timeout_error"),
    412: ("PreconditionFailed", "invalid_request_error"),
    413: ("PayloadTooLarge", "invalid_request_error"),
    429: ("ResourceExhausted", "rate_limit_error"),
    431: ("HeadersTooLarge", "invalid_request_error"),
    500: ("Internal", "server_error"),
    502: ("BadGateway", "server_error"),
    503: ("ServiceUnavailable", "server_error"),
    504: ("GatewayTimeout", "timeout_error"),
}


class Refusal(Exception):
    """An answer that the router gives itself, in place of a model server's."""

    def __init__(self, status: int, message: str, reason: str = "") -> None:
        super().__init__(message)
        self.status = status
        self.message = message
        self.reason = reason
        self.code, self._type = _NAMES.get(status, ("BadRequest", "invalid_request_error"))

    def bare(self) -> "Refusal":
        """A copy to keep: the frames in a traceback hold the request, in a cycle."""
        return Refusal(self.status, self.message, self.reason)

    def as_text(self) -> bytes:
        """The body that the endpoint picker sends."""
        return f"inference error: {self.code} - {self.message}".encode(errors="replace")

    def as_json(self) -> bytes:
        """The body that OpenAI's clients understand."""
        message = self.message.encode(errors="replace").decode()
        code = self.reason or self.code
        return msgspec.json.encode(
            {"error": {"message": message, "type": self._type, "param": None, "code": code}}
        )
