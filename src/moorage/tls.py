"""TLS for calling out, from the PEM files or data that Kubernetes' configurations hold."""

import ssl
import tempfile
from pathlib import Path


def pem_text(data: bytes, path: str) -> str:
    """The data if there is any, else the file if one is named."""
    return (data or (Path(path).read_bytes() if path else b"")).decode("utf-8-sig")


def client_context(authority: str, certificate: str, key: str, *, verify: bool) -> ssl.SSLContext:
    context = ssl.create_default_context(cadata=authority or None)
    # Python 3.13's strict mode refuses the authorities of older clusters, which kubectl accepts.
    context.verify_flags &= ~ssl.VERIFY_X509_STRICT
    context.verify_flags |= ssl.VERIFY_X509_PARTIAL_CHAIN
    if not verify:
        context.check_hostname = False
        context.verify_mode = ssl.CERT_NONE
    if bool(certificate) != bool(key):
        raise ValueError("a client certificate and its key must be given together")
    if certificate:
        with tempfile.NamedTemporaryFile("w") as file:  # ssl loads keys from files only
            file.write(f"{certificate}\n{key}")
            file.flush()
            context.load_cert_chain(file.name, password="")
    return context
