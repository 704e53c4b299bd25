"""The gRPC servers: ext_proc, with TLS unless told otherwise, and health in plain text."""

import asyncio
import logging
import ssl
from collections.abc import AsyncIterator
from pathlib import Path
from time import monotonic
from typing import Any

import grpc
from envoy.service.ext_proc.v3.external_processor_pb2 import ProcessingRequest, ProcessingResponse
from grpc_health.v1.health_pb2 import HealthCheckRequest, HealthCheckResponse

from moorage.lifetime import Lifetime
from moorage.objects.documents import read_file
from moorage.objects.errors import InputError, MoorageError
from moorage.router.ext_proc import Context, Stream
from moorage.router.options import Grpc, RouterOptions
from moorage.router.service import Service
from moorage.routing.refusal import SHUTTING_DOWN, Refusal
from moorage.web.server import Address
from moorage.web.tls import self_signed_pem

log = logging.getLogger("moorage.route")

_SERVICE = "envoy.service.ext_proc.v3.ExternalProcessor"
# A gateway goes on sending until it has heard that we are not ready.
_QUIET_SECONDS = 2.0
_WATCH_POLL_SECONDS = 0.25
_STOP_SECONDS = 1.0


class ExtProcServer:
    def __init__(self, service: Service, options: RouterOptions) -> None:
        assert options.grpc is not None
        self._service = service
        self._all_options = options
        self._options = options.grpc
        self._limits = options.limits
        self._elected = options.cluster is not None and options.cluster.leader_election
        self._streams: set[Stream] = set()
        self._last_start = float("-inf")

    async def start(self, lifetime: Lifetime) -> tuple[Address, Address]:
        """Returns the addresses of ext_proc and of health."""
        options = self._options
        process = grpc.stream_stream_rpc_method_handler(
            self._process, ProcessingRequest.FromString, ProcessingResponse.SerializeToString
        )
        codec: Any = HealthCheckRequest.FromString, HealthCheckResponse.SerializeToString
        health = grpc.method_handlers_generic_handler(
            "grpc.health.v1.Health",
            {
                "Check": grpc.unary_unary_rpc_method_handler(self._check, *codec),
                "Watch": grpc.unary_stream_rpc_method_handler(self._watch, *codec),
            },
        )
        handlers = [grpc.method_handlers_generic_handler(_SERVICE, {"Process": process}), health]
        credentials = _credentials(options) if options.secure else None
        health_address = await self._serve(lifetime, options.health_address, [health], None)
        address = await self._serve(lifetime, options.address, handlers, credentials)
        lifetime.defer("ext_proc streams", self._refuse_all)
        lifetime.spawn("ext_proc's timeouts", self._sweep())
        return address, health_address

    @property
    def busy(self) -> bool:
        return bool(self._streams) or monotonic() - self._last_start < _QUIET_SECONDS

    async def _serve(
        self,
        lifetime: Lifetime,
        address: Address,
        handlers: list[grpc.GenericRpcHandler],
        credentials: grpc.ServerCredentials | None,
    ) -> Address:
        receive = self._options.max_receive_bytes or self._limits.body_bytes + 2**20
        settings = {
            "grpc.so_reuseport": 0,  # or a second router would quietly take half of the traffic
            "grpc.enable_channelz": 0,  # counts each message, for a service that we do not offer
            "grpc.max_receive_message_length": min(receive, 2**31 - 1),
            "grpc.max_send_message_length": min(self._options.max_send_bytes, 2**31 - 1) or -1,
        }
        server = grpc.aio.server(handlers=handlers, options=list(settings.items()))
        try:
            if credentials is None:
                port = server.add_insecure_port(str(address))
            else:
                port = server.add_secure_port(str(address), credentials)
        except RuntimeError:
            raise MoorageError(f"cannot listen on {address}; is the port in use?") from None
        await server.start()
        lifetime.defer(f"gRPC server on {address}", lambda: server.stop(_STOP_SECONDS))
        return Address(address.host, port)

    async def _process(self, _: object, context: Context) -> None:
        stream = Stream(self._service, self._all_options, context)
        self._streams.add(stream)
        self._last_start = monotonic()
        try:
            await stream.run()
        finally:
            self._streams.discard(stream)

    async def _sweep(self) -> None:
        while True:
            await asyncio.sleep(self._limits.check_seconds)
            for stream in list(self._streams):
                stream.check_time(monotonic())

    def _refuse_all(self) -> None:
        for stream in list(self._streams):
            stream.give_up(Refusal(503, "the router is shutting down", SHUTTING_DOWN))

    def _health(self, name: str) -> HealthCheckResponse:
        if self._elected and name not in ("", "liveness", "readiness", _SERVICE):
            return HealthCheckResponse(status=HealthCheckResponse.SERVICE_UNKNOWN)
        if name == "liveness" or self._service.ready:
            return HealthCheckResponse(status=HealthCheckResponse.SERVING)
        return HealthCheckResponse(status=HealthCheckResponse.NOT_SERVING)

    async def _check(self, request: HealthCheckRequest, _: Context) -> HealthCheckResponse:
        return self._health(request.service)

    async def _watch(
        self, request: HealthCheckRequest, _: Context
    ) -> AsyncIterator[HealthCheckResponse]:
        told = None
        while True:
            if (health := self._health(request.service)) != told:
                yield (told := health)
            await asyncio.sleep(_WATCH_POLL_SECONDS)


def _credentials(options: Grpc) -> grpc.ServerCredentials:
    folder = options.cert_path
    if folder is None:
        pem = self_signed_pem()
        key_start = pem.index(b"-----BEGIN PRIVATE KEY")
        return grpc.ssl_server_credentials([(pem[key_start:], pem[:key_start])])
    pair = _read_pair(folder)
    if not options.cert_reload:
        return grpc.ssl_server_credentials([pair])

    def renewed() -> grpc.ServerCertificateConfiguration | None:
        """Called for each new connection."""
        nonlocal pair
        try:
            before, pair = pair, _read_pair(folder)
        except InputError as error:
            log.warning("keeping the old serving certificate: %s", error)
            return None
        return None if pair == before else grpc.ssl_server_certificate_configuration([pair])

    first = grpc.ssl_server_certificate_configuration([pair])
    return grpc.dynamic_ssl_server_credentials(first, renewed)  # type: ignore[arg-type]


def _read_pair(folder: Path) -> tuple[bytes, bytes]:
    key, certificate = folder / "tls.key", folder / "tls.crt"
    pair = read_file(key), read_file(certificate)
    try:  # gRPC would report a bad pair as a port in use
        ssl.SSLContext(ssl.PROTOCOL_TLS_SERVER).load_cert_chain(certificate, key, password="")
    except OSError as error:
        raise InputError(f"cannot use {certificate} with the key in {key}: {error}") from None
    return pair
