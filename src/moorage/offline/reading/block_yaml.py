"""A fast path for the block style in which kubectl writes YAML.

A dump is millions of lines, most of which repeat. The general parser makes several objects for
each; here a line seen before costs one lookup. Only indentation and one-line scalars are read
here. Any other scalar goes to the general parser, and any other structure raises `NotPlain`.
"""

import re
from itertools import islice
from typing import Any

from moorage.objects.documents import MAX_DEPTH, ONCE_IN_A_DOCUMENT, load_documents, plain_scalar
from moorage.objects.errors import InputError

_LINE = re.compile(r"( *)(- )?(?:([\w./][!-~]{0,200}?):(?: +|\Z))?(.*)", re.ASCII | re.DOTALL)
_PLAIN = re.compile(r"(?:[\w./+]|-[\w-])(?:[!-9;-~]|:(?=[!-~])| +(?=[!-\"$-~]))*+", re.ASCII)
_QUOTED = re.compile(r"\"[ !#-\[\]-~]*\"|'[ -&(-~]*'")
_OTHER_SCALAR = re.compile(r"[|>\"']|[^\s&*!\[{?#%@`:,\]}-]|-\S")
_MAX_REMEMBERED = 50_000

# What stands where a line's value would be, if that is not a scalar known from the line alone.
_NESTED, _EMPTY_MAP, _EMPTY_LIST, _ASK_PARSER = (slice(n) for n in range(4))

_Token = tuple[int, bool, str | None, Any]
"""The line's indentation, whether it starts a list's item, its key and its value."""
_BLANK: _Token = (-1, False, None, None)


class NotPlain(Exception):
    """The text needs the general parser."""


class _Tokens(dict[str, _Token]):
    def __missing__(self, line: str) -> _Token:
        if len(self) >= _MAX_REMEMBERED:
            self.clear()
        match = _LINE.match(line)
        assert match is not None  # every part is optional
        indent, dash, key, text = match.groups()
        if not dash and key is None and (not text or (text[0] == "#" and text.isprintable())):
            token = _BLANK
        else:
            token = len(indent), bool(dash), key, _value(text)
        self[line] = token
        return token


def _value(text: str) -> Any:
    if _PLAIN.fullmatch(text):
        return plain_scalar(text)
    if _QUOTED.fullmatch(text):
        return text[1:-1]
    return {"": _NESTED, "{}": _EMPTY_MAP, "[]": _EMPTY_LIST}.get(text, _ASK_PARSER)


class BlockParser:
    def __init__(self) -> None:
        self._token = _Tokens().__getitem__
        self._scalars: dict[str, Any] = {}

    def parse(self, text: str) -> Any:
        """The value of one document, as `load_documents` would give it."""
        lines = text.split("\n")
        root: dict[str | None, Any] = {None: None}
        holder: Any = root  # the map or list being filled, at the indentation `column`
        column = -1
        outer: list[tuple[Any, int]] = []
        key: str | None = None
        opened = True  # whether the last key still waits for its value
        rows = enumerate(map(self._token, lines))
        for row, (indent, dash, next_key, value) in rows:
            if indent < 0:
                continue
            if opened and (indent > column or (dash and indent == column)):
                outer.append((holder, column))
                holder[key] = holder = [] if dash else {}  # assigns left to right
                column = indent
            while indent < column or (indent == column and not dash and type(holder) is list):
                holder, column = outer.pop()
            if indent != column or dash != (type(holder) is list) or len(outer) >= MAX_DEPTH - 4:
                raise NotPlain
            key, opened = next_key, value is _NESTED
            if dash and key is not None:
                outer.append((holder, column))
                holder.append(holder := {})
                column += 2
            elif key is None and (opened or not dash):
                raise NotPlain
            deeper = " " * (column + 1)
            if opened:
                value = None
            elif value is _ASK_PARSER or (
                row + 1 < len(lines) and lines[row + 1].startswith(deeper)
            ):
                value, extra = self._long_scalar(lines, row, deeper)
                next(islice(rows, extra, extra), None)
            elif type(value) is slice:
                value = {} if value is _EMPTY_MAP else []
            if key is None:
                holder.append(value)
            elif key in holder and key in ONCE_IN_A_DOCUMENT:
                raise NotPlain
            else:
                holder[key] = value
        return root[None]

    def _long_scalar(self, lines: list[str], row: int, deeper: str) -> tuple[Any, int]:
        """The scalar that starts on line `row`, and how many more lines it takes."""
        match = _LINE.match(lines[row])
        if match is None or not _OTHER_SCALAR.match(match[4]):
            raise NotPlain
        end = row + 1
        while end < len(lines) and (lines[end].startswith(deeper) or not lines[end].strip(" ")):
            end += 1
        text = "\n".join([f"{deeper[1:]}k: {match[4]}", *lines[row + 1 : end]])
        text += "\n" if end < len(lines) else ""
        if text not in self._scalars:
            if len(self._scalars) >= _MAX_REMEMBERED:
                self._scalars.clear()
            try:
                (document,) = load_documents(text, "")
                (self._scalars[text],) = document.values()
            except (InputError, ValueError):
                raise NotPlain from None
        return self._scalars[text], end - row - 1
