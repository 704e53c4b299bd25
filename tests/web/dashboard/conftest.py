import shutil

import pytest_asyncio
from playwright.async_api import async_playwright, expect

from tests.support.sandbox import TIMEOUT_SECONDS

expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


@pytest_asyncio.fixture(scope="module", loop_scope="module")
async def browser():
    """The system's Chromium, or else the one that `playwright install chromium` fetched."""
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        yield browser
        await browser.close()


@pytest_asyncio.fixture(loop_scope="module")
async def page(browser):
    """Fails the test on a script's error or a breach of the policy. `requests` lists all URLs."""
    page = await browser.new_page(viewport={"width": 1400, "height": 900})
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    page.requests, page.problems = [], []
    page.on("request", lambda request: page.requests.append(request.url))
    page.on("pageerror", lambda error: page.problems.append(error.stack))
    page.on("dialog", lambda dialog: page.problems.append(dialog.message))
    page.on("console", lambda line: "Policy" in line.text and page.problems.append(line.text))
    yield page
    await page.close()
    assert page.problems == []
