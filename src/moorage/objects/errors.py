"""Errors that are shown to a person as one message, without a traceback."""

from collections.abc import Iterator
from contextlib import contextmanager


class MoorageError(Exception):
    """Something failed for a reason that the message explains. Commands exit with 1."""


class InputError(MoorageError):
    """A file or flag is wrong. Commands exit with 2.

    Each problem names the file, the object, the field and the fix, as far as they are known.
    """

    def __init__(self, *problems: str) -> None:
        super().__init__("\n".join(problems))
        self.problems = list(problems)


@contextmanager
def located(where: object) -> Iterator[None]:
    """Put `where`, such as a file, before each problem of an InputError."""
    try:
        yield
    except InputError as error:
        raise InputError(*(f"{where}: {each}" for each in error.problems)) from None


def printable(text: str) -> str:
    """Text from a file, fit to stand in a message."""
    text = text if len(text) <= 80 else f"{text[:77]}..."
    return text if text.isprintable() else repr(text)


def sendable(message: str) -> str:
    """A message may quote JSON from an annotation, which can spell half a surrogate pair."""
    return message.encode(errors="backslashreplace").decode()
