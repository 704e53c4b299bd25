"""The waiting line of a dump, with its expected starts."""

import asyncio

from moorage.explain.forecast.building import Forecasting
from moorage.explain.forecast.model import Forecast
from moorage.framework.profile import Profiles
from moorage.jobs.model import NOT_MADE
from moorage.objects.pod import Pod
from moorage.offline.planning import Plan
from moorage.offline.policy import Setup
from moorage.offline.progress import Progress
from moorage.offline.reading.dump import Dump


async def forecast_dump(
    dump: Dump, policy: Setup, profiles: Profiles, progress: Progress
) -> Forecast:
    dump = dump.copy()
    for pod in [each for each in dump.pending_pods() if NOT_MADE in each.annotations]:
        del dump.of(Pod)[pod.key]  # a running cluster would not have it either
    plan = Plan(dump, policy, profiles, planning=False)
    plan.engine.arrivals_ended()
    forecasting = Forecasting(plan.engine)
    for started in forecasting.steps():
        progress(f"{started:,} of {len(forecasting.waiting):,} jobs have a time")
        await asyncio.sleep(0)  # lets a signal through
    found = forecasting.result()
    found.warnings[:0] = plan.warnings
    return found
