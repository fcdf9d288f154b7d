"""One transaction: rows are read in bulk, changed in memory and written in bulk."""

import logging
from collections import defaultdict
from collections.abc import Callable, Container, Iterable, Sequence
from functools import cache, cached_property
from itertools import compress
from operator import attrgetter, ne
from typing import Any, Generic, TypeVar, cast

import msgspec

from forerun.errors import NotFound, StoreError
from forerun.storage.codec.blobs import is_digest
from forerun.storage.db.checksums import read_sealed, seal, unseal
from forerun.storage.db.database import Database
from forerun.storage.db.guesses import Guesses
from forerun.storage.db.salvage import REPLACEMENTS, StandIn
from forerun.storage.model import run_states
from forerun.storage.model.events import Event, pack
from forerun.storage.model.messages import Sighting
from forerun.storage.model.notices import Notice
from forerun.storage.model.rows import (
    BEING_DELETED,
    PARKED,
    KeyRow,
    QueueRow,
    Row,
    RunRow,
    SuspensionRow,
    TokenRow,
)

logger = logging.getLogger("forerun")

R = TypeVar("R", bound=Row)
OUTSIDE = 0  # the epoch of entries that no holder wrote
_SIGHTED = (TokenRow, KeyRow, SuspensionRow)  # the rows that a message or an answer touches, beside its run's
_split_events = msgspec.msgpack.Decoder(list[msgspec.Raw]).decode


_Getter = Callable[[Row], tuple[object, ...]]


def _getter(names: Sequence[str]) -> _Getter:
    if len(names) > 1:
        return attrgetter(*names)
    return (lambda row: (getattr(row, names[0]),)) if names else lambda row: ()


@cache
def _codec(kind: type[Row]) -> tuple[Any, _Getter, _Getter]:
    """The functions that decode a row, that give its columns, and that give what those depend on."""
    sources = [kind.SOURCES.get(name, name) for name in kind.COLUMNS]
    return msgspec.msgpack.Decoder(kind).decode, _getter(kind.COLUMNS), _getter(sources)


@cache
def _update(kind: type[Row], differs: tuple[bool, ...]) -> tuple[tuple[str, ...], _Getter]:
    """Naming only the columns that differ spares the others' indexes."""
    names = tuple(compress(kind.COLUMNS, differs))
    return ("state", *names), _getter(names)


def read_row(kind: type[R], id: str, state: bytes | None) -> R | None:
    """None if it is damaged."""
    row: R | None = read_sealed(_codec(kind)[0], state)
    return row if row is not None and row.id == id else None


def salvaged(db: Database, kind: type[R], id: str) -> R | None:
    """What takes the place of a damaged row: see salvage.py."""
    if kind not in REPLACEMENTS:
        raise StoreError(f"the store is corrupt: the row {id!r} of {kind.TABLE} can't be read")
    return cast(R | None, REPLACEMENTS[kind](db, id))


def blob_name(db: Database, key: str) -> str:
    """What the tables call a large value or a code snapshot. Given such a name, it returns it."""
    return db.hide(key) if is_digest(key) else key


