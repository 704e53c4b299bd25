"""Listening for the KV events that feed the precise prefix index."""

import asyncio
import logging
from typing import NamedTuple

import zmq
import zmq.asyncio

from moorage.router.service import Service
from moorage.routing.plugins.precise import PrecisePrefixProducer
from moorage.routing.pool import ModelServer, is_listed, join_address

log = logging.getLogger("moorage.route")

_RECONCILE_SECONDS = 0.25
_MAX_MESSAGE_BYTES = 64 * 2**20


class _Subscription(NamedTuple):
    plugin: str
    address: str
    topic: str
    server: ModelServer | None
    """Whom we connect to; or None if we listen, and topics say who is speaking."""


class KvEventFollower:
    """Keeps one socket for each subscription that the policy and the pool call for."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._tasks: dict[_Subscription, asyncio.Task[None]] = {}
        self._complaints: set[str] = set()

    async def run(self) -> None:
        context = zmq.asyncio.Context()
        try:
            while True:
                wanted = self._wanted()
                for key, task in list(self._tasks.items()):
                    if key not in wanted or task.done():
                        self._tasks.pop(key).cancel()
                for key in wanted - self._tasks.keys():
                    self._tasks[key] = self._service.in_background(self._follow(context, key))
                await asyncio.sleep(_RECONCILE_SECONDS)
        finally:
            if tasks := [task for task in self._tasks.values() if task.cancel()]:
                await asyncio.wait(tasks)
            context.destroy(linger=0)

    def _wanted(self) -> set[_Subscription]:
        wanted = set()
        for plugin in self._service.dispatcher.policy.roster.all(PrecisePrefixProducer):
            given = plugin.parameters.kv_events_config
            if given.zmq_endpoint:
                wanted.add(_Subscription(plugin.name, given.zmq_endpoint, given.topic_filter, None))
            if given.discover_pods or (given.discover_pods is None and not given.zmq_endpoint):
                for server in self._service.pool.servers:
                    port = given.pod_discovery_config.socket_port + server.location.rank
                    address = f"tcp://{join_address(server.location.host, port)}"
                    wanted.add(_Subscription(plugin.name, address, given.topic_filter, server))
        return wanted

    async def _follow(self, context: zmq.asyncio.Context, subscription: _Subscription) -> None:
        with context.socket(zmq.SUB) as socket:
            socket.linger, socket.maxmsgsize = 0, _MAX_MESSAGE_BYTES
            socket.ipv6 = "[" in subscription.address
            socket.subscribe(subscription.topic)
            try:
                (socket.connect if subscription.server else socket.bind)(subscription.address)
            except zmq.ZMQError as error:
                self._complain(f"cannot get KV events at {subscription.address}: {error}")
                return
            while True:
                frames = await socket.recv_multipart()
                try:
                    self._apply(subscription, frames)
                except ValueError as error:
                    self._complain(f"ignoring KV events at {subscription.address}", str(error))
                await asyncio.sleep(0)  # receiving does not yield while messages are waiting

    def _apply(self, subscription: _Subscription, frames: list[bytes]) -> None:
        topic, sequence, payload = frames
        server = subscription.server or self._speaker(topic)
        plugin = self._service.dispatcher.policy.roster.plugins.get(subscription.plugin)
        if server is not None and isinstance(plugin, PrecisePrefixProducer):
            plugin.apply(server, int.from_bytes(sequence, "big"), payload)

    def _speaker(self, topic: bytes) -> ModelServer | None:
        """`kv@<pod>@<model>` names the pod by its address, with or without a port, or its name."""
        _, pod, *_ = topic.decode().split("@")
        names, addresses = (pod, f"{pod}-rank-0"), frozenset([pod])
        servers = self._service.pool.servers
        return next((m for m in servers if m.name in names or is_listed(m, addresses)), None)

    def _complain(self, message: str, detail: str = "") -> None:
        if message not in self._complaints:
            self._complaints.add(message)
            log.warning("%s%s", message, detail and f": {detail[:200]}")
