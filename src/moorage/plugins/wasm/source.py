"""Getting a guest from its URL."""

from contextlib import suppress
from http.client import HTTPException
from pathlib import Path
from time import monotonic
from urllib.parse import urlsplit
from urllib.request import url2pathname, urlopen

from moorage.objects.documents import read_file
from moorage.objects.errors import InputError
from moorage.objects.text import decode_text

_MAX_BYTES = 32 * 2**20
_TIMEOUT_SECONDS = 30.0


def read_guest(url: str) -> bytes | str:
    """A compiled module as bytes, or else its text."""
    scheme, _, rest = url.partition("://")
    if scheme == "file":
        data = read_file(Path(url2pathname(rest.removeprefix("localhost"))), _MAX_BYTES)
    elif scheme in ("http", "https"):
        data = _download(url)
    else:
        raise InputError("guestURL: must begin with file://, http:// or https://")
    if data.startswith(b"\0asm"):
        return data
    with suppress(InputError):
        if (text := decode_text(data, "").lstrip()).startswith(("(", ";;")):
            return text
    raise InputError("is not WebAssembly, compiled or as text")


def _download(url: str) -> bytes:
    """Errors name only the host, since a signed URL is a secret."""
    data, deadline = bytearray(), monotonic() + _TIMEOUT_SECONDS
    try:
        host = urlsplit(url).hostname
    except ValueError as error:
        raise InputError(f"guestURL: {error}") from None
    try:
        with urlopen(url, timeout=_TIMEOUT_SECONDS) as reply:
            while chunk := reply.read1(2**20):
                data += chunk
                if len(data) > _MAX_BYTES:
                    raise ValueError(f"it is larger than the limit of {_MAX_BYTES >> 20} MiB")
                if monotonic() > deadline:
                    raise TimeoutError(f"it took over {_TIMEOUT_SECONDS:g} s")
    except (OSError, HTTPException, ValueError) as error:
        raise InputError(f"guestURL: cannot download it from {host}: {error}") from None
    return bytes(data)
