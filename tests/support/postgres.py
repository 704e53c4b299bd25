"""A real PostgreSQL on loopback: Debian's if it is installed, or else conda-forge's."""

import os
import pwd
import subprocess
import tempfile
from itertools import count
from pathlib import Path

import pytest
import pytest_asyncio

from moorage.sandbox.control_plane import free_port
from moorage.sandbox.programs import installed_prefix

PASSWORD = "s3cret-w0rd"


class Postgres:
    def __init__(self, programs, folder):
        self._programs, self._folder, self._port = programs, folder, free_port()
        self._names = count()
        (folder / "password").write_text(PASSWORD)
        self._as = {}
        if os.geteuid() == 0:  # which PostgreSQL refuses to run as
            nobody = pwd.getpwnam("nobody")
            self._as = {"user": nobody.pw_uid, "group": nobody.pw_gid, "extra_groups": []}
            os.chown(folder, nobody.pw_uid, nobody.pw_gid)
        self._run("initdb", "-U", "moorage", "-A", "scram-sha-256", "--pwfile", "password", "-N")

    def _run(self, program, *args):
        command = [self._programs / program, "-D", "data", *args]
        environment = {"LC_ALL": "C.UTF-8", "PATH": os.defpath}
        subprocess.run(
            command, cwd=self._folder, env=environment, check=True, capture_output=True, **self._as
        )

    def start(self):
        options = f"-h 127.0.0.1 -p {self._port} -k '' -F"
        self._run("pg_ctl", "-o", options, "-l", "log", "--wait", "start")

    def stop(self):
        self._run("pg_ctl", "-m", "immediate", "--wait", "stop")

    def url(self, name):
        return f"postgresql://moorage:{PASSWORD}@127.0.0.1:{self._port}/{name}"

    def new_database(self):
        import psycopg  # slow, and most test runs never get here

        name = f"test{next(self._names)}"
        with psycopg.connect(self.url("postgres"), autocommit=True) as connection:
            connection.execute(f"CREATE DATABASE {name}")
        return self.url(name)


def _installed():
    debian = sorted(Path("/usr/lib/postgresql").glob("*/bin/initdb"))
    return debian[-1].parent if debian else None


async def _from_conda():
    with pytest.MonkeyPatch.context() as patch:
        if os.geteuid() == 0:  # the user `nobody` cannot reach root's own cache
            patch.setenv("XDG_CACHE_HOME", "/var/cache")
        return await installed_prefix("postgresql", ["postgresql>=15"]) / "bin"


@pytest_asyncio.fixture(scope="session", loop_scope="session")
async def postgres():
    with tempfile.TemporaryDirectory(prefix="moorage-postgres-") as name:
        server = Postgres(_installed() or await _from_conda(), Path(name))
        server.start()
        yield server
        server.stop()


@pytest.fixture(params=["sqlite", "postgresql"])
def history_url(request, tmp_path):
    if request.param == "sqlite":
        return f"sqlite:///{tmp_path}/history.db"
    return request.getfixturevalue("postgres").new_database()
