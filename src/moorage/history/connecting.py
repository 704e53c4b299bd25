"""From `--history URL` to transactions on a database of the present version."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

from alembic import command
from alembic.config import Config
from alembic.runtime.migration import MigrationContext
from alembic.script import ScriptDirectory
from sqlalchemy import URL, Connection, Engine, create_engine, event, func, make_url, select
from sqlalchemy.exc import SQLAlchemyError

from moorage.history.tables import VERSION_TABLE
from moorage.objects.errors import InputError, MoorageError
from moorage.objects.urls import without_secrets

_LIKE = "write sqlite:///FILE or postgresql://USER:PASSWORD@HOST/DATABASE"
_POSTGRESQL = ("postgres", "postgresql", "postgresql+psycopg")
_MIGRATION_LOCK = 0x6D6F6F72  # any number that other programs are unlikely to take
_TIMEOUTS = {"connect_timeout": "5", "keepalives_idle": "15", "tcp_user_timeout": "30000"}


class Connector:
    """Raises InputError for a bad URL, and connects only when used. No message has a password."""

    def __init__(self, text: str, *, creates: bool) -> None:
        self.shown = without_secrets(text)
        url = _parse(text.strip(), self.shown)
        self.is_sqlite = url.drivername == "sqlite"
        self._secrets = [url.password, *url.normalized_query.get("password", ())]
        self._creates = creates
        self._up_to_date = False
        self._engine = _sqlite(url, creates) if self.is_sqlite else _postgresql(url)
        self.close = self._engine.dispose

    @contextmanager
    def begin(self, *, writes: bool = False) -> Iterator[Connection]:
        """Raises MoorageError for whatever goes wrong in the database."""
        try:
            if not self._up_to_date:
                self._migrate()
            with self._begin(writes) as connection:
                yield connection
        except SQLAlchemyError as error:
            self._up_to_date = False  # it may have been replaced
            raise MoorageError(f"{self.shown}: {self._first_line(error)}") from None

    @contextmanager
    def _begin(self, writes: bool) -> Iterator[Connection]:
        with self._engine.begin() as connection:
            if self.is_sqlite:
                connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")
            yield connection

    def _migrate(self) -> None:
        config = Config()
        config.set_main_option("script_location", "moorage.history:migrations")
        known = [step.revision for step in ScriptDirectory.from_config(config).walk_revisions()]
        with self._begin(writes=False) as connection:
            options = {"version_table": VERSION_TABLE}
            version = MigrationContext.configure(connection, opts=options).get_current_revision()
        if version is None and not self._creates:
            raise InputError(f"{self.shown} holds no history; `moorage run --history` starts one")
        if version is not None and version not in known:
            raise MoorageError(f"{self.shown} has version {version}, which needs a later Moorage")
        if version != known[0]:
            with self._begin(writes=True) as connection:
                if not self.is_sqlite:
                    connection.execute(select(func.pg_advisory_xact_lock(_MIGRATION_LOCK)))
                config.attributes["connection"] = connection
                command.upgrade(config, "head")
        self._up_to_date = True

    def _first_line(self, error: SQLAlchemyError) -> str:
        text = str(getattr(error, "orig", None) or error).strip().partition("\n")[0]
        for secret in filter(None, self._secrets):
            text = text.replace(str(secret), "***")
        return text


def _parse(text: str, shown: str) -> URL:
    scheme, _, rest = text.partition("://")
    # Or a part of the password would be taken for the host, and so appear in errors.
    if scheme != "sqlite" and (rest.count("@") > 1 or "@" in rest.partition("?")[2]):
        raise InputError(f"--history: {shown}: in a password, write @ as %40 and ? as %3F")
    try:
        url = make_url(text)
    except (SQLAlchemyError, ValueError):
        raise InputError(f"--history: {shown!r} is not a database's URL; {_LIKE}") from None
    if "%00" in text:  # libpq would drop all that follows it, the port and sslmode included
        raise InputError(f"--history: {shown}: a URL cannot hold %00")
    if url.drivername in _POSTGRESQL and 0 < (url.port or 1) < 2**16:
        return url.set(drivername="postgresql+psycopg")
    only_a_file = not (url.host or url.username or url.query)
    if url.drivername == "sqlite" and only_a_file and url.database not in (None, "", ":memory:"):
        return url
    raise InputError(f"--history: cannot use {shown!r}; {_LIKE}")


def _postgresql(url: URL) -> Engine:
    url = url.set(query={**_TIMEOUTS, **url.query})
    try:
        # Prepared statements would not get through a pooler such as PgBouncer.
        return create_engine(url, pool_pre_ping=True, connect_args={"prepare_threshold": None})
    except SQLAlchemyError:
        raise InputError(f"--history: the hosts and ports do not pair up; {_LIKE}") from None


def _sqlite(url: URL, creates: bool) -> Engine:
    path = Path(url.database or "")
    try:
        unusable = path.is_dir() or not (path.parent.is_dir() if creates else path.exists())
    except OSError as error:
        raise InputError(f"--history: the file {path}: {error.strerror}") from None
    if unusable:
        problem = "is a folder" if path.is_dir() else "is in no folder" if creates else "is missing"
        hint = "" if path.is_absolute() else "; an absolute path has four slashes, sqlite:////FILE"
        raise InputError(f"--history: the file {path} {problem}{hint}")
    # Python's driver would begin no transaction for a change of the tables, so `_begin` does.
    engine = create_engine(url, connect_args={"isolation_level": None, "timeout": 10})

    def let_readers_in(connection: Any, _: object) -> None:
        connection.execute("PRAGMA journal_mode=WAL")
        connection.execute("PRAGMA synchronous=NORMAL")

    if creates:
        event.listen(engine, "connect", let_readers_in)
    return engine
