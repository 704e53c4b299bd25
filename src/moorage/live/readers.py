"""Joins the REST API, the dashboard and `explain` to a running scheduler."""

import asyncio
import logging
import time
from collections.abc import Callable

from aiohttp import web
from prometheus_client import Gauge, generate_latest

from moorage.engine.actions import Bind
from moorage.lifetime import Lifetime, in_thread
from moorage.live.dispatcher import subject_of
from moorage.live.driver import Step
from moorage.live.scheduler import Scheduler
from moorage.web.answers import Answers
from moorage.web.dashboard.model import Source
from moorage.web.dashboard.recent import Recent
from moorage.web.dashboard.routes import dashboard_routes
from moorage.web.forecasts import Forecasts
from moorage.web.history import HistoryApi
from moorage.web.pacing import Pacer
from moorage.web.yunikorn.forms import Json
from moorage.web.yunikorn.routes import RestApi

log = logging.getLogger(__name__)

_TICK_SECONDS = 1.0


class Readers:
    def __init__(self, lifetime: Lifetime, scheduler: Scheduler) -> None:
        self._scheduler = scheduler
        self._engine = scheduler.driver.engine
        self._recent = Recent(self._engine.view)
        self._answers = Answers(Pacer(self._busy), scheduler.not_ready)
        self._forecasts = Forecasts(lifetime, self._engine, self._answers, scheduler.driver.now)
        self._history_pacer = Pacer(self._busy)
        self._history = HistoryApi(
            lambda: scheduler.database or scheduler.recording.recent(scheduler.driver.now()),
            self._answers,
            self._history_pacer,
            scheduler.driver.now,
        )
        # Checks of documents have a budget of their own, so that a large one starves no reader.
        self._checks, self._checking = Pacer(self._busy), asyncio.Lock()
        registry = scheduler.metrics.registry
        self._api = RestApi(
            scheduler.records,
            self._answers,
            self._check,
            stopping=lambda: lifetime.stopping,
            own_metrics=lambda: generate_latest(registry),
        )
        taken = Gauge("moorage_api_seconds", "Time spent on the API's readers.", registry=registry)
        pacers = self._answers.pacer, self._checks, self._history_pacer
        taken.set_function(lambda: sum(pacer.seconds for pacer in pacers))
        scheduler.driver.after_step.append(self._decided)
        scheduler.driver.after_change.append(self._recent.changed)
        scheduler.driver.after_failure.append(self._recent.failed)
        scheduler.reloader.after_edit.append(self._reloaded)
        lifetime.spawn("the API's records", self._keep_up())

    def routes(self) -> list[web.RouteDef]:
        view, now, cut_off = self._engine.view, self._scheduler.driver.now, self._scheduler.cut_off
        pages = dashboard_routes(view, self._recent, self._answers, self._source, now, cut_off)
        return [*self._api.routes(), *pages, *self._forecasts.routes(), *self._history.routes()]

    def _decided(self, step: Step) -> None:
        self._api.timings.stepped(
            step.seconds, step.decisions, self._engine.view.preemption_attempts
        )
        for action in step.actions:
            if type(action) is not Bind:  # the usual action, in which neither is interested
                with self._scheduler.faults.contained(subject_of(action)):
                    self._scheduler.records.decided([action])
                    self._recent.decided([action])

    def _reloaded(self, source: str, problem: str) -> None:
        self._recent.reloaded(source, problem, self._scheduler.driver.now())

    def _busy(self) -> bool:
        driver, dispatcher = self._scheduler.driver, self._scheduler.dispatcher
        if driver.backlog or dispatcher is None:
            return bool(driver.backlog)
        backlog = dispatcher.backlog
        return bool(backlog["binds"] or backlog["writes"]) or self._engine.ready

    def _source(self) -> Source:
        scheduler = self._scheduler
        standby, names = scheduler.dispatcher is None, ", ".join(self._engine.profiles.by_name)
        return Source("shadow" if scheduler.shadow else "standby" if standby else "active", names)

    async def _check(self, work: Callable[[], Json]) -> Json:
        async with self._checking:
            await self._checks.turn()
            began = time.perf_counter()
            try:
                return await in_thread(work)
            finally:
                self._checks.charge(time.perf_counter() - began)

    async def _keep_up(self) -> None:
        scheduler, pacer = self._scheduler, Pacer(self._busy)
        records, last_problem = scheduler.records, ""
        while True:
            now = scheduler.driver.now()
            try:
                await pacer.run(records.tick(now))
                if scheduler.not_ready() is None:
                    self._api.sample(now)
                    self._recent.sample(now, records.waiting)
            except Exception as error:  # scheduling does not depend on these records
                if repr(error) != last_problem:
                    log.exception("the API's records are out of date")
                last_problem = repr(error)
            self._answers.forget_old()
            await asyncio.sleep(_TICK_SECONDS)
