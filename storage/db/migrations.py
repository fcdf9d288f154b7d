"""The tables, and the format version that guards them."""

import secrets
import time

from forerun.checks import NAME_BYTES
from forerun.errors import StoreError, StoreUnavailable
from forerun.storage.db.backfill import fill_origins
from forerun.storage.db.checksums import seal
from forerun.storage.db.database import Database
from forerun.storage.db.keyring import KeyRecord, first_record, unlock
from forerun.storage.db.keys import Keys
from forerun.storage.db.transaction import read_row
from forerun.storage.model.events import pack
from forerun.storage.model.rows import HookTypeRow, TokenRow, TypedHook

# Entry N takes a store from format N to N + 1. A released entry never changes.
MIGRATIONS = [
    """
    CREATE TABLE forerun_meta (id TEXT PRIMARY KEY, value TEXT NOT NULL);

    CREATE TABLE runs (
        number {serial}, id {key} NOT NULL UNIQUE, slot INTEGER NOT NULL, name TEXT NOT NULL,
        version TEXT NOT NULL, status TEXT NOT NULL, holder TEXT, due_at {real}, ended_at {real},
        parent TEXT, queue TEXT, priority INTEGER NOT NULL, state {bytes} NOT NULL);
    CREATE INDEX runs_open ON runs (status, holder, number) WHERE ended_at IS NULL;
    CREATE INDEX runs_unhappy ON runs (status) WHERE status IN ('failed', 'cancelled');
    CREATE INDEX runs_named ON runs (name, number);
    CREATE INDEX runs_due ON runs (due_at) WHERE due_at IS NOT NULL;
    CREATE INDEX runs_children ON runs (parent) WHERE parent IS NOT NULL;
    CREATE INDEX runs_queued ON runs (queue, priority DESC, number) WHERE status = 'queued';

    CREATE TABLE log (
        run_id TEXT NOT NULL, seq BIGINT NOT NULL, token BIGINT NOT NULL, data {bytes} NOT NULL,
        PRIMARY KEY (run_id, seq));

    CREATE TABLE chunks (
        run_id TEXT NOT NULL, stream TEXT NOT NULL, stop BIGINT NOT NULL, data {bytes} NOT NULL,
        PRIMARY KEY (run_id, stream, stop));

    CREATE TABLE streams (id TEXT PRIMARY KEY, run_id TEXT NOT NULL, state {bytes} NOT NULL);
    CREATE INDEX streams_run ON streams (run_id);

    CREATE TABLE watchers (
        number {serial}, id TEXT NOT NULL UNIQUE, run_id TEXT NOT NULL, state {bytes} NOT NULL);
    CREATE INDEX watchers_run ON watchers (run_id, number);

    CREATE TABLE attributes (
        run_id TEXT NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run_id, name));
    CREATE INDEX attributes_search ON attributes (name, value);

    CREATE TABLE tokens (id TEXT PRIMARY KEY, run_id TEXT NOT NULL, state {bytes} NOT NULL);
    CREATE INDEX tokens_run ON tokens (run_id);

    CREATE TABLE write_keys (id TEXT PRIMARY KEY, run_id TEXT NOT NULL, state {bytes} NOT NULL);
    CREATE INDEX write_keys_run ON write_keys (run_id);

    CREATE TABLE suspensions (
        number {serial}, id TEXT NOT NULL UNIQUE, run_id TEXT NOT NULL, status TEXT NOT NULL,
        state {bytes} NOT NULL);
    CREATE INDEX suspensions_run ON suspensions (run_id, status);
    CREATE INDEX suspensions_open ON suspensions (number) WHERE status = 'open';

    CREATE TABLE queues (id TEXT PRIMARY KEY, due_at {real}, state {bytes} NOT NULL);
    CREATE INDEX queues_due ON queues (due_at) WHERE due_at IS NOT NULL;

    CREATE TABLE schedules (
        id TEXT PRIMARY KEY, version TEXT NOT NULL, due_at {real}, state {bytes} NOT NULL);
    CREATE INDEX schedules_due ON schedules (due_at) WHERE due_at IS NOT NULL;

    CREATE TABLE routes (id TEXT PRIMARY KEY, state {bytes} NOT NULL);

    CREATE TABLE blobs (id TEXT PRIMARY KEY, parts INTEGER NOT NULL, touched_at {real} NOT NULL);
    CREATE TABLE blob_parts (
        blob_id TEXT NOT NULL, part INTEGER NOT NULL, data {bytes} NOT NULL, PRIMARY KEY (blob_id, part));
    CREATE TABLE blob_uses (run_id TEXT NOT NULL, blob_id TEXT NOT NULL, PRIMARY KEY (run_id, blob_id));
    CREATE INDEX blob_users ON blob_uses (blob_id);
    """,
    # Format 2 also has events, fields and values that the release of format 1 would misread.
    """
    CREATE TABLE environments (id TEXT PRIMARY KEY, engine TEXT NOT NULL, state {bytes} NOT NULL);

    CREATE TABLE hook_types (id TEXT PRIMARY KEY, run_id TEXT NOT NULL, state {bytes} NOT NULL);
    CREATE INDEX hook_types_run ON hook_types (run_id);

    CREATE TABLE schedule_blobs (id TEXT PRIMARY KEY, blob_id TEXT NOT NULL);
    CREATE INDEX schedule_blobs_blob ON schedule_blobs (blob_id);
    """,
    # So has format 3, for the release of format 2. `attributes` is made again with the collation of a run's
    # id, without which PostgreSQL can't look up a run's attributes from its row.
    """
    ALTER TABLE runs ADD COLUMN key_hash TEXT NOT NULL DEFAULT '';
    DROP INDEX runs_queued;
    CREATE INDEX runs_queued ON runs (queue, key_hash, priority DESC, number) WHERE status = 'queued';

    CREATE TABLE lanes (
        id TEXT PRIMARY KEY, queue TEXT NOT NULL, priority INTEGER NOT NULL, turn BIGINT, full_at INTEGER,
        state {bytes} NOT NULL);
    CREATE INDEX lanes_next ON lanes (queue, priority DESC, turn) WHERE turn IS NOT NULL;
    CREATE INDEX lanes_full ON lanes (queue, full_at) WHERE full_at IS NOT NULL;

    CREATE TABLE tickets (
        number {serial}, id TEXT NOT NULL UNIQUE, run_id TEXT NOT NULL, queue TEXT NOT NULL,
        key_hash TEXT NOT NULL, priority INTEGER NOT NULL, status TEXT NOT NULL, state {bytes} NOT NULL);
    CREATE INDEX tickets_run ON tickets (run_id);
    CREATE INDEX tickets_queued ON tickets (queue, key_hash, priority DESC, number) WHERE status = 'queued';

    ALTER TABLE runs ADD COLUMN workflow TEXT;
    ALTER TABLE runs ADD COLUMN created_at {real};
    DROP INDEX runs_named;
    CREATE INDEX runs_named ON runs (name, number, created_at, version, workflow);
    DROP INDEX runs_children;
    CREATE INDEX runs_children ON runs (parent, number) WHERE parent IS NOT NULL;
    CREATE TABLE old_attributes AS SELECT run_id, name, value FROM attributes;
    DROP TABLE attributes;
    CREATE TABLE attributes (
        run_id {key} NOT NULL, name TEXT NOT NULL, value TEXT NOT NULL, PRIMARY KEY (run_id, name));
    INSERT INTO attributes SELECT run_id, name, value FROM old_attributes;
    DROP TABLE old_attributes;
    CREATE INDEX attributes_search ON attributes (name, value);
    CREATE TABLE executions (id TEXT PRIMARY KEY, run_id TEXT NOT NULL, state {bytes} NOT NULL);
    CREATE INDEX executions_run ON executions (run_id);
    CREATE TABLE latest (id TEXT PRIMARY KEY, run_id TEXT NOT NULL, state {bytes} NOT NULL);
    CREATE INDEX latest_run ON latest (run_id);
    ALTER TABLE write_keys ADD COLUMN open_to TEXT;
    DROP INDEX write_keys_run;
    CREATE INDEX write_keys_run ON write_keys (run_id, open_to);

    CREATE TABLE revisions (
        run_id TEXT NOT NULL, series BIGINT NOT NULL, number BIGINT NOT NULL, retired_at BIGINT,
        data {bytes} NOT NULL, PRIMARY KEY (run_id, series, number));
    CREATE INDEX revisions_retired ON revisions (run_id, retired_at) WHERE retired_at IS NOT NULL;
    """,
]
FORMAT = len(MIGRATIONS)
_LONGEST_MIGRATION_SECONDS = 600.0


