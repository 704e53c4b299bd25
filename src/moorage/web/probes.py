"""Health and metrics routes, in the forms that Kubernetes' own components serve."""

from collections.abc import Callable, Mapping

from aiohttp import web
from prometheus_client import CollectorRegistry
from prometheus_client.exposition import choose_encoder

Check = Callable[[], str | None]
"""Returns what is wrong, or nothing if all is well."""


def health_routes(
    *, live: Mapping[str, Check] | None = None, ready: Mapping[str, Check] | None = None
) -> list[web.RouteDef]:
    """/livez and /healthz run the `live` checks; /readyz runs those and the `ready` ones."""
    live = {"ping": lambda: None, **(live or {})}
    return [
        *_check_routes("livez", live),
        *_check_routes("healthz", live),
        *_check_routes("readyz", {**live, **(ready or {})}),
    ]


def _check_routes(probe: str, checks: Mapping[str, Check]) -> list[web.RouteDef]:
    async def answer(request: web.Request) -> web.Response:
        only = request.match_info.get("check")
        if only is not None and only not in checks:
            raise web.HTTPNotFound
        excluded = request.query.getall("exclude", [])
        problems = {name: checks[name]() for name in ([only] if only else checks)}
        lines = [
            f"[-]{name} failed: {problem}" if problem else f"[+]{name} ok"
            for name, problem in problems.items()
            if name not in excluded
        ]
        if any(line.startswith("[-]") for line in lines):
            return web.Response(status=500, text="\n".join([*lines, f"{probe} check failed\n"]))
        if "verbose" in request.query:
            return web.Response(text="\n".join([*lines, f"{probe} check passed\n"]))
        return web.Response(text="ok")

    return [web.get(f"/{probe}", answer), web.get(f"/{probe}/{{check}}", answer)]


def metrics_route(registry: CollectorRegistry) -> web.RouteDef:
    async def answer(request: web.Request) -> web.Response:
        encode, content_type = choose_encoder(request.headers.get("Accept", ""))
        return web.Response(body=encode(registry), headers={"Content-Type": content_type})

    return web.get("/metrics", answer)
