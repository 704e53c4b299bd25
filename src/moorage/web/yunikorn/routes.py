"""The routes of YuniKorn's REST API."""

import asyncio
import io
import logging
import sys
import time
import traceback
from collections import deque
from collections.abc import Awaitable, Callable, Mapping
from functools import partial
from importlib.metadata import version
from typing import Any

from aiohttp import web
from aiohttp.typedefs import Handler

from moorage.queues import Queue, QueueTree
from moorage.queues.config import DEFAULT_PARTITION, QUEUE_NAME, QUEUE_NAME_RULE, Partition
from moorage.queues.document import MAX_DOCUMENT_BYTES
from moorage.web.answers import JSON, Answers, Body, array, document, encode, record, refusal
from moorage.web.pacing import Work
from moorage.web.yunikorn import config, health, metrics, nodes, queues
from moorage.web.yunikorn.applications import ACTIVE_STATES, application, applications
from moorage.web.yunikorn.forms import Json, nanos, sparse
from moorage.web.yunikorn.records import App, Records
from moorage.web.yunikorn.streams import EventRoutes

HISTORY_SECONDS = 60.0
_HISTORY_KEPT = 1440
_MOST_VALIDATIONS = 8
_UPLOAD_SECONDS = 30.0
_YAML = "application/x-yaml; charset=UTF-8"
_PROMETHEUS = "text/plain; version=0.0.4; charset=utf-8"

Validator = Callable[[Callable[[], Json]], Awaitable[Json]]
"""Runs a check of a document, which may take seconds, without holding up the loop."""


