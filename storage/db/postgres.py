"""PostgreSQL as the store's database.

Writes and the checks of guesses are held back, and travel with the next read or the commit. So a batch that
reads nothing costs one round trip, and so does one that reads once and writes nothing.

Transactions lock rows in the order that they meet them, so two can deadlock. Each therefore shares one
advisory lock, the turn, and gives up on any other lock within moments. Its retry takes the turn for itself.
"""

import hashlib
import re
import struct
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from typing import Any

from forerun.errors import NotFound, StoreError, StoreUnavailable
from forerun.storage.db.database import Contended, KeysChanged, Listener, Unencrypted, WrongGuess

try:
    from forerun.storage.db.postgres_wire import BEGIN, Address, Lost, Refused, Statement, Wire, array
except ImportError as error:
    raise StoreError(
        f"a PostgreSQL store needs psycopg. In Forerun's checkout: pip install '.[postgres]' ({error})"
    ) from None

LOCK_SECONDS = 5.0
IDLE_SECONDS = 10.0  # how long a paused program keeps its locks
_TURNS_ALONE = 8  # after a collision, since more tend to follow
_REPLAN_SECONDS = 2.0  # a plan that was made for a small table must not outlive it

_KEY = int.from_bytes(b"fore")
_TAKE_TURN = f"SELECT pg_advisory_xact_lock({_KEY}, 1)"
# Whatever a transaction reads in order has an index in that order.
_NO_SORTING = "set_config('enable_sort', 'off', true)"
_ALONE = f"{_TAKE_TURN}, {_NO_SORTING}"
_TOGETHER = (
    f"SELECT pg_advisory_xact_lock_shared({_KEY}, 1), set_config('lock_timeout', '20ms', true), {_NO_SORTING}"
)
# The server's own idle timeout misses a program that was paused halfway through a message.
_END_PAUSED = f"""
    SELECT pg_terminate_backend(pid) FROM pg_locks JOIN pg_stat_activity USING (pid)
    WHERE locktype = 'advisory' AND classid = {_KEY} AND objid = 1 AND granted
    AND datname = current_database() AND wait_event_type = 'Client'
    AND query_start < now() - make_interval(secs => ?)"""
_COLUMNS = """
    SELECT relname::text, attname::text, typname::text FROM pg_class
    JOIN pg_attribute ON attrelid = pg_class.oid JOIN pg_type ON pg_type.oid = atttypid
    WHERE relnamespace = to_regnamespace('forerun') AND relkind IN ('r', 'p')"""
# PostgreSQL's older compression takes longer than the rest of a commit with 50 kB.
_HAS_LZ4 = "SELECT 1 FROM pg_settings WHERE name = 'default_toast_compression' AND 'lz4' = ANY(enumvals)"
# Notifying takes one lock for the whole server. Within the transaction, it would keep that while it syncs.
# Another application may do just that, and the commit's answer waits behind this statement.
_NOTIFY = "SELECT pg_notify(?, ?), set_config('lock_timeout', '20ms', true)"
_RANGES = """
    SELECT entry.* FROM unnest(?::text[], ?::int8[], ?::int8[]) AS wanted (id, start, stop),
    LATERAL (SELECT run_id, seq, token, data FROM log
        WHERE run_id = wanted.id AND seq >= start AND seq < stop OFFSET 0) AS entry"""

# This check is sent with other statements and its result is never read, so it divides by zero to fail.
_EXPECT_KEYS = "SELECT 1 / (value = ?)::int FROM forerun_meta WHERE id = 'keys'"
# A transaction that only guesses is one message, which may still arrive after its connection is given up.
# Its sender then begins a new round of guesses, and a guess of an earlier round counts as wrong.
_ROUND = "coalesce((SELECT value FROM forerun_meta WHERE id = 'round'), '0')"
_NEXT_ROUND = """
    INSERT INTO forerun_meta VALUES ('round', '1')
    ON CONFLICT (id) DO UPDATE SET value = (forerun_meta.value::int8 + 1)::text"""
# This check fails by casting a sentence to a number, so that the server's log says that no harm is done.
# Rows can be the same on a server that has taken over, so that counts as a wrong guess too.
_WRONG_GUESS = "Forerun will read these rows and try again, in round "
_EXPECT_ROWS = f"""
    SELECT ('{_WRONG_GUESS}' || {_ROUND})::int FROM unnest(?::text[], ?::bytea[]) AS given (id, digest)
    WHERE given.digest IS DISTINCT FROM (
        SELECT sha256(state) FROM {{}} WHERE id = ANY(ARRAY[given.id]) FOR UPDATE)
    OR {_ROUND} <> ? OR extract(epoch FROM pg_postmaster_start_time())::float8 <> ?::float8"""

