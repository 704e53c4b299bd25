"""Routing policies on a trace of requests."""

from collections.abc import Sequence
from dataclasses import asdict
from pathlib import Path

from moorage.lifetime import Lifetime
from moorage.objects.documents import read_file
from moorage.offline.progress import Progress
from moorage.offline.simulation.comparing import AS_CONFIGURED, Contender, Run, files_of
from moorage.offline.simulation.serving.batching import Hardware
from moorage.offline.simulation.serving.replay import replay
from moorage.offline.simulation.serving.traces import read_trace
from moorage.routing.config import read_config
from moorage.routing.policy import RoutingPolicy, load_plugins
from moorage.routing.presets import PRESETS, preset


class Routing:
    def __init__(self, requests: Path, servers: int, speed: float) -> None:
        self._trace = read_trace(read_file(requests), str(requests))
        self._servers = [Hardware()] * servers
        self._speed = speed

    def contender(self, name: str, config: Path | None, plugins: Sequence[Path]) -> Contender:
        config, plugins = files_of(name, PRESETS, config, plugins)
        base = name if name in PRESETS else AS_CONFIGURED
        if config is not None and base == AS_CONFIGURED:
            source, settings = str(config), read_config(read_file(config), str(config))
        else:
            source, settings = base, preset(base)
        classes = load_plugins(plugins)

        async def run(lifetime: Lifetime, seed: int, progress: Progress) -> Run:
            progress(f"routing {len(self._trace.arrivals):,} requests")
            policy = RoutingPolicy(settings, source, classes)
            await policy.start(lifetime)
            result = replay(self._trace, policy, self._servers, speed=self._speed, seed=seed)
            return Run(name, seed, asdict(result))

        return run
