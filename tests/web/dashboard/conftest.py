import pytest_asyncio

from tests.support.browser import chromium, watched_page


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def browser():
    async with chromium() as browser:
        yield browser


@pytest_asyncio.fixture(loop_scope="session")
async def page(browser):
    async with watched_page(browser) as page:
        yield page
