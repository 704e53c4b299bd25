"""Ending the process even if a plugin has left a thread running."""

import os
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager

_PATIENCE_SECONDS = 2.0


@contextmanager
def despite_stray_threads() -> Iterator[None]:
    """Python waits for ever for such a thread, so a stopped scheduler would not be restarted."""
    code = 1
    try:
        yield
        code = 0
    except SystemExit as exit_:
        code = exit_.code if isinstance(exit_.code, int) else int(exit_.code is not None)
        raise
    finally:
        if _strays():
            timer = threading.Timer(_PATIENCE_SECONDS, _leave, [code])
            timer.daemon = True
            timer.start()


def _strays() -> list[str]:
    main = threading.main_thread()
    return [each.name for each in threading.enumerate() if not each.daemon and each is not main]


def _leave(code: int) -> None:
    if names := _strays():
        try:
            print(f"moorage: not waiting for the thread {', '.join(names)}", file=sys.stderr)
            sys.stdout.flush()
        finally:
            os._exit(code)