class Rows(Generic[R]):
    """The rows of one table that this transaction has locked."""

    def __init__(self, db: Database, kind: type[R], guesses: Guesses | None) -> None:
        self._db, self._raw = db, db.raw
        self.guesses = guesses
        self._kind = kind
        _, self._columns, self._sources = _codec(kind)
        self.loaded: dict[str, R | None] = {}
        self.damaged: list[tuple[R, dict[str, Any]]] = []  # each salvaged row, with its stored columns
        # Each row's `state` as it is stored: when it was first read, and if it has been written since.
        self.first_states: dict[str, bytes] = {}
        self.new_states: dict[str, bytes] = {}
        self.has_guessed = False
        self._stored: dict[str, tuple[object, ...]] = {}  # what each stored row's columns depend on
        self._changed: dict[str, R | None] = {}
        self._flushed: dict[str, bytes] = {}

    def load(self, ids: Iterable[str], likely_new: Container[str] = ()) -> None:
        """Locks and reads those of the rows that aren't loaded yet, in at most one query."""
        if wanted := {id: None for id in ids if id not in self.loaded}:
            self.loaded.update(wanted)
            found = self._guess(self.guesses, wanted, likely_new) if self.guesses else None
            for id, state in self._raw.lock(self._kind.TABLE, list(wanted)) if found is None else found:
                self._adopt(id, state)

    def _guess(
        self, guesses: Guesses, ids: Iterable[str], likely_new: Container[str]
    ) -> list[tuple[str, bytes]] | None:
        """None if any of them has to be read, since the others then cost nothing more."""
        states = {id: guesses.state(self._kind.TABLE, id) for id in ids}
        if not all(state or id in likely_new for id, state in states.items()):
            return None
        self.has_guessed = True
        self._raw.expect(self._kind.TABLE, states)
        return [(id, state) for id, state in states.items() if state]

    def last_state(self, id: str) -> bytes:
        """The stored state of a loaded row, once it is flushed. Empty if it is missing or damaged."""
        if (row := self.loaded[id]) is None or isinstance(row, StandIn):
            return b""
        return self.new_states.get(id) or self.first_states.get(id, b"")

    def get(self, id: str) -> R | None:
        if id not in self.loaded:
            self.load((id,))
        return self.loaded[id]

    def where(self, condition: str, *params: object) -> list[R]:
        """Locks and returns the matching rows."""
        return [row for _, row in self._matching(condition, params) if row]

    def delete_where(self, condition: str, *params: object) -> list[R]:
        """Deletes the matching rows, also those that are damaged past reading, and returns the others."""
        found = self._matching(condition, params)
        for id, _ in found:
            self.delete(id)
        return [row for _, row in found if row]

    def _matching(self, condition: str, params: tuple[object, ...]) -> list[tuple[str, R | None]]:
        """Pending changes are written first, so that the query sees them."""
        self._flushed.update({id: pack(row) for id, row in self._changed.items() if row})
        self._write()
        found = self._raw.lock_where(self._kind.TABLE, condition, params)
        return [(id, self.loaded.get(id) or self._adopt(id, state)) for id, state in found]

    def _adopt(self, id: str, state: bytes) -> R | None:
        if (row := read_row(self._kind, id, self._db.reveal(state))) is None:
            return self._salvage(id)
        self.loaded[id], self._stored[id], self.first_states[id] = row, self._sources(row), state
        return row

    def _salvage(self, id: str) -> R | None:
        table, names = self._kind.TABLE, self._kind.COLUMNS
        (stored,) = self._db.query(f"SELECT {','.join(names)} FROM {table} WHERE id = ?", (id,))
        row = self.loaded[id] = salvaged(self._db, self._kind, id)
        self._stored[id] = stored
        if row and (not isinstance(row, StandIn) or self._columns(row) != stored):
            logger.error("the row %r of the store's table %s is damaged", id, table)
            self.damaged.append((row, dict(zip(names, stored, strict=True))))
            self.put(row)
        return row

    def rewrite(self, row: R) -> None:
        """Saves every column of a row, for one that a query found although its state doesn't match."""
        self._stored[row.id] = (object(),) * len(self._kind.COLUMNS)
        self.put(row)

    def put(self, row: R) -> None:
        """Saves a row as it is at the commit. One that wasn't read first is taken to be new."""
        self.loaded[row.id] = self._changed[row.id] = row

    def overwrite(self, row: R) -> None:
        """Saves a row in place of any that has its id, without reading that."""
        if row.id not in self._stored:
            self._db.delete(self._kind.TABLE, ("id",), [(row.id,)])
        self.put(row)

    def delete(self, id: str) -> None:
        self.loaded[id] = self._changed[id] = None

    def flush(self) -> None:
        # A row that was written for a query's sake may have been changed again since.
        for id, state in self._flushed.items():
            if (row := self.loaded[id]) and pack(row) != state:
                self._changed[id] = row
        self._write()

    def _write(self) -> None:
        if not self._changed:
            return
        kind, conceal = self._kind, self._db.conceal
        new, gone = [], []
        stand_ins: list[tuple[object, ...]] = []
        updates: dict[tuple[str, ...], list[Any]] = {}
        for id, row in self._changed.items():
            stored = self._stored.pop(id, None)
            if row is None:
                gone.append((id,))
                continue
            sources = self._stored[id] = self._sources(row)
            if stored is not None and isinstance(row, StandIn):
                stand_ins.append((*self._columns(row), id))
                continue
            state = self.new_states[id] = conceal(seal(pack(row)))
            if stored is None:
                new.append((state, *self._columns(row), id))
            elif stored == sources:
                updates.setdefault(("state",), []).append((state, id))
            else:
                names, values = _update(kind, tuple(map(ne, stored, sources)))
                updates.setdefault(names, []).append((state, *values(row), id))
        self._changed.clear()
        db, table = self._raw, kind.TABLE
        if gone:
            db.delete(table, ("id",), gone)
        if new:
            db.insert(table, ("state", *kind.COLUMNS, "id"), new)
        if stand_ins:
            db.update(table, kind.COLUMNS, stand_ins)
        for names, rows in updates.items():
            db.update(table, names, rows)


