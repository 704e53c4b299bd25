"""The page, what it asks for, and `/moorage/v1/explain`.

Nothing is under `/api`, which Kubernetes lets every authenticated caller read, and so would our
HTTPS port.
"""

from collections.abc import Callable
from functools import cache

from aiohttp import web
from msgspec.structs import asdict

from moorage.engine.view import View
from moorage.web.answers import Answers, Body, array, encode, record, refusal
from moorage.web.dashboard.building import build_page
from moorage.web.dashboard.model import Pulse, Source
from moorage.web.dashboard.nodes import node_detail
from moorage.web.dashboard.page import render
from moorage.web.dashboard.recent import Recent
from moorage.web.explaining import explain, explain_with_fellows
from moorage.web.pacing import Work
from moorage.web.trials import Trials

_MOST_NAMES = 100
_JOBS_AT_ONCE = 200


def dashboard_routes(
    view: View,
    recent: Recent,
    answers: Answers,
    source: Callable[[], Source],
    now: Callable[[], float],
    cut_off: Callable[[], str | None],
) -> list[web.RouteDef]:
    the_page, trials = cache(render), Trials(view, answers)

    async def page(request: web.Request) -> web.Response:
        html, policy = the_page()
        headers = {"Content-Security-Policy": policy, "Referrer-Policy": "no-referrer"}
        return web.Response(body=html, content_type="text/html", charset="utf-8", headers=headers)

    def state(request: web.Request) -> Body:
        version = recent.version
        found = yield from build_page(view, source(), now())
        recent.add_to(found)
        jobs, found.version = found.jobs, version
        rest = {name: value for name, value in asdict(found).items() if name != "jobs"}
        starts = range(0, len(jobs), _JOBS_AT_ONCE)
        parts = (iter([encode(jobs[at : at + _JOBS_AT_ONCE])[1:-1]]) for at in starts)
        yield from record(rest, jobs=array(parts))

    async def pulse(request: web.Request) -> web.Response:
        """Like a probe, it never waits its turn: a late answer has to mean trouble."""
        answers.check_ready()
        found = Pulse(now(), recent.version, cut_off() or "")
        return web.Response(body=encode(found), content_type="application/json")

    def node(request: web.Request) -> Body:
        if (found := node_detail(view, request.query.get("name", ""))) is None:
            raise refusal(404, "Node not found")
        yield encode(found)

    async def why(request: web.Request) -> web.StreamResponse:
        work = explain_with_fellows(view, request.query.get("pod", ""))
        return await trials.send(request, work, "pod")

    async def explanation(request: web.Request) -> web.StreamResponse:
        pods, jobs = request.query.getall("pod", []), request.query.getall("job", [])
        if len(pods) + len(jobs) > _MOST_NAMES:
            raise refusal(400, f"--pod and --job: name at most {_MOST_NAMES} at once")

        def work() -> Work[object]:
            return (yield from explain(view, recent.evictions, pods, jobs)).as_json()

        return await trials.send(request, work(), "pod", "job")

    def serving(path: str, body: Callable[[web.Request], Body], *parameters: str) -> web.RouteDef:
        async def handle(request: web.Request) -> web.StreamResponse:
            return await answers.send(request, body(request), *parameters)

        return web.get(path, handle)

    return [
        web.get("/", page),
        web.get("/moorage/dashboard/pulse", pulse),
        serving("/moorage/dashboard/view", state),
        serving("/moorage/dashboard/node", node, "name"),
        web.get("/moorage/dashboard/why", why),
        web.get("/moorage/v1/explain", explanation),
    ]
