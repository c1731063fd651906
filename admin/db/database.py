"""Connections and transactions, the same on SQLite and Postgres."""

import os
import re
import sqlite3
import time
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import sqlalchemy as sa
from sqlalchemy.dialects import postgresql, sqlite
from sqlmodel import Session, SQLModel

from appliance.config.errors import StartError, first_line

_WAIT_SECONDS = 10
_SQLSTATE_READ_ONLY = "25006"
_SQLSTATE_DISK_FULL = "53100"
IDLE_LIMIT = "idle_in_transaction_session_timeout"


class Table(SQLModel):
    """The base of every table's model."""

    # Named constraints let migrations alter them on SQLite.
    metadata = sa.MetaData(
        naming_convention={
            "ix": "ix_%(table_name)s_%(column_0_N_name)s",
            "uq": "uq_%(table_name)s_%(column_0_N_name)s",
            "fk": "fk_%(table_name)s_%(column_0_N_name)s",
            "pk": "pk_%(table_name)s",
        }
    )


class Database:
    """A SQLite or Postgres database, and its transactions. `file` is None on Postgres."""

    def __init__(self, url: str) -> None:
        self.file: Path | None = None
        if url.startswith("sqlite:///"):
            self.file = Path(url.removeprefix("sqlite:///")).absolute()
            self.engine = _sqlite_engine(self.file)
        else:
            self.engine = _postgres_engine(url)

    def __str__(self) -> str:
        url = self.engine.url  # Without its password, which may be in the query too.
        host = url.host or url.query.get("host", "")
        port = url.port or url.query.get("port", 5432)
        return str(self.file or f"postgresql://{host}:{port}/{url.database}")

    @contextmanager
    def read(self) -> Iterator[Session]:
        """A session for queries, which commits nothing."""
        with Session(self.engine, expire_on_commit=False) as session:
            yield session

    @contextmanager
    def write(self) -> Iterator[Session]:
        """A transaction that commits if the block ends well, and changes nothing otherwise."""
        writer = self.engine.execution_options(writes=True)
        with Session(writer, expire_on_commit=False) as session, session.begin():
            yield session

    @contextmanager
    def snapshot(self) -> Iterator[sa.Connection]:
        """A connection whose queries all see the same commits."""
        isolation = {} if self.file else {"isolation_level": "REPEATABLE READ"}
        with self.engine.execution_options(**isolation).connect() as connection:
            if not self.file:  # Compiling a report's query takes longer than running it.
                connection.exec_driver_sql("SET LOCAL jit = off")
            yield connection

    def add(self, *rows: Table) -> None:
        with self.write() as session:
            session.add_all(rows)

    def ping(self) -> None:
        """Raises unless the database can be reached."""
        self.engine.connect().close()

    def insert(self, table: type[Table]) -> postgresql.Insert | sqlite.Insert:
        """An insert that has `on_conflict_do_update`."""
        return sqlite.insert(table) if self.file else postgresql.insert(table)


def database_time(session: Session) -> float:
    """The database's clock, for times that one appliance writes and another judges."""
    if session.get_bind().dialect.name == "sqlite":
        return time.time()
    now = sa.select(sa.extract("epoch", sa.func.clock_timestamp()))
    return float(session.connection().execute(now).scalar_one())


def driver_message(error: BaseException) -> str:
    """The first line of the driver's error, without the statement and its values."""
    return first_line(getattr(error, "orig", None) or error)


def is_disk_full(error: BaseException) -> bool:
    """Whether the driver's error code says that the database's disk is full."""
    original = getattr(error, "orig", None)
    if isinstance(original, sqlite3.Error):
        return getattr(original, "sqlite_errorcode", None) == sqlite3.SQLITE_FULL
    return getattr(original, "sqlstate", None) == _SQLSTATE_DISK_FULL


def _sqlite_engine(file: Path) -> sa.Engine:
    try:
        if not file.exists():
            os.close(os.open(file, os.O_CREAT | os.O_WRONLY, 0o600))
    except OSError as error:
        raise StartError(f"cannot make {file} ({error.strerror}): check --database-url") from None
    engine = sa.create_engine(
        sa.URL.create("sqlite", database=str(file)), connect_args={"timeout": _WAIT_SECONDS}
    )

    @sa.event.listens_for(engine, "connect")
    def configure(connection: Any, record: Any) -> None:
        connection.isolation_level = None  # The driver would begin too late, and not for DDL.
        connection.execute("PRAGMA journal_mode = WAL")

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        # A writer takes its lock first: one that upgrades from reading fails instead of waiting.
        writes = connection.get_execution_options().get("writes")
        connection.exec_driver_sql("BEGIN IMMEDIATE" if writes else "BEGIN")

    return engine


def _postgres_engine(url: str) -> sa.Engine:
    parsed = _parse_url(url).set(drivername="postgresql+psycopg")
    defaults = {"connect_timeout": "5", "tcp_user_timeout": str(_WAIT_SECONDS * 1000)}
    # That timeout needs something unanswered: else a query to a host that vanished waits for hours.
    defaults |= {"keepalives_idle": "5", "keepalives_interval": "2"}
    if "," in str(parsed.host or parsed.query.get("host")):
        defaults["target_session_attrs"] = "read-write"
    engine = sa.create_engine(
        parsed.set(query=defaults | parsed.query),
        pool_pre_ping=True,
        connect_args={"prepare_threshold": None},  # A pooler gives each transaction any session.
    )

    @sa.event.listens_for(engine, "handle_error")
    def leave_standby(context: sa.engine.ExceptionContext) -> None:
        # After a failover it still answers pings, so the pool would keep it for ever.
        if getattr(context.original_exception, "sqlstate", None) == _SQLSTATE_READ_ONLY:
            context.is_disconnect = True

    @sa.event.listens_for(engine, "begin")
    def begin(connection: sa.Connection) -> None:
        # An appliance that freezes, or is cut off, must not keep its locks from the others.
        if connection.get_execution_options().get("writes"):
            connection.exec_driver_sql(f"SET LOCAL {IDLE_LIMIT} = '{_WAIT_SECONDS}s'")

    return engine


def _parse_url(url: str) -> sa.URL:
    """Parses a URL. SQLAlchemy reads Postgres's `host:port,host:port` only from the query."""
    multi_host = re.fullmatch(r"([^/]*//(?:[^@/]*@)?)([^@/?]*,[^@/?]*)([/?][^@]*)?", url)
    try:
        if not multi_host:
            return sa.make_url(url)
        before_hosts, host_list, after_hosts = multi_host.groups(default="")
        servers = [sa.make_url(f"any://{server}") for server in host_list.split(",")]
        hosts = ",".join(server.host or "" for server in servers)
        ports = ",".join(str(server.port or 5432) for server in servers)
        rest = sa.make_url(before_hosts + after_hosts)
        return rest.update_query_dict({"host": hosts, "port": ports})
    except (sa.exc.ArgumentError, ValueError):
        raise StartError("--database-url is not a URL: percent-encode its password") from None
