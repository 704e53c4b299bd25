"""The page of a real `moorage run`, while things go wrong around it."""

import asyncio
import signal

from playwright.async_api import expect

from tests.support.browser import chromium, open_tab, sees, watched_page
from tests.support.faults import Proxy, hold, refuse
from tests.support.sandbox import node, pod, priority_class


async def test_it_tells_of_a_refused_eviction_a_lost_api_server_and_a_hung_scheduler(cluster):
    proxy = await Proxy(cluster).start()
    proxy.inject("DELETE .*/low", refuse(403, "a webhook says no"))
    await cluster.apply(node("n1", cpu="1"), priority_class("high", 10))
    await cluster.apply(pod("low", "1", nodeName="n1", terminationGracePeriodSeconds=0))
    moorage = await cluster.run_moorage("--leader-elect=false", server=proxy.url)
    await cluster.apply(pod("high", "1", priorityClassName="high"))
    async with chromium() as browser, watched_page(browser) as page:
        await page.goto(moorage.url)
        await sees(page, "#latest", "default/low could not be evicted", "a webhook says no")
        await sees(page, "#tiles", "Pods preempted0")
        await open_tab(page, "Jobs")
        await sees(page, 'tr[data-key="default/low"]', "Eviction refused")
        proxy.heal()
        await open_tab(page, "Preemptions")
        await sees(page, "#preemptions", "1 pod evicted", "default/low gave way to default/high")

        proxy.inject("", hold(back := asyncio.Event()))
        proxy.pause("pods")
        await sees(page, "#status", "Cut off")
        await sees(page, ".banner", "This is not up to date", "cannot follow the API server")
        assert (await moorage.get("/readyz"))[0] == 200  # the watches have not noticed yet
        back.set()
        proxy.resume("pods")
        await sees(page, "#status", "Live")

        moorage.process.send_signal(signal.SIGSTOP)
        try:
            await sees(page, "#status", "Unreachable")
        finally:
            moorage.process.send_signal(signal.SIGCONT)
        await expect(page.locator(".banner")).to_have_count(0)
