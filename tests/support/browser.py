"""A real browser, and ways to read the dashboard in it."""

import shutil
from contextlib import asynccontextmanager

from playwright.async_api import async_playwright, expect

from tests.support.sandbox import TIMEOUT_SECONDS

expect.set_options(timeout=TIMEOUT_SECONDS * 1000)


@asynccontextmanager
async def chromium():
    """The system's, or else the one that `playwright install chromium` fetched."""
    program = next(filter(None, map(shutil.which, ["chromium", "chromium-browser"])), None)
    async with async_playwright() as playwright:
        browser = await playwright.chromium.launch(executable_path=program)
        yield browser
        await browser.close()


@asynccontextmanager
async def watched_page(browser):
    """Fails on a script's error or a breach of the policy. `requests` lists all URLs."""
    page = await browser.new_page(viewport={"width": 1400, "height": 900}, timezone_id="UTC")
    page.set_default_timeout(TIMEOUT_SECONDS * 1000)
    page.requests, page.problems = [], []
    page.on("request", lambda request: page.requests.append(request.url))
    page.on("pageerror", lambda error: page.problems.append(error.stack))
    page.on("dialog", lambda dialog: page.problems.append(dialog.message))
    page.on("console", lambda line: "Policy" in line.text and page.problems.append(line.text))
    yield page
    await page.close()
    assert page.problems == []


async def sees(page, selector, *texts):
    for text in texts:
        await expect(page.locator(selector).first).to_contain_text(text)


async def lists(page, selector, *names):
    """Waits until these are the jobs in a panel, in this order."""
    await expect(page.locator(f"{selector} [data-row]")).to_have_text(list(names))


async def open_tab(page, name):
    await page.locator("#tabs a", has_text=name).click()


async def search(page, text):
    await page.get_by_label("Filter").fill(text)
