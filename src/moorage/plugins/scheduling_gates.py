from moorage.framework.pod_plugin import PodPlugin, Reads
from moorage.objects.pod import Pod


class SchedulingGates(PodPlugin):
    """Keeps a pod out of the queue until its last scheduling gate is removed."""

    reads = Reads(pod=["spec.scheduling_gates"])

    def pre_enqueue(self, pod: Pod) -> str | None:
        gates = pod.spec.scheduling_gates
        if not gates:
            return None
        return f"waiting for scheduling gates: [{' '.join(gate.name for gate in gates)}]"
