"""Carries out the engine's actions, and brings it the answers."""

import asyncio
import logging
import time
from collections import Counter, defaultdict
from collections.abc import AsyncIterator, Coroutine, Sequence
from contextlib import asynccontextmanager, nullcontext, suppress
from functools import partial
from typing import Any

from moorage.engine.actions import (
    Abandon,
    Action,
    Bind,
    Consult,
    CreatePod,
    Evict,
    Prepare,
    Record,
    SetCondition,
    SetStatus,
    Write,
)
from moorage.engine.causes import NO_QUEUE
from moorage.framework import binding
from moorage.framework.profile import Profile, Profiles
from moorage.framework.step import PluginError
from moorage.jobs.model import STARTS_WITH
from moorage.kube.client import Client
from moorage.kube.errors import KubeError, NotSent
from moorage.kube.lease import NotLeader
from moorage.lifetime import Lifetime, cancel_all
from moorage.live.binder import Binder, NotBound
from moorage.live.conditions import ConditionWriter
from moorage.live.driver import Driver
from moorage.live.events import Recorder
from moorage.live.metrics import Metrics
from moorage.live.watches import Watches
from moorage.live.writes import mark, write
from moorage.objects.meta import Object, ObjectMeta
from moorage.objects.node import Node
from moorage.objects.pod import Pod

log = logging.getLogger(__name__)

# Deciding further ahead gains nothing, and would make an urgent pod wait behind old decisions.
MAX_OPEN_BINDS = 256
# Decisions made in a row find the CPU's caches warm, so deciding resumes only with room for many.
_RESUME_AT_OPEN_BINDS = 192
# Beyond a few, a busy API server gets no more done, and only answers everyone else later.
CONCURRENT_WRITES = 8
_BINDS_OF_ONE_GANG = 8
DRAIN_SECONDS = 5.0
_VOID_SECONDS = 3.0