class Transaction:
    """The changes of one commit. They gather in memory, and `flush` writes them in a few statements."""

    def __init__(
        self, db: Database, now: float, nonce: Callable[[], bytes], fetch: Callable[[str], bytes]
    ) -> None:
        self.db = db
        self.now = now
        self.nonce = nonce
        self.fetch = fetch  # reads a blob
        self._guesses: Guesses | None = None
        self.runs = Rows(db, RunRow, None)
        self._tables: dict[type[Row], Rows[Any]] = {RunRow: self.runs}
        self.due_runs: dict[str, RunRow] = {}  # runs that their log actor should look at
        self.changed_queues: dict[str, QueueRow] = {}  # queues that may have room or new runs
        self.notices: list[Notice] = []
        self.freed_tokens: list[tuple[str]] = []  # the ids of ended runs, whose hooks' tokens are free
        self.chunks: list[tuple[str, str, int, bytes]] = []
        self.blob_uses: list[tuple[str, str]] = []
        self.attributes: dict[str, dict[str, str | None]] = {}  # changes, by run
        self._entries: defaultdict[str, list[tuple[str, int, int, bytes]]] = defaultdict(list)
        self._last_flushed: dict[str, list[tuple[str, int, int, bytes]]] = {}

    def start_from(self, guesses: Guesses) -> None:
        """Takes rows to be as they were last seen, where it can. The transaction may then raise `WrongGuess`.

        Until it has committed, any other error may also be due to a wrong guess.
        """
        self._guesses = self.runs.guesses = guesses

    @property
    def has_guessed(self) -> bool:
        return any(rows.has_guessed for rows in self._tables.values())

    def sightings(self, guesses: Guesses) -> dict[str, Sighting]:
        """Once it is flushed, how it leaves each run that it has touched."""
        others: defaultdict[str, dict[tuple[str, str], bytes]] = defaultdict(dict)
        for kind in _SIGHTED:
            rows: Rows[Any] = self.table(kind)
            for id, row in rows.loaded.items():
                if row and (state := rows.last_state(id)):
                    others[row.run_id][kind.TABLE, id] = state
        seen = {}
        for id, run in self.runs.loaded.items():
            if run and (state := self.runs.last_state(id)):
                if written := self._last_flushed.get(id):
                    entries = {seq: data for _, seq, epoch, data in written if epoch == OUTSIDE}
                else:
                    entries = self._entries_seen(guesses, id)
                seen[id] = Sighting(run.length, state, entries, others.get(id, {}))
        return seen

    def missing_rows(self) -> list[tuple[str, str]]:
        """The table and id of each row beside a run's that it has deleted, or has not found whole."""
        tables = ((kind.TABLE, self.table(kind)) for kind in _SIGHTED)
        return [(table, id) for table, rows in tables for id in rows.loaded if not rows.last_state(id)]

    def _entries_seen(self, guesses: Guesses, run_id: str) -> dict[int, bytes]:
        """A log changes only with its run's row, so a sighting's entries are true if its row is."""
        sighting = guesses.of(run_id)
        return sighting.entries if sighting and sighting.state == self.runs.first_states.get(run_id) else {}

    def table(self, kind: type[R]) -> Rows[R]:
        """This transaction's rows of that kind."""
        if (rows := self._tables.get(kind)) is None:
            rows = self._tables[kind] = Rows(self.db, kind, self._guesses if kind in _SIGHTED else None)
        return rows

    @cached_property
    def tokens(self) -> Rows[TokenRow]:
        return self.table(TokenRow)

    @cached_property
    def keys(self) -> Rows[KeyRow]:
        return self.table(KeyRow)

    @cached_property
    def suspensions(self) -> Rows[SuspensionRow]:
        return self.table(SuspensionRow)

    @cached_property
    def queues(self) -> Rows[QueueRow]:
        return self.table(QueueRow)

    def run(self, run_id: str) -> RunRow:
        """Locks and returns the run, or raises `NotFound`."""
        run = self.runs.get(run_id)
        if run is None or run.ended_at == BEING_DELETED:
            raise NotFound(f"there is no run {run_id!r}")
        return run

    def append(self, run: RunRow, data: bytes, epoch: int = OUTSIDE) -> None:
        """Adds an entry, which is a packed list of events, to the run's log."""
        self._entries[run.id].append((run.id, run.length, epoch, data))
        run.length += 1
        run.size += len(data)
        run.updated_at = self.now
        self.runs.put(run)

    def append_last(self, run: RunRow, event: Event) -> None:
        """Adds the event that ends a log. It saves a row by joining a holder's entry of this commit."""
        entries = self._entries.get(run.id)
        if entries and entries[-1][2] != OUTSIDE:
            _, seq, epoch, data = entries[-1]
            joined = pack([*_split_events(data), event])
            entries[-1] = run.id, seq, epoch, joined
            run.size += len(joined) - len(data)
        else:
            self.append(run, pack([event]))

    def deliver(self, run: RunRow, *events: Event) -> None:
        """Appends events from outside, and in the same commit makes the run runnable."""
        self.append(run, pack(events))
        self.wake(run)

    def wake(self, run: RunRow) -> None:
        """As `mark_due`, and makes a parked or stalled run runnable. One with a damaged row stays stalled."""
        if run.status in PARKED and not isinstance(run, StandIn):
            run_states.wake(run)
        self.mark_due(run)

    def mark_due(self, run: RunRow) -> None:
        """Saves the run, and has its log actor look at it: to find it a holder, or to answer its waiters."""
        run.due_at = self.now
        self.due_runs[run.id] = run
        self.runs.put(run)

    def read_logs(self, ranges: Sequence[tuple[str, int, int]]) -> list[list[tuple[int, bytes]]]:
        """The epoch and data of each range's entries, with those that this transaction has added.

        The data is empty for an entry that is missing or damaged.
        """
        found: dict[tuple[str, int], tuple[int, bytes]] = {}
        stored = []
        for run_id, start, stop in ranges:
            stop = self._find_at_hand(run_id, start, stop, found)
            if start < stop:
                stored.append((run_id, start, stop))
        for run_id, seq, epoch, data in self.db.read_ranges(stored) if stored else ():
            found[run_id, seq] = epoch, unseal(data)
        lost = OUTSIDE, b""
        return [[found.get((id, seq), lost) for seq in range(start, stop)] for id, start, stop in ranges]

    def size_at_hand(self, run: RunRow, start: int) -> int | None:
        """The bytes in the run's log from `start` on. None if some of those entries would have to be read."""
        found: dict[tuple[str, int], tuple[int, bytes]] = {}
        if self._find_at_hand(run.id, start, run.length, found) > start:
            return None
        return sum(len(data) for _, data in found.values())

    def _find_at_hand(
        self, run_id: str, start: int, stop: int, found: dict[tuple[str, int], tuple[int, bytes]]
    ) -> int:
        """Adds the range's last entries that need no read to `found`, and returns where they begin."""
        if fresh := self._entries.get(run_id):
            stop = min(stop, fresh[0][1])
            for _, seq, epoch, data in fresh:
                found[run_id, seq] = epoch, data
        seen = self._entries_seen(self._guesses, run_id) if self._guesses else {}
        while start < stop and stop - 1 in seen:
            stop -= 1
            found[run_id, stop] = OUTSIDE, seen[stop]
        return stop

    def flush(self) -> None:
        """Writes all changes to the database, without committing them."""
        for rows in self._tables.values():
            rows.flush()
        if self.freed_tokens:
            self.db.delete("tokens", ("run_id",), self.freed_tokens)
            self.freed_tokens = []
        self.flush_additions()

    def flush_additions(self) -> None:
        """Writes the new entries, chunks and attributes, so that a statement which follows sees them."""
        db = self.db
        if self._entries:
            entries = [
                (id, seq, epoch, seal(data))
                for some in self._entries.values()
                for id, seq, epoch, data in some
            ]
            db.insert("log", ("run_id", "seq", "token", "data"), entries)
            self._last_flushed |= self._entries
            self._entries.clear()
        if self.chunks:
            db.insert("chunks", ("run_id", "stream", "stop", "data"), self.chunks)
            self.chunks = []
        if self.blob_uses:
            uses = [(id, blob_name(db, key)) for id, key in self.blob_uses]
            db.insert("blob_uses", ("run_id", "blob_id"), uses, ignore=True)
            self.blob_uses = []
        if self.attributes:
            changes = [(id, *each) for id, values in self.attributes.items() for each in values.items()]
            db.delete("attributes", ("run_id", "name"), [change[:2] for change in changes])
            kept = [change for change in changes if change[2] is not None]
            db.insert("attributes", ("run_id", "name", "value"), kept)
            self.attributes = {}
