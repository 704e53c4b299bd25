"""Serving QRM on sockets in kubelet's plugin registry, where kubelet finds them."""

import logging
import os
from collections.abc import Awaitable, Callable, Mapping
from pathlib import Path
from typing import Any

import grpc

from moorage.agent.protos import Message
from moorage.agent.qrm.messages import PLUGIN_SERVICE, REGISTRATION_SERVICE, qrm
from moorage.agent.qrm.plugin import RESOURCE, QrmPlugin
from moorage.cpus.request import Refusal
from moorage.lifetime import Lifetime
from moorage.objects.errors import MoorageError

log = logging.getLogger(__name__)

SOCKET_NAME = "moorage-cpu.sock"
_Handler = Callable[[Message], Awaitable[Message]]


async def serve_qrm(lifetime: Lifetime, folder: Path, plugin: QrmPlugin) -> None:
    socket = folder / SOCKET_NAME

    async def info(request: Message) -> Message:
        return qrm.PluginInfo(
            type="ResourcePlugin",
            name=RESOURCE,
            endpoint=str(socket),
            supported_versions=["v1alpha1"],
        )

    registration = {
        "GetInfo": (qrm.Empty, info),
        "NotifyRegistrationStatus": (qrm.RegistrationStatus, _registered),
    }
    methods = {
        "GetResourcePluginOptions": (qrm.Empty, plugin.options),
        "GetTopologyHints": (qrm.Request, plugin.hints),
        "Allocate": (qrm.Request, plugin.allocate),
        "PreStartContainer": (qrm.Empty, plugin.pre_start),
        "RemovePod": (qrm.ContainerName, plugin.remove_pod),
        "GetResourcesAllocation": (qrm.Empty, plugin.all_allocations),
        "GetTopologyAwareResources": (qrm.ContainerName, plugin.held),
        "GetTopologyAwareAllocatableResources": (qrm.Empty, plugin.supply),
    }
    server = grpc.aio.server(
        handlers=[_service(REGISTRATION_SERVICE, registration), _service(PLUGIN_SERVICE, methods)]
    )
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


def _service(name: str, methods: Mapping[str, tuple[Message, _Handler]]) -> Any:
    def unary(kind: Message, handle: _Handler) -> Any:
        async def answer(request: Message, context: Any) -> Message:
            try:
                return await handle(request)
            except Refusal as refusal:
                await context.abort(grpc.StatusCode.FAILED_PRECONDITION, str(refusal))
            except ValueError as error:
                await context.abort(grpc.StatusCode.INVALID_ARGUMENT, str(error))

        return grpc.unary_unary_rpc_method_handler(
            answer, kind.FromString, lambda message: message.SerializeToString()
        )

    handlers = {method: unary(*how) for method, how in methods.items()}
    return grpc.method_handlers_generic_handler(name, handlers)
