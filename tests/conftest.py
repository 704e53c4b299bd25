import compileall
from pathlib import Path

import pytest
from hypothesis import HealthCheck, settings

import moorage
from tests.support import TEST_DATA

pytest_plugins = ["tests.support.sandbox", "tests.support.postgres"]

settings.register_profile(
    "seeded",
    derandomize=True,
    deadline=None,
    database=None,
    suppress_health_check=list(HealthCheck),
)
settings.load_profile("seeded")


def pytest_sessionstart():
    """Hundreds of tests start `moorage`. Where Python writes no bytecode, each would compile it."""
    compileall.compile_dir(Path(moorage.__file__).parent, quiet=1)


@pytest.fixture(scope="session")
def shared_data():
    """Other projects' configurations, recordings and traces, which are not ours to commit."""
    if not TEST_DATA.is_dir():
        pytest.skip("no third-party test data; set MOORAGE_TEST_DATA to its folder")
    return TEST_DATA
