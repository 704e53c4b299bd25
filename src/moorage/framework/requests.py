"""Reading and changing single objects through `cluster.api`."""

from typing import Any, TypeVar

import msgspec

from moorage.framework.view import Api
from moorage.objects.errors import MoorageError
from moorage.objects.meta import Object
from moorage.objects.paths import object_path

K = TypeVar("K", bound=Object)

NOT_FOUND = 404
CONFLICT = 409


class Outdated(MoorageError):
    """An object is no longer what a decision rested on."""


def status_code(error: Exception) -> int:
    """The HTTP status of a failed request, or 0 if no answer came."""
    return int(getattr(error, "code", 0))


async def read(api: Api, obj: K) -> K:
    """The object as the server holds it now. If `obj` has a UID, a namesake will not do."""
    found = msgspec.convert(await api.request("GET", object_path(obj)), type(obj))
    if obj.uid not in ("", found.uid):
        raise Outdated(f'{obj.KIND.lower()} "{obj.name}" was deleted and created again')
    return found


async def read_if_there(api: Api, obj: K) -> K | None:
    try:
        return await read(api, obj)
    except Exception as error:
        if status_code(error) == NOT_FOUND or isinstance(error, Outdated):
            return None
        raise


async def patch(api: Api, obj: K, **parts: dict[str, Any]) -> K:
    """Merge `parts` into this version of the object. If it has changed since, that is a CONFLICT.

    A `status` must come alone. Lists that Kubernetes merges by key are merged, not replaced.
    """
    version = {"resourceVersion": obj.metadata.resource_version}
    body = parts | {"metadata": parts.get("metadata", {}) | version}
    path = object_path(obj) + ("/status" if "status" in parts else "")
    how = "application/strategic-merge-patch+json"
    return msgspec.convert(await api.request("PATCH", path, body, content_type=how), type(obj))
