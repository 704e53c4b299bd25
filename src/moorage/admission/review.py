"""AdmissionReview v1, as the API server sends it and expects it back."""

from collections.abc import Sequence
from typing import Any, NamedTuple

import msgspec

from moorage.objects.meta import Part

Operation = dict[str, Any]
"""One step of a JSON patch."""

_NULL = msgspec.Raw(b"null")


class Kind(Part, frozen=True):
    group: str = ""
    kind: str = ""


class UserInfo(Part, frozen=True):
    username: str = ""
    groups: tuple[str, ...] = ()


class Request(Part, frozen=True):
    uid: str
    kind: Kind = Kind()
    operation: str = ""
    name: str = ""
    namespace: str = ""
    user_info: UserInfo = UserInfo()
    object: msgspec.Raw = _NULL
    old_object: msgspec.Raw = _NULL

    @property
    def subject(self) -> str:
        return f"{self.operation} of {self.kind.kind} {self.namespace}/{self.name}"


class _Review(Part, frozen=True):
    request: Request


class Verdict(NamedTuple):
    refusal: str = ""
    """Empty if the request is allowed."""
    patch: Sequence[Operation] = ()
    warnings: Sequence[str] = ()


def read_request(body: bytes) -> Request:
    return msgspec.json.decode(body, type=_Review).request


def _sendable(text: str) -> str:
    """A message may quote a document, which can spell half a surrogate pair."""
    return text.encode(errors="backslashreplace").decode()


def write_response(request: Request, verdict: Verdict) -> bytes:
    response: dict[str, Any] = {"uid": request.uid, "allowed": not verdict.refusal}
    if verdict.refusal:
        response["status"] = {
            "code": 403,
            "reason": "Forbidden",
            "message": _sendable(verdict.refusal),
        }
    elif verdict.patch:
        response |= {"patchType": "JSONPatch", "patch": msgspec.json.encode(verdict.patch)}
    if verdict.warnings:
        response["warnings"] = list(map(_sendable, verdict.warnings))
    review = {"apiVersion": "admission.k8s.io/v1", "kind": "AdmissionReview", "response": response}
    return msgspec.json.encode(review)
