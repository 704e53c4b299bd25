"""The plugin classes that a configuration may name."""

from collections.abc import Sequence
from pathlib import Path

from moorage.framework.loading import load_file, load_installed
from moorage.framework.pod_plugin import PodPlugin
from moorage.objects.errors import InputError


class Registry:
    """`built_in` is on unless disabled. `files` and `classes` are on in every profile, after it."""

    def __init__(
        self,
        built_in: Sequence[type[PodPlugin]],
        files: Sequence[Path] = (),
        classes: Sequence[type[PodPlugin]] = (),
    ) -> None:
        self.built_in = list(built_in)
        self.added = [each for path in files for each in load_file(path, PodPlugin)] + [*classes]
        self._by_name = {each.name: each for each in built_in}
        for each in self.added:
            if self._by_name.setdefault(each.name, each) is not each:
                raise InputError(f"two plugins are called {each.name}; give yours another `name`")

    def find(self, name: str) -> type[PodPlugin] | None:
        if name not in self._by_name and (installed := load_installed(name, PodPlugin)):
            self._by_name[name] = installed
        return self._by_name.get(name)

    @property
    def names(self) -> list[str]:
        return list(self._by_name)
