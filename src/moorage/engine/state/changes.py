"""The log of committed changes. Trials never touch it, so they cost no cache anything."""

from moorage.engine.state.tasks import Task
from moorage.queues import Queue


class Changes:
    """What has changed since each reader last looked. Nothing is kept until one has begun to."""

    def __init__(self) -> None:
        self.kept = False
        self.tasks: dict[Task, None] = {}
        """Those placed, held, lifted or changed where they are. `Running` reads these."""
        self.nodes: dict[str, None] = {}
        """Those whose pods or reservations have changed. `Lacks` reads these."""
        self.edited_nodes: dict[str, None] = {}
        """Those that are new, or whose own fields have changed."""
        self.freed = False
        """Whether any of those may have more room than before."""
        self.queues: dict[Queue, None] = {}
        """The leaves whose use has changed. The backlog reads these."""

    def task(self, task: Task, node: str, freed: bool) -> None:
        if self.kept:
            self.tasks[task] = self.nodes[node] = None
            self.freed = self.freed or freed

    def use(self, task: Task) -> None:
        if task.ask is not None:
            self.queues[task.ask.application.queue] = None

    def node(self, name: str, edited: bool = False) -> None:
        if self.kept:
            self.nodes[name], self.freed = None, True
            if edited:
                self.edited_nodes[name] = None
