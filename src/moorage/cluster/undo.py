"""Trying changes on the real state, and taking them back."""

from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any


class Trial:
    """Everything changed inside the trial is undone at its end, unless it is kept."""

    __slots__ = ("kept",)

    def __init__(self) -> None:
        self.kept = False

    def keep(self) -> None:
        self.kept = True


class UndoLog:
    def __init__(self) -> None:
        self._inverses: list[tuple[Callable[..., object], tuple[Any, ...]]] = []
        self.recording = False

    def record(self, inverse: Callable[..., object], *args: Any) -> None:
        if self.recording:
            self._inverses.append((inverse, args))

    @contextmanager
    def trial(self) -> Iterator[Trial]:
        """Trials nest: what an inner one keeps is still undone with the outer one."""
        trial, mark, nested = Trial(), len(self._inverses), self.recording
        self.recording = True
        try:
            yield trial
        except BaseException:
            trial.kept = False
            raise
        finally:
            self.recording = False
            while not trial.kept and len(self._inverses) > mark:
                inverse, args = self._inverses.pop()
                inverse(*args)
            self.recording = nested
            if not nested:
                self._inverses.clear()
