"""A cause in words, as the terminal, scripts and the dashboard get it."""

import msgspec

from moorage.engine.causes import Cause, Kind, NoRoom, Outlook

OUTLOOKS: dict[Outlook, str] = {
    "never": "never",
    "not_yet": "not yet",
    "not_its_turn": "not its turn",
}
"""What people are shown for each."""

_KIND_OF_PLUGIN: dict[str, Kind] = {
    "NodeResourceTopology": "numa",
    "Volume": "volume",
    "NodeVolumeLimits": "volume",
    "DynamicResources": "devices",
}


class Summary(msgspec.Struct, frozen=True):
    kind: Kind
    message: str
    outlook: Outlook = "not_yet"
    details: tuple[str, ...] = ()
    """The codes of what the message adds to the bare cause, such as `beyond_guarantee`."""

    @classmethod
    def of(cls, cause: Cause) -> "Summary":
        kind = cause.kind
        # These run after the cheaper filters, so a node that they turn down had passed the rest.
        for plugin in cause.plugins if isinstance(cause, NoRoom) and kind != "order" else ():
            kind = next((k for name, k in _KIND_OF_PLUGIN.items() if plugin.startswith(name)), kind)
        return cls(kind, str(cause), cause.outlook, tuple(each.code for each in cause.details))
