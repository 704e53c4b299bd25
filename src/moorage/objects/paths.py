"""Where the API server keeps things."""

from urllib.parse import quote

from moorage.objects.meta import Object


def group_path(api_version: str) -> str:
    return f"/apis/{api_version}" if "/" in api_version else f"/api/{api_version}"


def path_of(
    kind: type[Object],
    namespace: str = "",
    name: str = "",
    subresource: str = "",
    version: str = "",
) -> str:
    path = group_path(version or kind.API_VERSION)
    if namespace and kind.NAMESPACED:
        path += f"/namespaces/{quote(namespace, safe='')}"
    return "/".join(filter(None, (path, kind.PLURAL, quote(name, safe=":"), subresource)))


def object_path(obj: Object) -> str:
    return path_of(type(obj), obj.namespace, obj.name)
