"""The API server's limit: bind the backlog round robin, with no decision, watch or Event.

Run by `bench.live`, with a kubeconfig and the number of nodes.
"""

import sys
from pathlib import Path

from bench.live_cases import BACKLOG, node_name
from moorage.kube.client import connect
from moorage.kube.credentials import load_credentials
from moorage.lifetime import Lifetime, serve
from moorage.live.binder import CONCURRENT_BINDS
from moorage.objects.paths import path_of
from moorage.objects.pod import Pod
from moorage.sandbox.manifests import concurrently


async def bind_all(lifetime: Lifetime) -> None:
    client = await connect(lifetime, load_credentials(Path(sys.argv[1])))
    nodes = int(sys.argv[2])

    async def bind(numbered: tuple[int, Pod]) -> None:
        index, pod = numbered
        binding = {
            "metadata": {"name": pod.name, "uid": pod.uid},
            "target": {"kind": "Node", "name": node_name(index % nodes)},
        }
        await client.request("POST", path_of(Pod, BACKLOG, pod.name, "binding"), binding)

    await concurrently(bind, enumerate(await client.list(Pod, BACKLOG)), width=CONCURRENT_BINDS)


if __name__ == "__main__":
    serve(bind_all)
