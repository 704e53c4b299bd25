"""Finding plugin classes in a user's file or in an installed package."""

import inspect
import itertools
import logging
import sys
from difflib import get_close_matches
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from moorage.framework.plugin import Plugin, describe
from moorage.objects.documents import read_file
from moorage.objects.errors import InputError
from moorage.objects.text import decode_text

log = logging.getLogger("moorage")

ENTRY_POINT_GROUP = "moorage.plugins"

P = TypeVar("P", bound=Plugin)
_numbers = itertools.count()


def is_guest(path: Path) -> bool:
    """Whether a `--plugin` file is WebAssembly, compiled or as text."""
    return path.suffix.lower() in (".wasm", ".wat")


def load_file(path: Path, base: type[P]) -> list[type[P]]:
    """Run a policy file and return the subclasses of `base` that it defines, in order.

    Abstract classes, and those whose names begin with an underscore, are the author's helpers.
    """
    if is_guest(path):
        raise InputError(f"{path}: WebAssembly guests place pods; this needs a Python file")
    source = decode_text(read_file(path), str(path))
    module = ModuleType(f"moorage_policy_{next(_numbers)}")
    module.__file__ = str(path)
    sys.modules[module.__name__] = module  # dataclasses and pickle look a class's module up
    if (folder := str(path.resolve().parent)) not in sys.path:
        sys.path.append(folder)  # so that it can import its neighbours, as a script can
    try:
        exec(compile(source, path, "exec", dont_inherit=True), module.__dict__)
    except (Exception, SystemExit) as error:
        raise InputError(f"{path}: {describe(error)}") from error
    plugins = dict.fromkeys(
        each
        for each in vars(module).values()
        if inspect.isclass(each)
        and issubclass(each, Plugin)
        and each.__module__ == module.__name__
        and not each.__name__.startswith("_")
        and not inspect.isabstract(each)
    )
    if not plugins:
        raise InputError(
            f"{path}: defines no plugin; subclass moorage.PodPlugin or moorage.RequestPlugin"
        )
    wanted = [each for each in plugins if issubclass(each, base)]
    if not wanted:
        raise InputError(
            f"{path}: defines no {base.__name__}; a PodPlugin is for placing pods, "
            "and a RequestPlugin for routing requests"
        )
    for each in wanted:
        _warn_of_misspelt_hooks(each, base, path, source)
    return wanted


def _warn_of_misspelt_hooks(kind: type[P], base: type[P], path: Path, source: str) -> None:
    """A method that is nearly a hook, and that the file never mentions again."""
    hooks = [name for name in dir(base) if inspect.isfunction(getattr(base, name))]
    for name, member in vars(kind).items():
        if inspect.isfunction(member) and not name.startswith("_") and name not in hooks:
            close = get_close_matches(name.lower(), hooks, 1, 0.8)
            if close and f".{name}" not in source:
                where = (
                    f"{kind.__name__}.{name} ({path.name}, line {member.__code__.co_firstlineno})"
                )
                log.warning("%s is never called; did you mean %s?", where, close[0])


def load_installed(name: str, base: type[P]) -> type[P] | None:
    """The subclass of `base` that an installed package offers under `name`, if any."""
    from importlib.metadata import entry_points

    for entry in entry_points(group=ENTRY_POINT_GROUP, name=name):
        try:
            found = entry.load()
        except Exception as error:
            raise InputError(f"plugin {name} ({entry.value}): {describe(error)}") from error
        if inspect.isclass(found) and issubclass(found, base):
            return found
    return None
