from moorage.plugins.gpu_packing.plugin import CARDS_ANNOTATION, GPU_SHARE
from moorage.testing import node, pod


def packing(**args):
    return {
        "plugins": {"multiPoint": {"enabled": [{"name": "GpuPacking"}]}},
        "pluginConfig": [{"name": "GpuPacking", "args": args}],
    }


def sharing_node(name, cards, **keywords):
    keywords = {"cpu": 64, "memory": "256Gi", **keywords}
    return node(name, gpu=cards, resources={GPU_SHARE: 1000 * cards}, **keywords)


def share(name, thousandths, card=None, **keywords):
    """With a card, it is running on that card of node `n`."""
    if card is not None:
        keywords = {"on": "n", "annotations": {CARDS_ANNOTATION: card}, **keywords}
    return pod(name, resources={GPU_SHARE: thousandths}, **keywords)
