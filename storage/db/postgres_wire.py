"""Talking to PostgreSQL: many statements a round trip, and errors that never hold the password.

This uses psycopg's libpq layer. With its cursors and `pipeline()`, a small commit takes twice as long.

A pooler may give each transaction another server connection, and lend that to other programs in between.
So behind one, settings last for a transaction and statements have no names.
"""

import os
import re
import select
import struct
import time
from collections.abc import Mapping, Sequence
from functools import lru_cache
from itertools import count
from typing import Any

import psycopg
from psycopg.adapt import Transformer
from psycopg.conninfo import conninfo_to_dict
from psycopg.pq import ConnStatus, DiagnosticField, ExecStatus, TransactionStatus
from psycopg.pq.abc import PGresult

from forerun.errors import InvalidInput, StoreError, StoreUnavailable

Statement = tuple[str, Sequence[object]]

BEGIN = "BEGIN ISOLATION LEVEL READ COMMITTED"
SILENCE_SECONDS = 60.0  # keepalives can't tell that a server is frozen
_PREPARED = 512
_OPTIONAL_PAUSE_SECONDS = 5.0
_DEFAULTS: dict[str, Any] = {
    "connect_timeout": 5,
    "keepalives_idle": 5,
    "keepalives_interval": 2,
    "keepalives_count": 3,
    # With one more silent host to try, this is still less than a log actor gets before it counts as frozen.
    "tcp_user_timeout": 10_000,
}
# libpq gives a failure to connect no code.
_LASTING = re.compile(
    r"authentication failed|no password supplied|does not exist|permission denied|pg_hba\.conf"
    r"|not permitted to log in|invalid .*value|bad value|certificate|does not support SSL|no such database"
)
_NUMBERS = {"int4": (23, "i", 4), "int8": (20, "q", 8), "float8": (701, "d", 8)}
_STRINGS = {"text": 25, "bytea": 17}
_HEADER = struct.Struct("!5i").pack
_LENGTH = struct.Struct("!i").pack
_NULL = _LENGTH(-1)


class Refused(Exception):
    """The server refused a statement, and skipped those after it."""

    def __init__(self, code: str, message: str) -> None:
        super().__init__(message)
        self.code = code


class Lost(Exception):
    """The connection is gone. Any of the statements may have run."""


class Address:
    """A parsed URL. Its `label` is safe to show, since it has no password."""

    def __init__(self, url: str) -> None:
        self._options: dict[str, Any] = _DEFAULTS | _parse(url) | {"client_encoding": "UTF8"}
        if any(
            "," in (self._options.get(key) or os.environ.get(f"PG{key.upper()}", ""))
            for key in ("host", "hostaddr")
        ):
            self._options.setdefault("target_session_attrs", "read-write")
        host, port, name = (self._options.get(key) or "" for key in ("host", "port", "dbname"))
        self.label = f"postgresql://{host}{f':{port}' if port else ''}/{name}"

    def connect(self) -> "Wire":
        try:
            return Wire(psycopg.connect(**self._options))
        except psycopg.Error as error:
            reason = " ".join(str(error).split())
        # Raised out here, since psycopg's error carries the connection's password.
        if _LASTING.search(reason):
            raise StoreError(f"the store at {self.label} can't be opened: {reason}")
        raise StoreUnavailable(f"the store at {self.label} can't be reached for now: {reason}")


def _parse(url: str) -> dict[str, Any]:
    try:
        options: dict[str, Any] | None = conninfo_to_dict(url)
    except (psycopg.Error, ValueError):  # these quote the URL
        options = None
    # A bare @ or / in a password spills the rest of it into these parts, which messages do show.
    if (
        options is None
        or "@" in options.get("host", "") + options.get("dbname", "")
        or not re.fullmatch(r"[\d,]*", options.get("port", ""))
    ):
        raise InvalidInput(
            "the store's URL is malformed. Write postgresql://user:password@host:port/database, "
            "and percent-encode any @, /, % or space in the password"
        )
    return options


