"""Reads a lending limit: how much of its guarantee a queue lets others borrow."""

import re

from moorage.objects.resources import Resources
from moorage.objects.size import accelerator_unit
from moorage.objects.text import json_object
from moorage.queues.resources import in_document, parse_queue_quantity

LENDING_LIMIT = "moorage.dev/lending-limit"
_EXAMPLE = 'write it like "nvidia.com/gpu=2,vcore=16", or "25%"'


def kept_by(text: str, guaranteed: Resources) -> dict[str, int]:
    """What is never lent, or raise ValueError. Resources have the document's names."""
    lent = _lent(text.strip(), guaranteed)
    for name in lent.keys() - guaranteed.keys():
        raise ValueError(f"the queue has no guarantee of {name[:80]!r} to lend")
    return {name: guaranteed[name] - n for name, n in lent.items() if n < guaranteed[name]}


def _lent(text: str, guaranteed: Resources) -> Resources:
    if match := re.fullmatch(r"([0-9]{1,3}) ?%|0", text):
        return {name: n * int(match[1] or 0) // 100 for name, n in guaranteed.items()}
    if text[:1].isdigit() and not re.search("[=:]", text):
        meant = list(filter(accelerator_unit, guaranteed)) or list(guaranteed)
        if len(meant) != 1 and not any(map(accelerator_unit, meant)):
            raise ValueError(f"{text[:40]!r} does not say of which resource; {_EXAMPLE}")
        return {name: parse_queue_quantity(name, text) for name in meant}
    pairs = json_object(text)
    if pairs is None:
        parts = [re.split("[=:]", each) for each in text.strip("{}").split(",")]
        if any(len(each) != 2 for each in parts):
            raise ValueError(f"{text[:40]!r} is not a list of amounts; {_EXAMPLE}")
        pairs = {name.strip(): amount for name, amount in parts}
    return {
        (own := in_document(name)): parse_queue_quantity(own, str(amount))
        for name, amount in pairs.items()
    }
