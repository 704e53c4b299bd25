"""The plugin classes that a configuration may name."""

import copy
from collections.abc import Callable, Sequence
from pathlib import Path

from moorage.framework.loading import is_guest, load_file, load_installed
from moorage.framework.pod_plugin import PodPlugin
from moorage.framework.settings import ProfileSettings
from moorage.objects.errors import InputError
from moorage.objects.pod import Pod


class OptIn(PodPlugin):
    """A built-in plugin that is off unless a profile enables it."""


class GuestHost(PodPlugin):
    """A built-in plugin that runs WebAssembly guests. Each guest gets a subclass."""

    rejected_by_others: Callable[[Pod], dict[str, bool]]
    """Set by its profile: the nodes that other filters rule out, and if evictions could help."""

    @classmethod
    def hosting(cls, name: str, url: str, *, binds: bool) -> type[PodPlugin]:
        """A plugin called `name`, with the hooks that the guest exports. Raises InputError.

        Without `binds`, its `bind` is left out: many guests have one that only says Success.
        """
        raise NotImplementedError


class Registry:
    """`built_in` is on unless disabled or `OptIn`. `files` and `classes` are on after it."""

    def __init__(
        self,
        built_in: Sequence[type[PodPlugin]],
        files: Sequence[Path] = (),
        classes: Sequence[type[PodPlugin]] = (),
    ) -> None:
        self._ours = tuple(built_in)
        self._host = next((each for each in built_in if issubclass(each, GuestHost)), None)
        self._by_name = {each.name: each for each in built_in if each is not self._host}
        self.built_in = [each for each in self._by_name.values() if not issubclass(each, OptIn)]
        self.added = [each for path in files for each in self._load(path)] + [*classes]
        for each in self.added:
            if self._by_name.setdefault(each.name, each) is not each:
                raise InputError(f"two plugins are called {each.name}; give yours another `name`")

    def _load(self, path: Path) -> list[type[PodPlugin]]:
        if is_guest(path):
            return [self._guest(path.stem, path.absolute().as_uri(), binds=False)]
        return load_file(path, PodPlugin)

    def _guest(self, name: str, url: object, binds: bool) -> type[PodPlugin]:
        if self._host is None or not isinstance(url, str):
            raise InputError(f"plugin {name}: cannot run {url!r} as a WebAssembly guest")
        return self._host.hosting(name, url, binds=binds)

    def for_profile(self, profile: ProfileSettings) -> "Registry":
        """With a plugin for each `pluginConfig` entry of this profile that has a `guestURL`."""
        guests = {
            each.name: self._guest(each.name, each.args["guestURL"], binds=True)
            for each in profile.plugin_config
            if "guestURL" in each.args and each.name not in self._by_name
        }
        extended = copy.copy(self)
        extended._by_name = self._by_name | guests
        return extended

    def find(self, name: str) -> type[PodPlugin] | None:
        if name not in self._by_name and (installed := load_installed(name, PodPlugin)):
            self._by_name[name] = installed
        return self._by_name.get(name)

    def trusts(self, kind: type[PodPlugin]) -> bool:
        """Whether the class is ours, so that its hooks need no guard. A host guards its guest."""
        return kind in self._ours or issubclass(kind, GuestHost)

    @property
    def names(self) -> list[str]:
        return list(self._by_name)
