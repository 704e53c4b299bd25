"""Keep enough cpu beside each free GPU for a pod to use it."""

import numpy as np

import moorage

GPU = "nvidia.com/gpu"


class KeepGpusUsable(moorage.PodPlugin):
    weight = 10
    reads = moorage.Reads(pod=["requests"], node=["allocatable", "requested"], node_local=True)

    def __init__(self, cores_per_gpu=8):
        self.cpu_per_gpu = 1000 * cores_per_gpu

    def score(self, pod, nodes):
        gpus = nodes.free(GPU) - pod.requests.get(GPU, 0)
        cpu = nodes.free("cpu") - pod.requests.get("cpu", 0)
        stranded = np.maximum(gpus - cpu / self.cpu_per_gpu, 0)
        before = np.maximum(nodes.free(GPU) - nodes.free("cpu") / self.cpu_per_gpu, 0)
        # Strand nothing new; and after that, fill the nodes with the fewest GPUs left.
        return np.clip(70 - 40 * (stranded - before) - 3 * gpus, 0, 100)