_NOT_A_NUMBER = "22P02"
_DIVISION_BY_ZERO = "22012"
_LOCK_TIMEOUT = "55P03"
_COLLISIONS = (_LOCK_TIMEOUT, "23505", "40001", "40P01")
# Connections, a full disk or memory, shutdown, I/O, an idle timeout, and a primary that became a standby.
_PASSING = ("08", "53", "57", "58", "25P03", "25006")


def _settings(has_lz4: bool) -> dict[str, str]:
    plain = {
        "search_path": "forerun",
        "lock_timeout": f"{LOCK_SECONDS}s",
        "idle_in_transaction_session_timeout": f"{IDLE_SECONDS}s",
        "tcp_keepalives_idle": "60",  # frees the connections of a lost node
        "client_min_messages": "error",
        # Every statement has an index to use, whatever the statistics of a fast-growing table say.
        "plan_cache_mode": "force_generic_plan",
        "enable_seqscan": "off",
        "enable_bitmapscan": "off",
        "enable_hashjoin": "off",
        "enable_mergejoin": "off",
        "jit": "off",
    }
    if has_lz4:
        plain["default_toast_compression"] = "lz4"
    durable = (
        "CASE current_setting('synchronous_commit') WHEN 'remote_apply' THEN 'remote_apply' ELSE 'on' END"
    )
    return {name: f"'{value}'" for name, value in plain.items()} | {
        "synchronous_commit": durable,
        # Given at login, the name would stay on a pooler's connection for its next user.
        "application_name": "coalesce(nullif(current_setting('application_name'), ''), 'forerun')",
    }


def _matching(table: str, columns: Sequence[str]) -> str:
    # With a plain =, the planner may walk a whole index that it believes to be empty.
    return " AND ".join(f"{table}.{column} = ANY(ARRAY[given.{column}])" for column in columns)


