"""What pod plugins and request plugins share."""

import traceback
from collections.abc import Awaitable
from pathlib import Path
from typing import Any

from moorage.lifetime import Lifetime, call
from moorage.objects.errors import InputError, MoorageError

START_TIMEOUT_SECONDS = 60.0
_OUR_FOLDER = str(Path(__file__).parents[1])


class Plugin:
    """The base of `PodPlugin` and `RequestPlugin`."""

    name: str = ""
    """What configurations and explanations call the plugin. The class's name unless set."""
    weight: float = 1
    """What its scores are multiplied by, unless a configuration says otherwise."""

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        if "name" not in cls.__dict__:
            cls.name = cls.__name__

    def __init__(self, **args: Any) -> None:
        """Take the arguments that the configuration gives this plugin. Raise to refuse them.

        `validate` constructs plugins without starting them, so open things in `start` instead.
        """
        self.args = args

    def start(self) -> Awaitable[None] | None:
        """Called once, before any other hook. May be async."""
        return None

    def close(self) -> Awaitable[None] | None:
        """Called once, after every other hook, also if `start` failed. May be async.

        Plugins close in reverse order of construction, and each has five seconds.
        """
        return None


def describe(error: BaseException) -> str:
    """One line on an error in someone else's code, pointing at their innermost line."""
    text = f"{type(error).__name__}: {error}" if str(error) else type(error).__name__
    if isinstance(error, SyntaxError):
        return f"{type(error).__name__}: {error.msg} ({error.filename}, line {error.lineno})"
    frames = [
        frame
        for frame in traceback.extract_tb(error.__traceback__)
        if not frame.filename.startswith((_OUR_FOLDER, "<"))
    ]
    own = [f for f in frames if "/lib/python" not in f.filename and f.filename.endswith(".py")]
    if not frames:
        return text
    frame = (own or frames)[-1]
    return f"{text} ({Path(frame.filename).name}, line {frame.lineno})"


def construct(kind: type[Plugin], args: dict[str, Any]) -> Any:
    try:
        return kind(**args)
    except InputError as error:
        raise InputError(*(f"plugin {kind.name}: {each}" for each in error.problems)) from error
    except (Exception, SystemExit) as error:
        raise InputError(f"plugin {kind.name}: {describe(error)}") from error


def close_with(lifetime: Lifetime, plugin: Plugin, label: str = "") -> None:
    """Have `lifetime` close `plugin`. Call it as soon as the plugin is constructed."""
    if type(plugin).close is not Plugin.close:
        lifetime.defer(label or f"plugin {plugin.name}", plugin.close)


async def start(plugin: Plugin) -> None:
    if type(plugin).start is Plugin.start:
        return
    try:
        await call(plugin.start, timeout=START_TIMEOUT_SECONDS)
    except (Exception, SystemExit) as error:
        raise MoorageError(f"plugin {plugin.name} failed to start: {describe(error)}") from error
