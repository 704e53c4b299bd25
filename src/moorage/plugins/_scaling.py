import numpy as np

from moorage.cluster.columns import Ints


def scale(raw: Ints) -> Ints:
    """Stretch scores so that the largest becomes 100."""
    largest = raw.max()
    return raw * 100 // largest if largest > 0 else np.zeros_like(raw)
