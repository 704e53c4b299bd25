"""The page as one document, which loads nothing else and runs no script but its own."""

import base64
import hashlib
import json
from functools import cache
from importlib.resources import files
from typing import NamedTuple

import msgspec

from moorage.web.dashboard.model import Page

_SCRIPTS = (
    "dom", "format", "address", "census", "search", "asking", "parts", "charts", "heatmap",
    "overview", "nodes", "queues", "why", "line", "timeline", "jobs", "usage", "evictions",
    "effects", "story", "drawers", "status", "main",
)  # fmt: skip


class Rendered(NamedTuple):
    html: bytes
    policy: str
    """For the Content-Security-Policy header."""


@cache
def _parts() -> tuple[str, str, str]:
    folder = files(__package__) / "static"

    def read(name: str) -> str:
        return (folder / name).read_text(encoding="utf-8")

    return read("index.html"), read("style.css"), "".join(read(f"{n}.js") for n in _SCRIPTS)


def _digest(text: str) -> str:
    return f"'sha256-{base64.b64encode(hashlib.sha256(text.encode()).digest()).decode()}'"


def render(view: Page | None = None) -> Rendered:
    """Without a view, the page keeps fetching one from the server that it came from."""
    frame, style, script = _parts()
    connect = "'self'" if view is None else "'none'"
    policy = (
        f"default-src 'none'; script-src {_digest(script)}; style-src {_digest(style)}; "
        f"connect-src {connect}; img-src data:; base-uri 'none'; form-action 'none'; "
        "require-trusted-types-for 'script'; trusted-types 'none'"
    )
    # Without a `<`, nothing in the data can end its element or begin a comment.
    data = json.dumps(msgspec.to_builtins(view), separators=(",", ":")).replace("<", "\\u003c")
    head = f'<meta http-equiv="Content-Security-Policy" content="{policy}">\n<style>{style}</style>'
    tail = (
        f'<script type="application/json" id="view">{data}</script>\n'
        f'<script type="module">{script}</script>'
    )
    before, after = frame.replace("<!-- style -->", head).split("<!-- scripts -->")
    return Rendered((before + tail + after).encode(), f"{policy}; frame-ancestors 'none'")
