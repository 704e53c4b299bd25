import asyncio

import pytest

from moorage.objects.errors import MoorageError
from moorage.sandbox import programs


@pytest.fixture
def installs(tmp_path, monkeypatch):
    """Stands in for the download, which every fresh run of the other tests does for real."""
    begun = []

    async def install(packages, prefix, downloads):
        begun.append(prefix)
        (prefix / "bin").mkdir(parents=True)
        await asyncio.sleep(0)
        (prefix / "bin" / "etcd").touch()

    monkeypatch.setenv("XDG_CACHE_HOME", str(tmp_path / "cache"))
    monkeypatch.setenv("PATH", str(tmp_path))
    monkeypatch.setattr(programs, "_install", install)
    return begun


async def installed():
    return (await programs.find_programs(["etcd"]))["etcd"].exists()


async def test_concurrent_first_uses_share_one_install(installs):
    assert await asyncio.gather(installed(), installed(), installed()) == [True] * 3
    assert len(installs) == 1


async def test_an_interrupted_install_is_begun_again(installs, monkeypatch):
    async def interrupted(*arguments):
        (arguments[-2] / "bin").mkdir(parents=True)
        raise asyncio.CancelledError

    with monkeypatch.context() as patch, pytest.raises(asyncio.CancelledError):
        patch.setattr(programs, "_install", interrupted)
        await installed()
    assert await installed()
    assert len(installs) == 1


async def test_programs_on_path_need_no_install(installs, tmp_path):
    (tmp_path / "etcd").touch(mode=0o755)
    assert await programs.find_programs(["etcd"]) == {"etcd": tmp_path / "etcd"}
    assert not installs


async def test_an_unusable_cache_is_named(installs, tmp_path):
    (tmp_path / "cache").touch()
    with pytest.raises(MoorageError, match="set XDG_CACHE_HOME"):
        await installed()
