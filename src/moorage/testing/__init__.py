"""For the tests of plugin authors. These names are public; the modules behind them are not."""

from moorage.testing._builders import endpoint, node, pod
from moorage.testing._contract import check_plugin
from moorage.testing._trying import judge, place

__all__ = ["check_plugin", "endpoint", "judge", "node", "place", "pod"]
