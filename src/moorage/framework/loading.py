"""Finding plugin classes in a user's file or in an installed package."""

import inspect
import itertools
import sys
from pathlib import Path
from types import ModuleType
from typing import TypeVar

from moorage.framework.plugin import Plugin, describe
from moorage.objects.documents import decode_text, read_file
from moorage.objects.errors import InputError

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
    return [each for each in plugins if issubclass(each, base)]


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