class Dispatcher:
    """Everything runs in the background, and its answer is posted to the driver."""

    def __init__(
        self,
        driver: Driver,
        watches: Watches,
        client: Client,
        recorder: Recorder,
        metrics: Metrics,
        name: str,
    ) -> None:
        self.binder = Binder(client)
        self.recorder = recorder
        self._conditions = ConditionWriter(client, driver.faults)
        self._faults = driver.faults
        self._watches = watches
        self._open_binds = self._open_writes = self._queued_in_gangs = 0
        self._full = False
        self._driver = driver
        self._engine = driver.engine
        self._client = client
        self._metrics = metrics
        self._name = name
        self._tasks: dict[asyncio.Task[None], Profile | None] = {}
        """Each with the profile whose plugins it calls."""
        self._preparing: dict[int, asyncio.Task[None]] = {}
        self._consulting: set[asyncio.Task[None]] = set()
        self._gang_turns = defaultdict[int, asyncio.Semaphore](
            partial(asyncio.Semaphore, _BINDS_OF_ONE_GANG)
        )
        self._all_marked: dict[str, asyncio.Barrier] = {}
        """Both are for the actions that are being handed over together."""
        self._write_turn = asyncio.Semaphore(CONCURRENT_WRITES)

    def start(self, lifetime: Lifetime) -> None:
        self._lifetime = lifetime
        self._conditions.start(lifetime)
        lifetime.defer("binds", self._drain, timeout=DRAIN_SECONDS + _VOID_SECONDS + 2)
        self._driver.decide_with(self)

    @property
    def full(self) -> bool:
        return self._full

    @property
    def backlog(self) -> dict[str, int]:
        return {
            "binds": self._open_binds,
            "conditions": len(self._conditions),
            "events": len(self.recorder),
            "writes": self._open_writes,
        }

    def uses(self, profiles: Profiles) -> bool:
        """Whether a plugin of these replaced profiles is being called, or may yet be."""
        busy = not set(profiles.by_name.values()).isdisjoint(self._tasks.values())
        return busy or self._engine.uses(profiles)

    def carry_out(self, actions: Sequence[Action]) -> None:
        together = Counter(each.together for each in actions if type(each) is Evict)
        self._gang_turns.clear()
        self._all_marked = {gang: asyncio.Barrier(n) for gang, n in together.items() if gang}
        for action in actions:
            try:
                self._begin(action)
            except Exception as error:
                self._faults.failed(subject_of(action), error)
        self._pace()

    def _begin(self, action: Action) -> None:
        match action:
            case Bind():
                self._open_binds += 1
                node, turn = self._engine.view.node(action.node), None
                if STARTS_WITH in action.annotations:
                    self._queued_in_gangs += 1
                    turn = self._gang_turns[action.attempt]
                self._start(action, self._bind(action, node, turn), action.profile)
            case Prepare():
                work = self._start(action, self._prepare(action), action.binds[0].profile)
                self._preparing[action.attempt] = work
            case Consult():
                self._consulting.add(self._start(action, self._consult(action), action.profile))
            case Abandon():
                if (task := self._preparing.pop(action.attempt, None)) is not None:
                    task.cancel()
            case SetCondition():
                self._conditions.set(action)
                level = logging.WARNING if action.reason == NO_QUEUE else logging.DEBUG
                log.log(level, "pod %s is pending: %s", action.pod.key, action.message)
                self._tell(action.pod, "Warning", "FailedScheduling", "Scheduling", action.message)
            case Record():
                if action.type == "Warning":
                    log.warning(
                        "%s %s: %s", action.regarding.KIND, action.regarding.key, action.note
                    )
                self._tell(action.regarding, action.type, action.reason, action.action, action.note)
            case _:
                self._open_writes += 1
                barrier = self._all_marked.get(action.together) if type(action) is Evict else None
                self._start(action, self._write(action, barrier), None)

    def _pace(self) -> None:
        """Hold back decisions and Events according to how much is under way."""
        most = _RESUME_AT_OPEN_BINDS if self._full else MAX_OPEN_BINDS
        # Members that only wait for their own gang hardly delay anyone else.
        self._full = self._open_binds - self._queued_in_gangs * 0.9 >= most
        self.recorder.give_way(bool(self._open_binds or self._open_writes))

    def _start(
        self, action: Action, work: Coroutine[Any, Any, None], profile: Profile | None
    ) -> asyncio.Task[None]:
        task = asyncio.create_task(work)
        self._tasks[task] = profile
        task.add_done_callback(partial(self._finished, action))
        return task

    def _finished(self, action: Action, task: asyncio.Task[None]) -> None:
        del self._tasks[task]
        self._consulting.discard(task)
        error = None if task.cancelled() else task.exception()
        if isinstance(error, Exception) and not isinstance(error, NotLeader):
            self._faults.failed(subject_of(action), error)
        elif error is not None:
            self._lifetime.request_stop(error)

    def _tell(self, about: Object, type_: str, reason: str, action: str, note: str) -> None:
        name = about.spec.scheduler_name if isinstance(about, Pod) else self._name
        self.recorder.record(name, about, type_, reason, action, note)

    async def _prepare(self, action: Prepare) -> None:
        pod, began = subject_of(action), time.monotonic()
        try:
            await binding.prepare(action.binds)
        except Exception as error:
            failure = self._as_plugin_error(pod, "permit", error)
            self._driver.post(pod, self._engine.prepare_failed, action.attempt, failure)
            self._metrics.prepared(failure, time.monotonic() - began)
        else:
            self._driver.post(pod, self._engine.prepared, action.attempt)
            self._metrics.prepared(None, time.monotonic() - began)
        self._preparing.pop(action.attempt, None)

    async def _consult(self, action: Consult) -> None:
        pod = subject_of(action)
        try:
            answers = await action.extenders.answer(action.questions)
        except Exception as error:
            answers = self._as_plugin_error(pod, "filter", error)
        self._driver.post(pod, self._engine.consulted, action.attempt, answers)

    def _as_plugin_error(self, pod: Object, hook: str, error: Exception) -> PluginError:
        """The engine holds the pod's room until it gets an answer, so even a defect gives one."""
        if isinstance(error, NotLeader):
            raise error
        if isinstance(error, PluginError):
            return error
        self._faults.failed(pod, error)
        return PluginError("Moorage", hook, repr(error))

    @asynccontextmanager
    async def _turn_in_gang(self, turn: asyncio.Semaphore) -> AsyncIterator[None]:
        """So that other pods need not wait behind all the members of a large gang."""
        try:
            await turn.acquire()
        finally:
            self._queued_in_gangs -= 1
        try:
            yield
        finally:
            turn.release()

    async def _bind(self, bind: Bind, node: Node | None, turn: asyncio.Semaphore | None) -> None:
        pod, began = bind.pod, time.monotonic()
        try:
            async with self._turn_in_gang(turn) if turn else nullcontext():
                failure = await self._try_binders(bind, node)
        except BaseException:  # cancelled, or no longer the leader
            self._driver.post(pod, self._engine.bind_failed, bind, "the scheduler is stopping")
            raise
        finally:
            self._open_binds -= 1
            self._pace()
        if failure:
            log.warning("cannot bind pod %s to %s: %s", pod.key, bind.node, failure)
            self._driver.post(pod, self._engine.bind_failed, bind, failure)
            return
        self._driver.post(pod, self._engine.bound, bind)
        self._conditions.withdraw(pod.uid)
        self._metrics.bound(bind, time.monotonic() - began, self._driver.now())
        note = f"Successfully assigned {pod.key} to {bind.node}"
        log.debug("%s", note)
        self.recorder.record(bind.profile.name, pod, "Normal", "Scheduled", "Binding", note)
        await binding.post_bind(bind)

    async def _try_binders(self, bind: Bind, node: Node | None) -> str:
        """Why the pod is surely not bound to that node, or nothing if it is."""

        def check_node() -> None:
            # The API server would bind a pod to a node that does not exist.
            if node is None or not self._watches.has(node):
                raise NotSent(f"node {bind.node} has been deleted")

        try:
            check_node()
            if not await binding.bind_by_plugin(bind):
                await self.binder.bind(bind.pod, bind.node, bind.annotations, check_node)
        except (NotBound, NotSent) as error:
            return str(PluginError(binding.DEFAULT_BINDER, "bind", str(error)))
        except Exception as error:
            failure = self._as_plugin_error(bind.pod, "bind", error)
            # The plugin's own request may have got through.
            return "" if await self.binder.node_of(bind.pod) == bind.node else str(failure)
        return ""

    async def _mark_with_others(self, action: Evict, all_marked: asyncio.Barrier) -> None:
        try:
            async with self._write_turn:
                await mark(self._client, action)
        except Exception:
            await all_marked.wait()
            raise
        await all_marked.wait()

    async def _write(self, action: Write, all_marked: asyncio.Barrier | None) -> None:
        try:
            if all_marked is not None and isinstance(action, Evict):
                await self._mark_with_others(action, all_marked)
            async with self._write_turn:
                changed = await write(self._client, action, marked=all_marked is not None)
        except NotLeader:
            raise
        except Exception as error:
            about, kind = subject_of(action), type(action).__name__
            note = f"{kind} for {about.KIND} {about.key} failed: {error}"
            log.warning("%s", note, exc_info=not isinstance(error, KubeError))
            self._driver.post(about, self._driver.write_failed, action, str(error))
            self._faults.tell(about, "Warning", "FailedWriting", "Writing", note)
            self._metrics.write_failures.labels(kind).inc()
            return
        finally:
            self._open_writes -= 1
            self._pace()
        if isinstance(action, Evict) and changed:
            log.info("evicted pod %s: %s", action.pod.key, action.note)
            self.recorder.record(
                action.scheduler_name,
                action.pod,
                "Normal",
                "Preempted",
                "Preempting",
                action.note,
                action.preemptor,
            )

    async def _drain(self) -> None:
        """Stop deciding, turn Permit's waiters away, and give the writes under way time to end."""
        self._driver.decide_with(None)
        waiting = dict(self._preparing)
        await cancel_all({*waiting.values(), *self._consulting})
        for attempt in waiting:
            stopping = PluginError("Moorage", "permit", "the scheduler is stopping")
            self._driver.post(None, self._engine.prepare_failed, attempt, stopping)
        # Pods that passed PreBind a moment ago are reserved, and their binds not yet handed over.
        last = await self._driver.ask(lambda: self._engine.step(0))
        self.carry_out([action for action in last if isinstance(action, Bind)])
        if self._tasks:
            await asyncio.wait(self._tasks, timeout=DRAIN_SECONDS)
        await cancel_all(self._tasks)
        with suppress(TimeoutError):
            await asyncio.wait_for(self.binder.void_unsettled(), _VOID_SECONDS)
        await self._driver.caught_up()


def subject_of(action: Action) -> Object:
    """The object to name if the action fails. For a placeholder, that is the pod that owns it."""
    match action:
        case CreatePod(manifest={"metadata": meta}):
            owner = meta.get("ownerReferences", [meta])[0]
            return Pod(ObjectMeta(owner["name"], meta["namespace"], owner.get("uid", "")))
        case Prepare():
            return action.binds[0].pod
        case Consult():
            return action.questions[0].pod
        case SetStatus():
            return action.target
        case Record():
            return action.regarding
    return getattr(action, "pod", Pod())
