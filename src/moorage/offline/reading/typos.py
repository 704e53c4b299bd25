"""Notices misspelt and misplaced fields in hand-written manifests.

Most fields are skipped unread, so an unknown one is no error. But `nodeselector`, or `tolerations`
inside a container, would quietly change a plan, and kubectl would refuse the file.
"""

from collections.abc import Iterator
from difflib import get_close_matches
from functools import cache, lru_cache
from typing import Any

from msgspec import inspect

_POD_SPEC_FIELDS = ("affinity", "nodeSelector", "tolerations", "topologySpreadConstraints")
_HOMES = dict.fromkeys(_POD_SPEC_FIELDS, "the pod's spec") | {
    "requests": "resources",
    "limits": "resources",
}
_type_info = cache(inspect.type_info)


def find_typos(manifest: Any, kind: type) -> Iterator[str]:
    return _walk(manifest, _type_info(kind), "")


def _walk(value: Any, info: inspect.Type, path: str) -> Iterator[str]:
    if isinstance(info, inspect.UnionType):
        for each in info.types:
            yield from _walk(value, each, path)
    elif isinstance(info, inspect.VarTupleType) and isinstance(value, list):
        for index, item in enumerate(value):
            yield from _walk(item, info.item_type, f"{path}[{index}]")
    elif isinstance(info, inspect.StructType) and isinstance(value, dict):
        fields = {field.encode_name: field.type for field in info.fields}
        for key, each in value.items():
            field = f"{path}.{key}".removeprefix(".")
            if key in fields:
                if key != "status":
                    yield from _walk(each, fields[key], field)
            elif key in _HOMES:
                yield f"{field} is ignored there; it belongs in {_HOMES[key]}"
            elif (meant := _meant(key, tuple(fields))) and meant not in value:
                yield f"{field} is ignored; did you mean {meant}?"


@lru_cache(maxsize=4096)
def _meant(key: str, fields: tuple[str, ...]) -> str:
    by_lower_case = {field.lower(): field for field in fields}
    close = get_close_matches(key.lower()[:100], by_lower_case, n=1, cutoff=0.88)
    return by_lower_case[close[0]] if close else ""
