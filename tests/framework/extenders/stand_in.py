"""An extender on loopback, and an engine whose questions really reach it."""

import inspect

from aiohttp import web

from moorage.engine.actions import Consult
from tests.support.world import World


def names(request):
    return request["NodeNames"] or [each["metadata"]["name"] for each in request["Nodes"]["items"]]


def only(*wanted, reason="node(s) lack the licence", key="FailedNodes"):
    def filter_(request):
        failed = {name: reason for name in names(request) if name not in wanted}
        return {"NodeNames": [name for name in names(request) if name in wanted], key: failed}

    return filter_


def approve(request):
    return {"NodeNameToMetaVictims": request["NodeNameToMetaVictims"]}


class Extender:
    def __init__(self, verbs):
        self.verbs = verbs
        self.calls = []

    async def start(self, lifetime, tls):
        app = web.Application(client_max_size=2**26)
        app.router.add_post("/scheduler/{verb}", self._handle)
        runner = web.AppRunner(app, shutdown_timeout=0.01, handler_cancellation=True)
        await runner.setup()
        lifetime.defer("extender", runner.cleanup)
        await web.TCPSite(runner, "127.0.0.1", 0, ssl_context=tls).start()
        self.url = f"{'https' if tls else 'http'}://127.0.0.1:{runner.addresses[0][1]}/scheduler"
        return self

    async def _handle(self, request):
        verb, body = request.match_info["verb"], await request.json()
        self.calls.append((verb, body))
        reply = self.verbs[verb](body)
        reply = await reply if inspect.isawaitable(reply) else reply
        return reply if isinstance(reply, web.Response) else web.json_response(reply)

    def asked(self, verb):
        return [body for each, body in self.calls if each == verb]

    def entry(self, *managed, **fields):
        """Its part of a KubeSchedulerConfiguration."""
        return {
            "urlPrefix": self.url,
            "nodeCacheCapable": True,
            "httpTimeout": "60s",
            "weight": 1,
            "managedResources": [{"name": name} for name in managed],
            **{f"{verb}Verb": verb for verb in self.verbs},
            **fields,
        }


class Asking(World):
    """`run` leaves questions open. `settle` has them all answered."""

    def __init__(self, *objects, extenders, **options):
        self.open = []
        super().__init__(*objects, settings={"extenders": extenders}, **options)

    async def start(self, lifetime):
        extenders = self.engine.profiles.default.extenders
        lifetime.defer("extenders", extenders.close)
        await extenders.start()
        return self

    def carry_out(self, action):
        if isinstance(action, Consult):
            self.open.append(action)
        super().carry_out(action)

    async def answer(self):
        action = self.open.pop(0)
        self.engine.consulted(action.attempt, await action.extenders.answer(action.questions))
        return self.run()

    async def settle(self, seconds=0):
        self.run(seconds)
        for _ in range(1000):
            if not self.open:
                return self
            await self.answer()
        raise AssertionError("the questions never ended")
