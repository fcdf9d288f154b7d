"""What the store needs of a database. All else is shared between SQLite and PostgreSQL."""

from collections.abc import Mapping, Sequence
from typing import Any, Protocol, Self

from forerun.errors import StoreUnavailable


class Contended(StoreUnavailable):
    """Another transaction was in the way, and nothing was stored. The next one runs alone, so try again."""


class KeysChanged(Contended):
    """The store's record of its keys is not the one that this writer knows."""


class WrongGuess(StoreUnavailable):
    """A row is not as the transaction took it to be, and nothing was stored."""


class Unencrypted:
    """The part of `Database` that has nothing to do in a store without a key."""

    @property
    def raw(self) -> Self:
        return self

    def conceal(self, data: bytes) -> bytes:
        return data

    def reveal(self, stored: bytes) -> bytes | None:
        return stored

    def hide(self, digest: str) -> str:
        return digest


class Listener(Protocol):
    """Gets the notifications of one channel."""

    channel: str  # letters, digits and underscores

    def watch(self, socket: int | None) -> None:
        """From now on, `read_notifications` is to be called whenever this socket is readable."""

    def hear(self, payload: bytes) -> None: ...


class Database(Protocol):
    """One connection. SQL has `?` for parameters. Every failure is a `StoreError`.

    Within a transaction a write may be held back, and then fails at a later read or at the commit.
    """

    label: str  # names the store in messages, without any password
    types: dict[str, str]  # what the schema's {serial}, {key}, {bytes} and {real} stand for
    is_remote: bool  # Each read is a round trip.

    @property
    def raw(self) -> "Database":
        """The same connection, with binary columns as they are stored."""

    def conceal(self, data: bytes) -> bytes:
        """What `raw` should store for this data."""

    def reveal(self, stored: bytes) -> bytes | None:
        """The reverse of `conceal`. None if it can't be decrypted."""

    @property
    def find_bytes(self) -> str | None:
        """The SQL function that gives the place of its second argument in its first, or 0.

        None if the database can't see into what it stores.
        """

    @property
    def incarnation(self) -> object:
        """Changes when another server takes over, which may lack the last commits of the one before."""

    def begin(self) -> None: ...

    def expect_keys(self, record: str) -> None:
        """Fails the transaction with `KeysChanged` unless this is the store's record of its keys."""

    def go_alone(self) -> None:
        """Makes the next transaction wait until no other is open, and keep others out."""

    def commit(self) -> None: ...

    def rollback(self) -> None: ...

    def tidy(self) -> None:
        """Begins upkeep that a later commit would otherwise wait for. A log calls it after each one."""

    def query(self, sql: str, params: Sequence[object] = ()) -> list[Any]: ...

    def execute(self, sql: str, params: Sequence[object] = ()) -> None: ...

    def lock(self, table: str, ids: Sequence[str]) -> list[tuple[str, bytes]]:
        """Reads the `id` and `state` of these rows, and keeps other writers off them until the commit."""

    def lock_where(self, table: str, condition: str, params: Sequence[object]) -> list[tuple[str, bytes]]:
        """As `lock`, for rows that still meet the condition once locked. ORDER BY and LIMIT may follow."""

    def expect(self, table: str, states: Mapping[str, bytes | None]) -> None:
        """Locks these rows, and fails the transaction with `WrongGuess` unless they have these stored states.

        None stands for no row. The check may be held back like a write.
        """

    def lock_store(self) -> None:
        """Keeps others who call this waiting until the commit."""

    def insert(self, table: str, columns: Sequence[str], rows: Sequence[Any], ignore: bool = False) -> None:
        """With `ignore`, rows that exist already are left as they are."""

    def update(self, table: str, columns: Sequence[str], rows: Sequence[Any]) -> None:
        """Each row has the columns' values and then its `id`."""

    def clear(self, table: str, column: str, rows: Sequence[Any]) -> None:
        """Each row has a value and then its `id`. If the column still has that value, it becomes NULL."""

    def delete(self, table: str, columns: Sequence[str], rows: Sequence[Any]) -> None: ...

    def read_ranges(self, ranges: Sequence[tuple[str, int, int]]) -> list[tuple[str, int, int, bytes]]:
        """The log's `run_id`, `seq`, epoch (the column `token`) and `data`, in any order, for each range."""

    def notify(self, channel: str, payload: str) -> None:
        """Tells the channel's listener once the transaction has committed. That may fail silently."""

    def listen(self, listener: Listener) -> None:
        """It is given a socket only if notifications can reach this connection."""

    def read_notifications(self) -> None:
        """Passes on those that have arrived, without waiting."""

    def table_names(self) -> set[str]: ...

    def prepare(self) -> None:
        """Sets what lasts beyond the connection. Called once the store is known to be ours or empty."""

    def hide(self, digest: str) -> str:
        """The name under which a large value is stored. In an encrypted store it doesn't reveal the
        digest.
        """

    def scrub(self, start: int = 0, limit: int | None = None) -> int:
        """Wipes what deleted and rewritten rows have left in the database's files, as far as it can.

        With a `limit` it looks at only so many pages, and returns the `start` of the next call, or 0.
        """

    def close(self) -> None: ...
