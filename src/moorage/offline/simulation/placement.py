"""Comparing placement policies on one workload."""

from collections.abc import Iterator, Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from random import Random

from msgspec import structs

from moorage.engine.engine import Engine
from moorage.framework.profile import DEFAULT_NAME
from moorage.framework.settings import (
    PluginConfig,
    PluginEntry,
    PluginSet,
    ProfileSettings,
    Settings,
)
from moorage.lifetime import Lifetime
from moorage.objects.errors import InputError
from moorage.offline.policy import Setup
from moorage.offline.progress import Progress
from moorage.offline.simulation.comparing import (
    AS_CONFIGURED,
    JOBS,
    PACKERS,
    PLACEMENTS,
    Contender,
    Run,
    files_of,
)
from moorage.offline.simulation.job_rows import job_rows
from moorage.offline.simulation.measures import Occupancy, measure_fill, measure_timed
from moorage.offline.simulation.replay import Replay, inflated
from moorage.offline.simulation.trace import Warn, read_jobs, read_nodes
from moorage.plugins.gpu_packing.mix import CARD, Mix
from moorage.plugins.gpu_packing.plugin import GpuPacking

_MAX_PROBLEMS = 5


class Placement:
    """With `inflate`, or without times in the file, pods are offered once each and never leave."""

    def __init__(
        self,
        nodes: Path,
        pods: Path,
        queues: Path | None,
        inflate: float | None,
        timed: bool,
        speed: float,
        warn: Warn,
        forecast_every: int = 0,
    ) -> None:
        if inflate and (timed or speed != 1):
            raise InputError(
                "--inflate leaves out time, so it goes with neither --timed nor --speed"
            )
        self._machines = read_nodes(nodes, warn)
        self._workload = read_jobs(pods, warn, False if inflate else timed or speed != 1 or None)
        self._mix, self.timed = self._workload.mix, self._workload.timed
        self._queues, self._inflate, self._speed, self._warn = queues, inflate, speed, warn
        self._forecast_every = forecast_every
        """One in so many arrivals gets a forecast. With 0, none does."""
        wanted = {model for shape in self._mix for model in shape.models}
        if missing := sorted(wanted - {each.model for each in self._machines}):
            warn(f"{pods}: no node has the GPU model {', '.join(missing)[:300]}")

    def contender(self, name: str, config: Path | None, plugins: Sequence[Path]) -> Contender:
        config, plugins = files_of(name, (*PACKERS, AS_CONFIGURED), config, plugins)
        policy = Setup.read(config, self._queues, plugins)
        profile = _with_cards(_first_profile(policy.settings), name, self._mix)
        policy = replace(policy, settings=structs.replace(policy.settings, profiles=(profile,)))
        return partial(self._run, name, policy)

    async def _run(
        self, name: str, policy: Setup, lifetime: Lifetime, seed: int, progress: Progress
    ) -> Run:
        """With one seed, every policy sees the same order of nodes and of jobs."""
        random, jobs = Random(seed), self._workload.jobs
        machines = random.sample(self._machines, len(self._machines))
        if self._inflate:
            jobs = inflated(jobs, self._inflate * CARD * sum(m.cards for m in machines), random)
        profiles = await policy.start_profiles(lifetime)
        untimed = not self._workload.timed
        engine = Engine(profiles, policy.queues, seed=seed, take_all=True, planning=untimed)
        engine.stop_explaining()
        replay, occupancy = Replay(engine, machines, progress), Occupancy(machines, self._mix)
        if self._workload.timed:
            await replay.run(jobs, self._speed, self._forecast_every)
            measured = measure_timed(replay, occupancy, self._speed)
        else:
            await replay.fill(jobs)
            measured = measure_fill(replay, occupancy)
        for problem, count in replay.problems.most_common(_MAX_PROBLEMS):
            self._warn(f"policy {name}, seed {seed}: {count:,} pod(s): {problem}")
        tables = {PLACEMENTS: _placements(replay), JOBS: job_rows(replay, self._speed)}
        return Run(name, seed, *measured, tables)


def _placements(replay: Replay) -> Iterator[tuple[str, ...]]:
    for attempt in replay.attempts:
        for index, member in enumerate(attempt.job.members):
            node, cards = attempt.places.get(index, ("", []))
            yield member.name, node, " ".join(map(str, cards))


def _first_profile(settings: Settings) -> ProfileSettings:
    named = [each for each in settings.profiles if each.scheduler_name == DEFAULT_NAME]
    return next(iter([*named, *settings.profiles]), ProfileSettings())


def _with_cards(profile: ProfileSettings, name: str, mix: Mix) -> ProfileSettings:
    """Every policy needs cards counted. A packer is also the only built-in scorer."""
    sets, ours = profile.plugins, GpuPacking.name
    given = next((each.args for each in profile.plugin_config if each.name == ours), {})
    args = {key: value for key, value in given.items() if key in ("strategy", "mix")}
    if ours not in {each.name for each in sets.multi_point.enabled}:
        if ours not in {each.name for each in sets.score.enabled}:
            args = {"strategy": "none"}
        enabled = (*sets.multi_point.enabled, PluginEntry(ours))
        sets = structs.replace(sets, multi_point=PluginSet(enabled, sets.multi_point.disabled))
    if name in PACKERS:
        sets = structs.replace(sets, score=PluginSet((PluginEntry(ours),), (PluginEntry("*"),)))
        typical = [
            {"cpu": f"{d.cpu_milli}m", "memory": d.memory, "gpu": d.gpu_milli / CARD}
            | {"models": models, "count": count}
            for (d, models), count in mix.items()
        ]
        args = {"strategy": name, "mix": typical}
    others = [each for each in profile.plugin_config if each.name != ours]
    return structs.replace(profile, plugins=sets, plugin_config=(*others, PluginConfig(ours, args)))
