"""Reading configuration strictly: an unknown field is usually a misspelt one."""

import msgspec


class Strict(msgspec.Struct, rename="camel", frozen=True, forbid_unknown_fields=True):
    pass
