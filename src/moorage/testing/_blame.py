"""Pointing at the hook that broke a promise."""

import inspect
from pathlib import Path

from moorage.framework.plugin import Plugin


def broken(plugin: Plugin, hook: str, problem: str) -> AssertionError:
    code = getattr(inspect.unwrap(getattr(plugin, hook)), "__code__", None)
    where = f" ({Path(code.co_filename).name}, line {code.co_firstlineno})" if code else ""
    return AssertionError(f"{plugin.name}.{hook}{where} {problem}")
