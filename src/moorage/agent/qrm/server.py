"""Serving QRM on sockets in kubelet's plugin registry, where kubelet finds them."""

import asyncio
import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import grpc
from google.protobuf.message import DecodeError

from moorage.agent.events import Events
from moorage.agent.protos import Message
from moorage.agent.qrm.messages import PLUGIN_SERVICE, REGISTRATION_SERVICE, qrm
from moorage.agent.qrm.plugin import RESOURCE, QrmPlugin
from moorage.cpus.request import PodRequest, Refusal
from moorage.lifetime import Lifetime
from moorage.objects.errors import MoorageError

log = logging.getLogger(__name__)

SOCKET_NAME = "moorage-cpu.sock"
# kubelet gives up on a call after as long.
CALL_SECONDS = 10.0
# A pod's annotations are at most 256 KiB. These two bound the bytes held for calls.
MAX_REQUEST_BYTES = 512 << 10
MAX_CALLS = 32
_OPTIONS = (
    ("grpc.max_receive_message_length", MAX_REQUEST_BYTES),
    ("grpc.max_concurrent_streams", MAX_CALLS),
    ("grpc.server_handshake_timeout_ms", int(1000 * CALL_SECONDS)),
    ("grpc.max_allowed_incoming_connections", MAX_CALLS),
)
_Handler = Callable[[Message], Awaitable[Message]]


async def serve_qrm(lifetime: Lifetime, folder: Path, plugin: QrmPlugin, events: Events) -> None:
    socket = folder / SOCKET_NAME

    async def info(request: Message) -> Message:
        return qrm.PluginInfo(
            type="ResourcePlugin",
            name=RESOURCE,
            endpoint=str(socket),
            supported_versions=["v1alpha1"],
        )

    registration: dict[str, tuple[Message, _Handler]] = {
        "GetInfo": (qrm.Empty, info),
        "NotifyRegistrationStatus": (qrm.RegistrationStatus, _registered),
    }
    methods: dict[str, tuple[Message, _Handler]] = {
        "GetResourcePluginOptions": (qrm.Empty, plugin.options),
        "GetTopologyHints": (qrm.Request, plugin.hints),
        "Allocate": (qrm.Request, plugin.allocate),
        "PreStartContainer": (qrm.Empty, plugin.pre_start),
        "RemovePod": (qrm.ContainerName, plugin.remove_pod),
        "GetResourcesAllocation": (qrm.Empty, plugin.all_allocations),
        "GetTopologyAwareResources": (qrm.ContainerName, plugin.held),
        "GetTopologyAwareAllocatableResources": (qrm.Empty, plugin.supply),
    }
    services = {REGISTRATION_SERVICE: registration, PLUGIN_SERVICE: methods}
    handlers = [_service(name, each, events) for name, each in services.items()]
    server = grpc.aio.server(handlers=handlers, options=_OPTIONS, maximum_concurrent_rpcs=MAX_CALLS)
    # Setting the mode afterwards would leave a moment in which anybody could connect.
    umask = os.umask(0o077)
    try:
        folder.mkdir(parents=True, exist_ok=True)  # noqa: ASYNC240
        server.add_insecure_port(f"unix:{socket}")
    except (OSError, RuntimeError) as error:
        raise MoorageError(f"cannot serve QRM on {socket}: {error}") from None
    finally:
        os.umask(umask)
    lifetime.defer(f"QRM server on {socket}", lambda: server.stop(grace=1))
    await server.start()
    log.info("serving QRM on %s", socket)


async def _registered(status: Message) -> Message:
    if status.plugin_registered:
        log.info("registered with kubelet")
    else:
        log.error("kubelet refused the plugin; only its kubewharf fork has QRM: %s", status.error)
    return qrm.Empty()


def _service(name: str, methods: Mapping[str, tuple[Message, _Handler]], events: Events) -> Any:
    def unary(kind: Message, handle: _Handler) -> Any:
        async def answer(_: object, context: Any) -> Message:
            request = kind()
            try:
                async with asyncio.timeout(CALL_SECONDS):
                    data = await context.read()
                request = kind.FromString(b"" if data is grpc.aio.EOF else data)
                return await handle(request)
            except Refusal as refusal:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
            except TimeoutError:
                await context.abort(grpc.StatusCode.DEADLINE_EXCEEDED, "the request never came")
            except (ValueError, DecodeError) as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))
            except Exception as error:
                if kind is not qrm.Request:
                    raise  # gRPC logs it, and fails this call alone
                pod = PodRequest(
                    request.pod_uid, (), False, request.pod_namespace, request.pod_name
                )
                events.failed(pod, error)
                await context.abort(grpc.StatusCode.INTERNAL, repr(error))

        # On the wire this is the same as a unary call, for whose request gRPC would wait for ever.
        return grpc.stream_unary_rpc_method_handler(
            answer, response_serializer=lambda message: message.SerializeToString()
        )

    handlers = {method: unary(*how) for method, how in methods.items()}
    return grpc.method_handlers_generic_handler(name, handlers)
