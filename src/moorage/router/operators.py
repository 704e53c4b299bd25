"""Who may read the metrics port's pages that name tenants."""

from aiohttp import web

from moorage.kube.client import connect
from moorage.kube.credentials import load_credentials
from moorage.lifetime import Lifetime
from moorage.router.options import RouterOptions
from moorage.router.pages import Gate
from moorage.routing.refusal import Refusal
from moorage.web.access import Reviewer
from moorage.web.guard import is_local

# Anyone can make us ask the API server, with one invented token after another.
_REVIEWS_PER_SECOND = 20


async def operators_gate(lifetime: Lifetime, options: RouterOptions) -> Gate:
    reviewer = None
    if options.metrics_auth or (options.metrics_auth is None and options.cluster is not None):
        credentials = load_credentials(options.kubeconfig)
        rate = _REVIEWS_PER_SECOND
        client = await connect(lifetime, credentials, qps=rate, burst=rate)
        reviewer = Reviewer(client.request, client.request, remember_seconds=60)

    async def gate(request: web.Request) -> bool:
        if options.metrics_client_ca and not request.get_extra_info("peercert"):
            raise Refusal(401, "this page needs a client certificate")
        if reviewer is not None:
            await reviewer.check(request)
        elif options.metrics_auth is None and not options.metrics_client_ca:
            return is_local(request)  # nobody else can vouch for the caller
        return True

    return gate
