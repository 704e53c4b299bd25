"""Listening for the KV events that feed the precise prefix index, and asking for missed ones."""

import asyncio
import logging
from typing import NamedTuple

import zmq
import zmq.asyncio

from moorage.lifetime import cancel_all
from moorage.router.service import Service
from moorage.routing.kv_mirror import KvMirror
from moorage.routing.plugins.precise import PrecisePrefixProducer
from moorage.routing.pool import ModelServer, is_listed, join_address

log = logging.getLogger("moorage.route")

_RECONCILE_SECONDS = 0.25
_MAX_MESSAGE_BYTES = 64 * 2**20
# What does not fit is dropped, and so becomes a gap.
_MAX_WAITING_BYTES = 64 * 2**20
_REPLAY_SILENCE_SECONDS = 2.0
_END_OF_REPLAY = b"\xff" * 8


class _Subscription(NamedTuple):
    plugin: str
    address: str
    topic: str
    server: ModelServer | None
    """Whom we connect to; or None if we listen, and servers connect to us."""


class _Source(NamedTuple):
    plugin: str
    server: ModelServer
    replay_address: str


class KvEventFollower:
    """Keeps the sockets that the policy and the pool call for, and a feed for each server."""

    def __init__(self, service: Service) -> None:
        self._service = service
        self._context = zmq.asyncio.Context()
        self._tasks: dict[_Subscription | _Source, asyncio.Task[None]] = {}
        self._inboxes: dict[tuple[str, ModelServer], asyncio.Queue[tuple[int, bytes]]] = {}
        self._waiting_bytes = 0
        self._complaints: set[str] = set()

    async def run(self) -> None:
        try:
            while True:
                wanted = self._wanted()
                ended = [
                    key for key, task in self._tasks.items() if key not in wanted or task.done()
                ]
                await cancel_all([self._tasks.pop(key) for key in ended])
                for key in wanted - self._tasks.keys():
                    work = self._feed(key) if isinstance(key, _Source) else self._listen(key)
                    self._tasks[key] = self._service.in_background(work)
                await asyncio.sleep(_RECONCILE_SECONDS)
        finally:
            await cancel_all(self._tasks.values())
            self._context.destroy(linger=0)

    def _wanted(self) -> set[_Subscription | _Source]:
        wanted: set[_Subscription | _Source] = set()
        for plugin in self._service.dispatcher.policy.roster.all(PrecisePrefixProducer):
            given = plugin.parameters.kv_events_config
            ports = given.pod_discovery_config
            if given.zmq_endpoint:
                wanted.add(_Subscription(plugin.name, given.zmq_endpoint, given.topic_filter, None))
            for server in self._service.pool.servers:
                wanted.add(_Source(plugin.name, server, _address(server, ports.replay_socket_port)))
                if given.discover_pods or (given.discover_pods is None and not given.zmq_endpoint):
                    address = _address(server, ports.socket_port)
                    wanted.add(_Subscription(plugin.name, address, given.topic_filter, server))
        return wanted

    def _socket(self, kind: int, address: str) -> zmq.asyncio.Socket:
        socket = self._context.socket(kind)
        socket.linger, socket.maxmsgsize, socket.ipv6 = 0, _MAX_MESSAGE_BYTES, "[" in address
        return socket

    async def _listen(self, subscription: _Subscription) -> None:
        with self._socket(zmq.SUB, subscription.address) as socket:
            socket.subscribe(subscription.topic)
            try:
                (socket.connect if subscription.server else socket.bind)(subscription.address)
            except zmq.ZMQError as error:
                self._complain(f"cannot get KV events at {subscription.address}: {error}")
                return
            while True:
                frames = await socket.recv_multipart(copy=False)
                server = subscription.server or self._speaker(frames[0])
                if len(frames) != 3 or server is None:
                    why = "they are malformed, or from no endpoint of the pool"
                    self._complain(f"ignoring KV events at {subscription.address}: {why}")
                elif self._waiting_bytes < _MAX_WAITING_BYTES and (
                    inbox := self._inboxes.get((subscription.plugin, server))
                ):
                    self._waiting_bytes += len(frames[2])
                    inbox.put_nowait((int.from_bytes(frames[1].bytes), frames[2].bytes))
                await asyncio.sleep(0)  # receiving does not yield while messages are waiting

    def _speaker(self, topic: zmq.Frame) -> ModelServer | None:
        """The pod that `kv@<pod>@<model>` names by address or name; else the caller."""
        servers = self._service.pool.servers
        if pod := b"".join(topic.bytes.split(b"@")[1:2]).decode(errors="replace"):
            names, addresses = (pod, f"{pod}-rank-0"), frozenset([pod])
            return next((s for s in servers if s.name in names or is_listed(s, addresses)), None)
        if len(servers) > 1:
            try:
                caller = frozenset([str(topic.get("Peer-Address"))])
            except zmq.ZMQError:
                return None
            servers = [each for each in servers if is_listed(each, caller)]
        return servers[0] if len(servers) == 1 else None

    async def _feed(self, source: _Source) -> None:
        """Apply one server's messages in order, with any that were missed before them."""
        inbox = self._inboxes[source[:2]] = asyncio.Queue()
        try:
            replayed = await self._replay(source, self._mirror(source).next_sequence)
            while True:
                sequence, payload = await inbox.get()
                self._waiting_bytes -= len(payload)
                expected = self._mirror(source).next_sequence
                if sequence != expected and sequence not in replayed and sequence:
                    # A number lower than the last means that the server has restarted.
                    replayed = await self._replay(source, expected if sequence > expected else 0)
                if sequence in replayed and self._mirror(source).next_sequence:
                    replayed = range(sequence + 1, replayed.stop)
                else:
                    replayed = range(0)
                    self._apply(source, sequence, payload)
        finally:
            del self._inboxes[source[:2]]
            while not inbox.empty():
                self._waiting_bytes -= len(inbox.get_nowait()[1])

    async def _replay(self, source: _Source, start: int) -> range:
        """Ask for what the server still has from `start` on. Returns the numbers now dealt with."""
        if not source.replay_address:
            return range(0)
        stop = start
        with self._socket(zmq.DEALER, source.replay_address) as socket:
            try:
                socket.connect(source.replay_address)
                await socket.send_multipart([b"", start.to_bytes(8)])
                while True:
                    async with asyncio.timeout(_REPLAY_SILENCE_SECONDS):
                        *_, number, payload = await socket.recv_multipart()  # some send the topic
                    if number == _END_OF_REPLAY:
                        break
                    self._apply(source, int.from_bytes(number), payload)
                    stop = int.from_bytes(number) + 1
                    await asyncio.sleep(0)
            except (TimeoutError, ValueError, zmq.ZMQError):
                self._complain(f"no replay of KV events from {source.replay_address}")
        return range(start, stop)

    def _mirror(self, source: _Source) -> KvMirror:
        plugin = self._service.dispatcher.policy.roster.plugins.get(source.plugin)
        # A reload may have removed the plugin, a moment before this feed is ended.
        return (
            plugin.mirror(source.server)
            if isinstance(plugin, PrecisePrefixProducer)
            else KvMirror(1)
        )

    def _apply(self, source: _Source, sequence: int, payload: bytes) -> None:
        try:
            self._mirror(source).apply(sequence, payload)
        except ValueError as error:
            self._complain(f"ignoring KV events from {source.server.name}", str(error))

    def _complain(self, message: str, detail: str = "") -> None:
        if message not in self._complaints:
            self._complaints.add(message)
            log.warning("%s%s", message, detail and f": {detail[:200]}")


def _address(server: ModelServer, port: int) -> str:
    """Each data-parallel rank of a pod takes the next port. Empty if there is no such socket."""
    place = server.location
    return f"tcp://{join_address(place.host, port + place.rank)}" if port > 0 else ""
