import sys


def command() -> None:
    """Print a small GPU cluster to try things on.

    For instance: moorage example | moorage plan -
    """
    from importlib.resources import files

    sys.stdout.buffer.write((files("moorage") / "examples/cluster.yaml").read_bytes())
