"""The plugins of one configuration: constructing them, and resolving references between them."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from difflib import get_close_matches
from fnmatch import fnmatchcase
from typing import Any, TypeVar

from moorage.framework.loading import load_installed
from moorage.framework.plugin import construct
from moorage.objects.errors import InputError
from moorage.routing.config import PluginSpec
from moorage.routing.hooks import Hook
from moorage.routing.plugin import RequestPlugin
from moorage.routing.plugins import BUILT_IN, UNSUPPORTED
from moorage.routing.plugins.base import BuiltIn
from moorage.routing.plugins.prefix import PrefixCacheScorer
from moorage.routing.tally import Tally

T = TypeVar("T")
_MAX_PLUGINS = 500


class Roster:
    """Gathers problems instead of stopping at the first; `check` raises them."""

    def __init__(
        self,
        specs: Sequence[PluginSpec],
        classes: Sequence[type[RequestPlugin]],
        source: str,
        tally: Tally,
    ) -> None:
        self.plugins: dict[str, RequestPlugin] = {}
        self.warnings: list[str] = []
        self._types: dict[str, str] = {}
        self._problems: list[str] = []
        self._source = source
        self._tally = tally
        if len(specs) > _MAX_PLUGINS:
            raise InputError(f"{source}: more than {_MAX_PLUGINS} plugins, which is the limit")
        own = {kind.name: kind for kind in classes}
        for spec in specs:
            with self.noting(""):
                kind = own.get(spec.type) or _find_type(spec.type, list(own))
                self._declare(kind, spec.name or spec.type, spec.parameters)
        self.declared = list(self.plugins.values())
        self.extras: list[RequestPlugin] = []
        """Those from `--plugin` that the configuration does not mention."""
        mentioned = {spec.type for spec in specs}
        for kind in classes:
            if kind.name not in mentioned:
                with self.noting(""):
                    self.extras.append(self._declare(kind, kind.name, {}))
        self.check()
        # This scorer may hold the parameters of the index that others would otherwise imply.
        for plugin in sorted(self.declared, key=lambda p: not isinstance(p, PrefixCacheScorer)):
            if isinstance(plugin, BuiltIn):
                with self.noting(f"plugin {plugin.name}"):
                    plugin.link(self)
        self.check()

    @contextmanager
    def noting(self, where: str) -> Iterator[None]:
        try:
            yield
        except InputError as error:
            prefix = f"{self._source}: {where}: " if where else f"{self._source}: "
            self._problems += [prefix + problem for problem in error.problems]

    def check(self) -> None:
        if self._problems:
            raise InputError(*self._problems)

    def named(self, name: str, kind: type[T], role: str) -> T:
        plugin = self.plugins.get(name)
        if plugin is None:
            hint = _suggestion(name, list(self.plugins)) or "; declare it under `plugins`"
            raise InputError(f"no plugin is named {name!r}{hint}")
        if not isinstance(plugin, kind):
            raise InputError(f"{name!r} is not a {role}")
        return plugin

    def all(self, kind: type[T]) -> list[T]:
        return [plugin for plugin in self.plugins.values() if isinstance(plugin, kind)]

    def add(self, kind: type[T], **args: Any) -> T:
        assert issubclass(kind, BuiltIn)
        name = kind.name if kind.name not in self.plugins else f"implied-{kind.name}"
        plugin: Any = self._declare(kind, name, args)
        plugin.link(self)
        return self.named(name, kind, name)

    def one(self, kind: type[T]) -> T:
        """The first plugin of this class, which is added if there is none."""
        return (self.all(kind) or [self.add(kind)])[0]

    def hook(self, plugin: RequestPlugin, hook: str) -> Hook:
        point = hook.title().replace("_", "")
        durations = self._tally.hooks[point, self._types[plugin.name], plugin.name]
        return Hook(plugin, hook, durations, trusted=isinstance(plugin, BuiltIn))

    def warn(self, message: str) -> None:
        self.warnings.append(f"{self._source}: {message}")

    def _declare(self, kind: type[RequestPlugin], name: str, args: dict[str, Any]) -> RequestPlugin:
        if name in self.plugins:
            raise InputError(f"two plugins are named {name!r}; give one another `name`")
        plugin: RequestPlugin = construct(kind, args)
        plugin.name = name
        self.plugins[name], self._types[name] = plugin, kind.name
        return plugin


def _find_type(name: str, own_types: list[str]) -> type[RequestPlugin]:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if kind := load_installed(name, RequestPlugin):
        return kind
    if any(fnmatchcase(name, pattern) for pattern in UNSUPPORTED):
        raise InputError(f"plugin type {name} is not supported; remove it and what refers to it")
    hint = _suggestion(name, [*BUILT_IN, *own_types]) or "; load your own with --plugin FILE"
    raise InputError(f"unknown plugin type {name!r}{hint}")


def _suggestion(name: str, known: list[str]) -> str:
    close = get_close_matches(name[:100], known, n=1, cutoff=0.75)
    return f"; did you mean {close[0]}?" if close else ""
