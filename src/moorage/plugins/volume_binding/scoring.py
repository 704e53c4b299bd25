"""Scoring nodes by how full a pod's new volumes would leave their storage."""

from collections import Counter
from collections.abc import Sequence

import numpy as np

from moorage.cluster.columns import Ints
from moorage.cluster.nodes import Nodes
from moorage.objects.storage import PersistentVolumeClaim
from moorage.plugins.volume_binding.stock import Stock


def score_capacity(
    stock: Stock, claims: Sequence[PersistentVolumeClaim], nodes: Nodes, curve: Ints
) -> Ints:
    """The mean over classes. Where any claim finds a volume, only the volumes found count."""
    requested: Counter[str] = Counter()
    for claim in claims:
        requested[claim.class_name] += claim.requested_bytes
    matched, reported = [], []
    for name, amount in requested.items():
        own = [claim for claim in claims if claim.class_name == name]
        matched.append(stock.use_of_volumes(own, nodes))
        reported.append(stock.use_of_capacity(own[-1], amount, nodes))
    percents = np.where((np.array(matched) >= 0).any(axis=0), matched, reported)
    counted = percents >= 0
    total, classes = (curve[percents] * counted).sum(axis=0), np.maximum(counted.sum(axis=0), 1)
    return np.asarray((2 * total + classes) // (2 * classes))