class Postgres(Unencrypted):
    """A `Database` on one PostgreSQL connection, which is opened again when it is lost."""

    find_bytes = "pg_catalog.position"
    is_remote = True

    def __init__(self, url: str, create: bool = True) -> None:
        self._address = Address(url)
        self.label = self._address.label
        self.types = {
            "key": 'TEXT COLLATE "C"',
            "serial": "BIGINT GENERATED BY DEFAULT AS IDENTITY PRIMARY KEY",
            "bytes": "BYTEA",
            "real": "DOUBLE PRECISION",
        }
        self.incarnation: object = None
        self._wire: Wire | None = None
        self._held: list[Statement] = []
        self._notifications: list[Statement] = []
        self._listener: Listener | None = None
        self._begun = self._alone = self._wrote = self._unsettled = self._closed = False
        self._has_guessed = False
        self._round = "0"
        self._turns_alone = 0
        self._replan_at = 0.0
        self._kinds: dict[tuple[str, str], str] = {}
        if not create and not self.table_names():
            self.close()
            raise NotFound(f"there is no store at {self.label}")

    def prepare(self) -> None:
        try:
            self.begin()
            self.lock_store()
            ((encoding,),) = self.query("SELECT current_setting('server_encoding')")
            if encoding not in ("UTF8", "SQL_ASCII"):
                raise StoreError(f"the database at {self.label} has the encoding {encoding}. It must be UTF8")
            # IF NOT EXISTS would ask for the right to create one even so.
            if not self.query("SELECT 1 FROM pg_namespace WHERE nspname = 'forerun'"):
                self.execute("CREATE SCHEMA forerun")
            self.commit()
        finally:
            self.rollback()

    def begin(self) -> None:
        self._begun, self._wrote, self._alone = True, False, self._turns_alone > 0
        self._turns_alone -= self._alone
        self._notifications = []
        self._held = [(BEGIN, ()), (_ALONE if self._alone else _TOGETHER, ())]

    def expect_keys(self, record: str) -> None:
        self._held.append((_EXPECT_KEYS, (record,)))

    def expect(self, table: str, states: Mapping[str, bytes | None]) -> None:
        ids = sorted(states)
        # The states themselves would be over a third of what a batch of steps sends.
        digests = [(state := states[id]) and hashlib.sha256(state).digest() for id in ids]
        arrays = self._arrays(["text", "bytea"], [ids, digests])
        self._held.append((_EXPECT_ROWS.format(table), (*arrays, self._round, self.incarnation)))
        self._has_guessed = True

    def go_alone(self) -> None:
        self._turns_alone = max(self._turns_alone, 1)

    def commit(self) -> None:
        if self._held or self._wrote or self._wire is None:
            self._exchange("COMMIT", (), self._notifications)
        else:
            try:
                self._wire.end_without_waiting()
            except Lost:  # That frees its locks too.
                self._disconnect()
        self._begun = False

    def rollback(self) -> None:
        self._begun, self._held = False, []
        if self._wire and self._wire.in_transaction:
            with suppress(StoreUnavailable):  # losing the connection rolls back too
                self._exchange("ROLLBACK", ())

    def tidy(self) -> None:
        """The server sees to its own upkeep."""

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]:
        self._wrote |= not sql.startswith("SELECT ")
        return self._exchange(sql, params)

    def execute(self, sql: str, params: Sequence[object] = ()) -> None:
        if self._begun:
            self._wrote = True
            self._held.append((sql, params))
        else:
            self._exchange(sql, params)

    def lock(self, table: str, ids: Sequence[str]) -> list[tuple[str, bytes]]:
        return self.lock_where(table, "id = ANY(?::text[]) ORDER BY id", self._arrays(["text"], [ids]))

    def lock_where(self, table: str, condition: str, params: Sequence[object]) -> list[tuple[str, bytes]]:
        return self._exchange(f"SELECT id, state FROM {table} WHERE {condition} FOR UPDATE", params)

    def lock_store(self) -> None:
        self.execute(f"SET LOCAL lock_timeout = '{LOCK_SECONDS}s'")
        self.execute(f"SELECT pg_advisory_xact_lock({_KEY}, 2)")

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Any], ignore: bool = False) -> None:
        conflict = " ON CONFLICT DO NOTHING" if ignore else ""
        sql = f"INSERT INTO {table} ({','.join(columns)}) SELECT * FROM {{given}}{conflict}"
        self._write(sql, table, columns, rows)

    def update(self, table: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        changes = ",".join(f"{column} = given.{column}" for column in columns)
        sql = f"UPDATE {table} SET {changes} FROM {{given}} WHERE {_matching(table, ['id'])}"
        self._write(sql, table, (*columns, "id"), rows)

    def clear(self, table: str, column: str, rows: Sequence[Any]) -> None:
        is_same = f"{_matching(table, ['id'])} AND {table}.{column} IS NOT DISTINCT FROM given.{column}"
        sql = f"UPDATE {table} SET {column} = NULL FROM {{given}} WHERE {is_same}"
        self._write(sql, table, (column, "id"), rows)

    def delete(self, table: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        sql = f"DELETE FROM {table} USING {{given}} WHERE {_matching(table, columns)}"
        self._write(sql, table, columns, rows)

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[tuple[str, int, int, bytes]]:
        columns = list(zip(*ranges, strict=True))
        return self._exchange(_RANGES, self._arrays(["text", "int8", "int8"], columns)) if ranges else []

    def notify(self, channel: str, payload: str) -> None:
        self._notifications.append((_NOTIFY, (channel, payload)))

    def listen(self, listener: Listener) -> None:
        self._listener = listener
        if self._wire and not self._wire.pooled:
            with suppress(StoreUnavailable):  # The next connection tries again.
                self._exchange(f"LISTEN {listener.channel}", ())
            listener.watch(self._wire.socket if self._wire else None)

    def read_notifications(self) -> None:
        if self._wire:
            try:
                self._wire.read_without_waiting()
            except Lost:
                self._disconnect()
            else:
                self._pass_on_notifications(self._wire)

    def _pass_on_notifications(self, wire: Wire) -> None:
        while self._listener and (payload := wire.next_notification()) is not None:
            self._listener.hear(payload)

    def table_names(self) -> set[str]:
        self._kinds = {(table, column): kind for table, column, kind in self.query(_COLUMNS)}
        return {table for table, _ in self._kinds}

    def scrub(self, start: int = 0, limit: int | None = None) -> int:
        """The server's files are out of a client's reach."""
        return 0

    def close(self) -> None:
        self._closed = True
        self._disconnect()

    def _write(self, sql: str, table: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        """One statement for any number of rows, which `sql` finds in `{given}`."""
        if not rows:
            return
        if not all((table, each) in self._kinds for each in columns) and table not in self.table_names():
            raise StoreError(f"the store at {self.label} is corrupt: it has no table {table}")
        kinds = [self._kinds[table, column] for column in columns]
        given = f"unnest({','.join(f'?::{kind}[]' for kind in kinds)}) AS given ({','.join(columns)})"
        self.execute(sql.format(given=given), self._arrays(kinds, list(zip(*rows, strict=True))))

    def _arrays(self, kinds: Sequence[str], columns: Sequence[Sequence[Any]]) -> list[bytes]:
        try:
            return [array(kind, values) for kind, values in zip(kinds, columns, strict=True)]
        except (UnicodeEncodeError, struct.error) as error:
            raise StoreError(f"the store at {self.label} can't hold a value: {error}") from None

    def _exchange(self, sql: str, params: Sequence[object], optional: Sequence[Statement] = ()) -> list[Any]:
        statements, self._held = [*self._held, (sql, params)], []
        opening = not self._begun or statements[0][0] == BEGIN
        if not opening and self._wire is None:
            raise StoreUnavailable(
                f"the store at {self.label} can't be used for now: the connection was lost"
            )
        keeps_plans = self._wire is not None and not self._wire.pooled
        if opening and keeps_plans and sql != "ROLLBACK" and (now := time.monotonic()) > self._replan_at:
            self._replan_at = now + _REPLAN_SECONDS
            statements.insert(self._begun, ("DISCARD PLANS", ()))
        # An idle connection may have died long ago. That costs the caller nothing if no work is lost.
        may_repeat = opening and sql != "COMMIT" and self._wire is not None
        while True:
            try:
                wire = self._wire or self._connect()
                rows = wire.exchange(statements, optional)
                self.incarnation = wire.server_started
                self._pass_on_notifications(wire)
                return rows
            except Refused as refusal:
                raise self._explain(refusal) from None
            except Lost as loss:
                self._disconnect()
                self._unsettled |= sql == "COMMIT"
                if not may_repeat:
                    raise StoreUnavailable(
                        f"the store at {self.label} can't be used for now: {loss}"
                    ) from None
                may_repeat = False
            except BaseException:  # such as Ctrl-C, with replies still on their way
                self._disconnect()
                self._unsettled |= sql == "COMMIT"
                raise

    def _connect(self) -> Wire:
        if self._closed:
            raise StoreError(f"the store at {self.label} is closed")
        wire = self._address.connect()
        # Without this, a schema that the role may not use would just seem to be missing.
        setup: list[Statement] = [("SELECT to_regclass('forerun.runs') IS NULL", ())]
        if self._unsettled:
            # The last connection may still be committing. No read is true until it has ended either way.
            setup += [(_END_PAUSED, (IDLE_SECONDS,)), (_TAKE_TURN, ())]
            setup += [(_NEXT_ROUND, ())] if self._has_guessed else []
        try:
            wire.configure(_settings(has_lz4=bool(wire.exchange([(_HAS_LZ4, ())]))))
            listener = None if wire.pooled else self._listener
            wire.exchange([*setup, (f"LISTEN {listener.channel}", ())] if listener else setup)
        except BaseException:
            wire.close()
            raise
        self._wire, self._unsettled = wire, False
        if listener:
            listener.watch(wire.socket)
        return wire

    def _disconnect(self) -> None:
        if self._wire:
            if self._listener:
                self._listener.watch(None)
            self._wire.close()
            self._wire = None

    def _explain(self, refusal: Refused) -> StoreError:
        code, store = refusal.code, f"the store at {self.label}"
        if code == _DIVISION_BY_ZERO:
            return KeysChanged(f"the keys of {store} have changed")
        if code == _NOT_A_NUMBER and (found := re.search(rf"{_WRONG_GUESS}(\d+)", str(refusal))):
            self._round = found[1]
            return WrongGuess(f"a row of {store} has changed")
        if code in _COLLISIONS and self._begun and self._wire and not self._alone:
            self._turns_alone = _TURNS_ALONE
            return Contended(f"{store} is busy: {refusal}")
        if code == _LOCK_TIMEOUT:
            self._end_paused()
            return StoreUnavailable(f"{store} can't be used for now: another program holds a lock")
        if code.startswith((*_PASSING, "40")) or not code:
            if code == "25006":
                self._disconnect()  # the next connection may find the new primary
            return StoreUnavailable(f"{store} can't be used for now: {refusal}")
        if code.startswith("XX"):
            return StoreError(f"{store} is corrupt: {refusal}")
        return StoreError(f"{store} failed: {refusal}")

    def _end_paused(self) -> None:
        if wire := self._wire:
            try:
                with suppress(Refused, Lost):
                    wire.exchange([("ROLLBACK", ())])
                    wire.exchange([(_END_PAUSED, (IDLE_SECONDS,))])
            finally:
                self._disconnect()