class Wire:
    """A connection in libpq's pipeline mode, with its prepared statements."""

    def __init__(self, connection: psycopg.Connection[Any]) -> None:
        self._connection = connection
        self._pq = connection.pgconn
        self._rows = Transformer(connection)
        self._names: dict[str, bytes] = {}
        self._numbers = count()
        self._poll = select.poll()
        self._pq.enter_pipeline_mode()
        self.pooled = True  # until `configure` knows better
        self.server_started: object = None
        self._each_transaction: Statement | None = None
        self._is_ending = False  # The answer to `end_without_waiting` is yet to be read.
        self._skips_optional_until = 0.0

    def configure(self, settings: Mapping[str, str]) -> None:
        """`settings` maps names to SQL expressions."""
        # A pooler makes up the process id that it gives at login.
        self.pooled = self.exchange([("SELECT pg_backend_pid()", ())]) != [(self._pq.backend_pid,)]
        calls = (f"set_config('{name}', {value}, {self.pooled})" for name, value in settings.items())
        setup = f"SELECT extract(epoch FROM pg_postmaster_start_time())::float8, {', '.join(calls)}", ()
        self.server_started = self.exchange([setup])[0][0]
        self._each_transaction = setup if self.pooled else None

    @property
    def in_transaction(self) -> bool:
        return not self._is_ending and self._pq.transaction_status != TransactionStatus.IDLE

    @property
    def socket(self) -> int:
        return self._pq.socket

    def exchange(self, statements: Sequence[Statement], optional: Sequence[Statement] = ()) -> list[Any]:
        """Runs them all in one round trip, and returns the rows of the last of `statements`.

        The `optional` ones run only after those have succeeded. If they fail, none is sent for a while, since
        each failure costs a wait or a line in the server's log.
        """
        setup_at = None
        if self._each_transaction and not self.in_transaction:
            # Without a BEGIN, the statements of one round trip make a transaction too.
            setup_at = int(statements[0][0] == BEGIN)
            statements = [*statements[:setup_at], self._each_transaction, *statements[setup_at:]]
        try:
            if self._is_ending:
                self._receive()
                self._is_ending = False
            needed = len(sent := self._send(statements))
            if optional and time.monotonic() >= self._skips_optional_until:
                sent += self._send(optional)
            self._pq.pipeline_sync()
            results = self._receive()
        except psycopg.OperationalError as error:
            raise Lost(" ".join(str(error).split())) from None
        # Statements outside a BEGIN can still fail as they commit, which adds a result at the end.
        for index, result in enumerate(results):
            if result.status == ExecStatus.FATAL_ERROR:
                if needed <= index and needed < len(sent):
                    self._skips_optional_until = time.monotonic() + _OPTIONAL_PAUSE_SECONDS
                    break
                raise Refused(
                    _field(result, DiagnosticField.SQLSTATE), _field(result, DiagnosticField.MESSAGE_PRIMARY)
                )
            if preparing := sent[index]:
                self._names[preparing[0]] = preparing[1]
        if setup_at is not None:  # Each statement has two results, of which the first is for preparing it.
            self.server_started = self._load(results[2 * setup_at + 1])[0][0]
        return self._load(results[needed - 1])

    def end_without_waiting(self) -> None:
        """Ends a transaction that has written nothing, so that its outcome doesn't matter."""
        self._is_ending = True
        try:
            self._pq.send_query_params(b"END", None)
            self._pq.pipeline_sync()
            self._flush()
        except psycopg.OperationalError as error:
            raise Lost(" ".join(str(error).split())) from None

    def read_without_waiting(self) -> None:
        """Takes in what has arrived between two exchanges."""
        pq = self._pq
        try:
            pq.consume_input()
            while self._is_ending and not pq.is_busy() and pq.status == ConnStatus.OK:
                result = pq.get_result()
                self._is_ending = result is None or result.status != ExecStatus.PIPELINE_SYNC
        except psycopg.OperationalError as error:
            raise Lost(" ".join(str(error).split())) from None

    def next_notification(self) -> bytes | None:
        return notification.extra if (notification := self._pq.notifies()) else None

    def close(self) -> None:
        self._connection.close()

    def _load(self, result: PGresult) -> list[Any]:
        if not result.ntuples:
            return []
        self._rows.set_pgresult(result)
        rows = self._rows.load_rows(0, result.ntuples, tuple)
        self._rows.set_pgresult(None)
        return rows

    def _send(self, statements: Sequence[Statement]) -> list[tuple[str, bytes] | None]:
        """For each result to come, the statement that it prepares, if any."""
        pq = self._pq
        sent: list[tuple[str, bytes] | None] = []
        for sql, params in statements:
            if (name := self._names.get(sql)) is None:
                named = not self.pooled and len(self._names) < _PREPARED
                name = b"s%d" % next(self._numbers) if named else b""
                pq.send_prepare(name, _numbered(sql))
                sent.append((sql, name) if name else None)
            binary = [isinstance(param, bytes | memoryview) for param in params]
            pq.send_query_prepared(name, [_param(param) for param in params], binary, 1)
            sent.append(None)
        return sent

    def _flush(self) -> None:
        while self._pq.flush():
            self._wait(select.POLLIN | select.POLLOUT)

    def _receive(self) -> list[PGresult]:
        pq = self._pq
        results: list[PGresult] = []
        self._flush()
        while True:
            while pq.is_busy():
                self._wait(select.POLLIN)
            if (result := pq.get_result()) is None:
                if pq.status != ConnStatus.OK:
                    raise Lost("the server closed the connection")
            elif result.status == ExecStatus.PIPELINE_SYNC:
                return results
            else:
                results.append(result)

    def _wait(self, events: int) -> None:
        self._poll.register(self._pq.socket, events)
        if not self._poll.poll(SILENCE_SECONDS * 1000):
            raise Lost(f"the server has been silent for {SILENCE_SECONDS:g} s")
        self._pq.consume_input()


def _field(result: PGresult, field: DiagnosticField) -> str:
    return (result.error_field(field) or b"").decode(errors="replace")


@lru_cache(_PREPARED)
def _numbered(sql: str) -> bytes:
    numbers = count(1)
    return re.sub(r"'[^']*'|\?", lambda m: f"${next(numbers)}" if m[0] == "?" else m[0], sql).encode()


def _param(value: object) -> bytes | memoryview | None:
    if value is None or isinstance(value, bytes | memoryview):
        return value
    text = str(value)
    # No stored text has a NUL or a surrogate. NULL matches nothing either, where libpq would cut it short.
    try:
        return None if "\0" in text else text.encode()
    except UnicodeEncodeError:
        return None


def array(kind: str, values: Sequence[Any]) -> bytes:
    """A column of values, in PostgreSQL's binary form for an array of that type."""
    if kind in _NUMBERS:
        oid, code, size = _NUMBERS[kind]
        item = struct.Struct(f"!i{code}").pack
        items = [_NULL if value is None else item(size, value) for value in values]
    else:
        oid = _STRINGS[kind]
        if kind == "text":
            values = [None if value is None else value.encode() for value in values]
        items = [_NULL if value is None else _LENGTH(len(value)) + value for value in values]
    return b"".join([_HEADER(1, 1, oid, len(values), 1), *items])
