"""Finds the annotations and ConfigMap keys that a user's plugins read.

A plugin declares that it reads annotations, but not which. A key that it reads has to be spelt out
somewhere, though: in its code, in a constant that it imports, or in its arguments.
"""

import sys
from collections.abc import Iterator, Mapping
from types import CodeType, FunctionType
from typing import Any

from moorage.framework.profile import Profiles
from moorage.framework.step import Step
from moorage.plugins import BUILT_IN

_DEEPEST = 12


def mentions(profiles: Profiles) -> tuple[set[str], set[str]]:
    """The strings in the plugins and their arguments, and the attributes that their code uses."""
    roots: list[tuple[Any, str]] = [
        (each.args, "") for profile in profiles.settings.profiles for each in profile.plugin_config
    ]
    for step in (each for each in profiles.steps if not each.trusted):
        module = type(step.plugin).__module__
        defined = [v for name, v in vars(sys.modules[module]).items() if name != "__builtins__"]
        roots.append(([*vars(step.plugin).values(), *defined], module))
    found = [each for root, module in roots for each in _walk(root, module, _DEEPEST, set())]
    strings = {each for each in found if isinstance(each, str)}
    return strings, {name for each in found if isinstance(each, CodeType) for name in each.co_names}


def may_read_annotations(profiles: Profiles) -> list[str]:
    """The user's plugins, guests and extenders, but for those that declare that they do not."""
    built_in = set(BUILT_IN)
    theirs = [step for step in profiles.steps if type(step.plugin) not in built_in]
    return sorted({step.name for step in theirs if _may_read(step)})


def _may_read(step: Step) -> bool:
    reads = step.reads
    if reads is None or reads.kinds or "pods" in reads.node:
        return True
    return any(each.endswith(("annotations", "metadata")) for each in (*reads.pod, *reads.node))


def _walk(value: Any, module: str, depth: int, seen: set[int]) -> Iterator[str | CodeType]:
    """Goes into the functions and classes of `module` alone."""
    if isinstance(value, str | CodeType):
        yield value
    if not depth or id(value) in seen:
        return
    seen.add(id(value))
    for each in _parts(value, module):
        yield from _walk(each, module, depth - 1, seen)


def _parts(value: Any, module: str) -> list[Any]:
    if isinstance(value, CodeType):
        return list(value.co_consts)
    if isinstance(value, Mapping):
        return [each for pair in value.items() for each in pair]
    if isinstance(value, list | tuple | set | frozenset):
        return list(value)
    if isinstance(value, property):
        return [value.fget]
    if getattr(value, "__module__", None) != module:
        return []
    if isinstance(value, type):
        return list(vars(value).values())
    if isinstance(value, FunctionType):
        return [value.__code__, value.__defaults__, value.__kwdefaults__, vars(value)]
    return [getattr(value, "__wrapped__", None)]