class RestApi:
    """Methods that return a `Body` do nothing until it is read, which `Answers` paces."""

    def __init__(
        self,
        records: Records,
        answers: Answers,
        validator: Validator,
        stopping: Callable[[], bool] = lambda: False,
        own_metrics: Callable[[], bytes] = bytes,
    ) -> None:
        self.timings = metrics.Timings()
        self._records = records
        self._answers = answers
        self._validator = validator
        self._own_metrics = own_metrics
        self._events = EventRoutes(records.events, answers, stopping)
        self._started = time.time()
        self._history: deque[tuple[float, int, int]] = deque(maxlen=_HISTORY_KEPT)
        self._validations = 0

    def sample(self, now: float) -> None:
        if not self._history or now >= self._history[-1][0] + HISTORY_SECONDS:
            records = self._records
            running = sum(app.state == "Running" for app in records.active.values())
            self._history.append((now, running, len(records.members) - records.waiting))

    def routes(self) -> list[web.RouteDef]:
        records = self._records
        within: dict[str, Callable[[web.Request], Body]] = {
            "queues": self._root_queue,
            "queue/{queue}": self._one_queue,
            "queue/{queue}/applications": self._queue_applications,
            "queue/{queue}/applications/{state}": self._queue_applications,
            "queue/{queue}/application/{id}": self._application,
            "applications/{state}": self._applications,
            "application/{id}": self._application,
            "nodes": self._nodes,
            "node/{node}": self._node,
            "placementrules": lambda r: _whole(lambda: config.placement_rules(self._partition(r))),
            "usage/users": partial(self._usage, "user"),
            "usage/user/{name}": partial(self._usage, "user"),
            "usage/groups": partial(self._usage, "group"),
            "usage/group/{name}": partial(self._usage, "group"),
        }
        bodies: dict[str, Callable[[web.Request], Body]] = {
            "/ws/v1/clusters": lambda _: _whole(self._clusters),
            "/ws/v1/partitions": lambda _: document(queues.partitions(records, self._started)),
            "/ws/v1/history/apps": lambda _: _whole(lambda: self._past("Applications")),
            "/ws/v1/history/containers": lambda _: _whole(lambda: self._past("Containers")),
            "/ws/v1/scheduler/healthcheck": lambda _: document(health.check(records)),
            "/ws/v1/scheduler/node-utilizations": lambda _: document(nodes.utilizations(records)),
            "/debug/fullstatedump": lambda _: self._state_dump(),
            **{f"/ws/v1/partition/{{partition}}/{path}": each for path, each in within.items()},
        }
        return [
            *(web.get(path, self._serving(body)) for path, body in bodies.items()),
            web.get("/ws/v1/config", self._config),
            web.post("/ws/v1/validate-conf", self._validate),
            web.get("/ws/v1/events/batch", self._events.batch),
            web.get("/ws/v1/events/stream", self._events.stream, allow_head=False),
            web.get("/ws/v1/metrics", self._serving(lambda _: self._metrics(), _PROMETHEUS)),
            web.get(
                "/debug/stack", self._serving(lambda _: _stacks(), "text/plain; charset=utf-8")
            ),
            web.get("/ws/v1/{name:stack|fullstatedump}", _moved),
        ]

    def _serving(self, body: Callable[[web.Request], Body], content_type: str = JSON) -> Handler:
        known: dict[object, list[str]] = {
            self._one_queue: ["subtree"],
            self._queue_applications: ["status"],
            self._applications: ["status"],
        }
        parameters = known.get(body, [])

        async def handle(request: web.Request) -> web.StreamResponse:
            send = self._answers.send
            return await send(request, body(request), *parameters, content_type=content_type)

        return handle

    # Finding what a path names

    def _partition(self, request: web.Request) -> Partition:
        name = request.match_info["partition"]
        for each in self._records.tree.config.partitions:
            if each.name == name:
                return each
        raise refusal(404, "Partition not found")

    def _is_used(self, request: web.Request) -> bool:
        """Partitions other than the default have queues, and nothing else."""
        return self._partition(request).name == DEFAULT_PARTITION

    def _tree(self, partition: Partition) -> QueueTree:
        tree = self._records.tree
        return tree if partition.name == DEFAULT_PARTITION else config.idle_tree(partition)

    def _queue(self, request: web.Request) -> Queue:
        tree, path = self._tree(self._partition(request)), request.match_info["queue"]
        if not all(map(QUEUE_NAME.fullmatch, path.split("."))):
            raise refusal(400, f"{path[:200]!r} is not a queue's path; {QUEUE_NAME_RULE}")
        if (queue := tree.queues.get(path.lower())) is None:
            raise refusal(404, "Queue not found")
        return queue

    def _active(self, request: web.Request) -> Mapping[str, App]:
        return self._records.active if self._is_used(request) else {}

    # Bodies

    def _describe(self, partition: Partition, queue: Queue, name: str, subtree: bool) -> Work[Json]:
        census = queues.Census({}, {})
        if partition.name == DEFAULT_PARTITION:
            census = yield from queues.take_census(self._records)
        return (yield from queues.queue_tree(queue, census, subtree=subtree, partition=name))

    def _whole_tree(self, partition: Partition) -> Body:
        root = self._tree(partition).root
        yield from document(self._describe(partition, root, partition.name, subtree=True))

    def _root_queue(self, request: web.Request) -> Body:
        yield from self._whole_tree(self._partition(request))

    def _one_queue(self, request: web.Request) -> Body:
        partition, queue = self._partition(request), self._queue(request)
        yield from document(self._describe(partition, queue, "", "subtree" in request.query))

    def _queue_applications(self, request: web.Request) -> Body:
        path = self._queue(request).path
        if request.match_info.get("state", "active").lower() != "active":
            raise refusal(400, "A queue holds only active applications")
        found = [app for app in self._active(request).values() if app.queue == path]
        yield from applications(_with_status(request, found), DEFAULT_PARTITION)

    def _applications(self, request: web.Request) -> Body:
        used, records = self._is_used(request), self._records
        match request.match_info["state"].lower():
            case "active":
                found = _with_status(request, list(records.active.values()))
            case "completed":
                found = list(records.completed)
            case "rejected":
                found = list(records.rejected.values())
            case _:
                raise refusal(400, "The state must be active, rejected or completed")
        yield from applications(found if used else [], DEFAULT_PARTITION)

    def _application(self, request: web.Request) -> Body:
        queue = self._queue(request) if "queue" in request.match_info else None
        app = self._active(request).get(request.match_info["id"])
        if app is None or (queue is not None and app.queue != queue.path):
            raise refusal(404, "Application not found")
        yield from application(app, DEFAULT_PARTITION)

    def _nodes(self, request: web.Request) -> Body:
        yield from nodes.nodes(self._records) if self._is_used(request) else array([])

    def _node(self, request: web.Request) -> Body:
        name = request.match_info["node"]
        if not self._is_used(request) or not self._records.engine.view.node(name):
            raise refusal(404, "Node not found")
        yield from nodes.node(self._records, name)

    def _usage(self, whose: queues.Whose, request: web.Request) -> Body:
        name, found = request.match_info.get("name"), []
        if self._is_used(request):
            found = yield from queues.usages(self._records, whose, name)
        if name is not None and not found:
            raise refusal(404, f"{whose.title()} not found")
        yield encode(found if name is None else found[0])

    def _clusters(self) -> list[Json]:
        build = {"buildVersion": version("moorage"), "rmId": self._records.cluster_id}
        return [
            {
                "startTime": nanos(self._started),
                "rmBuildInformation": [build | {"scheduler": "moorage"}],
                "partition": each.name,
                "clusterName": "kubernetes",
            }
            for each in self._records.tree.config.partitions
        ]

    def _past(self, what: str) -> list[Json]:
        return [
            {"timestamp": nanos(time), f"total{what}": str(pods if what == "Containers" else apps)}
            for time, apps, pods in self._history
        ]

    def _state_dump(self) -> Body:
        records = self._records
        in_force = records.tree.config
        level = logging.getLogger("moorage").getEffectiveLevel()
        apps = [*records.active.values(), *records.completed, *records.rejected.values()]
        of_default = record({"partitionName": DEFAULT_PARTITION}, nodesInfo=nodes.nodes(records))
        yield from record(
            sparse(
                timestamp=nanos(time.time()),
                appHistory=self._past("Applications"),
                containerHistory=self._past("Containers"),
                clusterInfo=self._clusters(),
                rmDiagnostics={"profiles": list(records.engine.profiles.by_name)},
                logLevel=logging.getLevelName(level).lower().removesuffix("ing"),
                config=config.as_json(in_force),
                placementRules=[
                    {"partition": each.name, "rules": config.placement_rules(each)}
                    for each in in_force.partitions
                ],
                eventStreams=self._events.streams,
            ),
            partitions=document(queues.partitions(records, self._started)),
            applications=applications(apps, DEFAULT_PARTITION),
            nodes=array([of_default]),
            queues=array(map(self._whole_tree, in_force.partitions)),
        )

    def _metrics(self) -> Body:
        yield from metrics.exposition(self._records, self.timings)
        yield self._own_metrics()

    async def _config(self, request: web.Request) -> web.StreamResponse:
        in_force = self._records.tree.config
        if "application/json" in request.headers.get("Accept", ""):
            return await self._answers.send(request, _whole(lambda: config.as_json(in_force)))
        body = map(config.as_yaml, [in_force])
        return await self._answers.send(request, body, content_type=_YAML)

    async def _validate(self, request: web.Request) -> web.Response:
        if self._validations >= _MOST_VALIDATIONS:
            raise refusal(503, "Too many documents are being checked", **{"Retry-After": "1"})
        self._validations += 1
        try:
            async with asyncio.timeout(_UPLOAD_SECONDS):
                text = await request.clone(client_max_size=MAX_DOCUMENT_BYTES + 1).read()
            verdict = await self._validator(partial(config.validate, text))
        except web.HTTPRequestEntityTooLarge:
            reason = f"larger than the limit of {MAX_DOCUMENT_BYTES >> 20} MiB"
            verdict = {"allowed": False, "reason": reason}
        except (TimeoutError, ConnectionError, web.RequestPayloadError):
            verdict = {"allowed": False, "reason": "the document did not arrive whole"}
        finally:
            self._validations -= 1
        return web.Response(body=encode(verdict), headers={"Content-Type": JSON})


def _whole(value: Callable[[], Any]) -> Body:
    yield encode(value())


def _with_status(request: web.Request, apps: list[App]) -> list[App]:
    status = request.query.get("status", "").lower()
    if status and status not in ACTIVE_STATES:
        raise refusal(400, f"The status must be one of {', '.join(ACTIVE_STATES)}")
    return [app for app in apps if app.state.lower() == status] if status else apps


async def _moved(request: web.Request) -> web.Response:
    raise web.HTTPMovedPermanently(f"/debug/{request.match_info['name']}")


def _stacks() -> Body:
    for thread, frame in sys._current_frames().items():
        yield f"Thread {thread}\n{''.join(traceback.format_stack(frame))}\n".encode()
    for task in asyncio.all_tasks():
        text = io.StringIO()
        print(f"Task {task.get_name()}", file=text)
        for frame in task.get_stack():
            traceback.print_stack(frame, limit=1, file=text)
        yield f"{text.getvalue()}\n".encode(errors="replace")
