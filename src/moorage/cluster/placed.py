"""A pod on a node."""

from moorage.objects.pod import Pod


class Placed:
    __slots__ = ("held", "node", "pod")

    def __init__(self, pod: Pod, node: str, held: bool = False) -> None:
        self.pod = pod
        self.node = node
        self.held = held
        """Room kept for a pod that is still pending: it takes space, but may never arrive."""
