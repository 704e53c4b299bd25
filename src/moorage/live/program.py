"""Puts `moorage run` together.

Things stop in the reverse of the order in which they start: deciding, binds, Events, reloads,
watches, the server, plugins, and last the Lease, which is renewed until then.
"""

from moorage.lifetime import Lifetime
from moorage.live.scheduler import Scheduler
from moorage.live.serving import start_serving
from moorage.live.status import StatusCollector


async def start_scheduler(scheduler: Scheduler, lifetime: Lifetime) -> None:
    await scheduler.build(lifetime)
    scheduler.metrics.registry.register(StatusCollector(scheduler))
    await start_serving(lifetime, scheduler)
    await scheduler.start()