def migrate(db: Database, keys: Keys | None = None) -> None:
    """Creates the tables or brings them up to date. Writes nothing to a store that isn't ours to read.

    A store that is created with `keys` is encrypted.
    """
    if (found := _format(db)) == FORMAT:
        return
    try:
        found = _lock(db, patience=_LONGEST_MIGRATION_SECONDS if found else 0.0)
        for migration in MIGRATIONS[found:]:
            for statement in filter(str.strip, migration.format(**db.types).split(";")):
                db.execute(statement)
        meta = [("format", ""), ("id", secrets.token_hex(8)), ("engine", "")]
        meta.append(("keys", first_record(keys).text if keys and not found else ""))
        if found == 1:
            _move_hook_types(db)
            _move_schedule_blobs(db)
            # That release didn't make SQLite wipe what it freed.
            meta.append(("needs_vacuum", ""))
        if found in (1, 2):
            record = KeyRecord.parse(key_record(db))
            fill_origins(db, unlock(record, keys, db.label)[0] if record else None)
        db.insert("forerun_meta", ("id", "value"), meta, ignore=True)
        db.update("forerun_meta", ("value",), [(str(FORMAT), "format")])
        db.commit()
    except BaseException:
        db.rollback()
        raise


def _lock(db: Database, patience: float) -> int:
    """Begins a transaction that has the store to itself, and returns the format that the store has by then.

    Programs are upgraded together, so another may be migrating it, for longer than a lock is waited for.
    """
    deadline = time.monotonic() + patience
    while True:
        try:
            db.prepare()
            db.begin()
            db.lock_store()
            return _format(db)
        except StoreUnavailable:
            db.rollback()
            _format(db)  # A lock stops no reader, so this raises if the cause is another.
            if time.monotonic() >= deadline:
                raise
            time.sleep(0.1)


