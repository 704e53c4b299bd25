"""Which servers have a model, by what their `/v1/models` lists."""

from collections.abc import Mapping
from typing import Any

import msgspec

ModelList = Mapping[str, str | None]
"""Each name that a server answers to, with its base model if it is an adapter."""


class _Page(msgspec.Struct):
    data: list[dict[str, Any]]


def read_cards(page: bytes) -> list[dict[str, Any]] | None:
    """None if the page is no list of models."""
    try:
        return msgspec.json.decode(page, type=_Page).data
    except (ValueError, RecursionError):
        return None


def read_model_list(page: bytes) -> ModelList | None:
    """None if the page names no model."""
    names: dict[str, str | None] = {}
    for card in read_cards(page) or ():
        name, parent, aliases = card.get("id"), card.get("parent"), card.get("aliases")
        if not isinstance(name, str):
            continue
        # Ollama may leave out its tag, llama.cpp has aliases, and SGLang takes `base:adapter`.
        spellings = [name, name.removesuffix(":latest")]
        if isinstance(aliases, list):
            spellings += map(str, aliases)
        base = parent if isinstance(parent, str) and parent else None
        if base:
            spellings.append(f"{base}:{name}")
        names |= dict.fromkeys(spellings, base)
    return names or None