def _move_hook_types(db: Database) -> None:
    """Format 1 kept overflowed hook types in `tokens`, under ids that were padded beyond a token's length."""
    padded = db.query("SELECT id, state FROM tokens WHERE length(id) > ?", (NAME_BYTES,))
    moved = []
    for id, state in padded:
        if (old := read_row(TokenRow, id, state)) and (hook := TypedHook.of(old.hook)):
            row = HookTypeRow(HookTypeRow.key(old.run_id, old.hook.name), old.run_id, hook)
            moved.append((row.id, row.run_id, seal(pack(row))))
    db.insert("hook_types", ("id", "run_id", "state"), moved)
    db.delete("tokens", ("id",), [(id,) for id, _ in padded])


def _move_schedule_blobs(db: Database) -> None:
    """Format 1 listed a schedule in `blob_uses` as if it were a run, with ":" and padding after its id."""
    padded = db.query("SELECT run_id, blob_id FROM blob_uses WHERE length(run_id) > ?", (NAME_BYTES,))
    moved = [(id.rstrip("/").removesuffix(":"), blob) for id, blob in padded]
    db.insert("schedule_blobs", ("id", "blob_id"), moved)
    db.delete("blob_uses", ("run_id", "blob_id"), padded)


def key_record(db: Database) -> str:
    """Empty for a plain store."""
    return next((text for (text,) in db.query("SELECT value FROM forerun_meta WHERE id = 'keys'")), "")


def _format(db: Database) -> int:
    tables = db.table_names()
    if not tables:
        return 0
    ours = "forerun_meta" in tables and db.query("SELECT value FROM forerun_meta WHERE id = 'format'")
    if not ours or not ours[0][0].isdecimal():
        raise StoreError(f"{db.label} holds a database that is not a Forerun store")
    found = int(ours[0][0])
    if found > FORMAT:
        raise StoreError(
            f"the store at {db.label} has format {found}, from a newer Forerun. "
            f"This one reads up to format {FORMAT}: upgrade it"
        )
    return found
