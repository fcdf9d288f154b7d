"""Queries for people who look through a store. Each reads about a page, however many runs there are."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forerun.storage import queries
from forerun.storage.rows import RunRow, SuspensionRow
from forerun.storage.store import Store
from forerun.storage.transaction import unpack_row

ENDED = ("completed", "failed", "cancelled")
_FEW = 20_000  # up to this many matches are fetched and sorted; more are found sooner by a walk back in time
_LAST_CHARACTER = "\U0010ffff"


class _Term(NamedTuple):
    sql: str
    params: Sequence[object] = ()


def find_runs(
    store: Store,
    status: str | None = None,
    workflow: str | None = None,
    attributes: Mapping[str, str] | None = None,
    parent: str | None = None,
    text: str | None = None,
    limit: int = 100,
    before: str | None = None,
) -> list[RunRow]:
    """Newest first. `text` is the start of an id, or a workflow's name."""
    terms = [_attribute(store, *pair) for pair in (attributes or {}).items()]
    for sql, value in (("status = ?", status), ("name = ?", workflow), ("parent = ?", parent)):
        if value is not None:
            terms.append(_Term(sql, (value,)))
    if before is not None:
        queries.get_run(store, before)
        terms.append(_Term("number < (SELECT number FROM runs WHERE id = ?)", (before,)))
    # Ended and unfinished runs are indexed apart, so each kind gets a query of its own.
    halves = [_Term("ended_at IS NOT NULL"), _Term("ended_at IS NULL")]
    if status is not None:
        halves = [halves[status not in ENDED]]
    ways = [[]] if not text else [[_id_prefix(store, text)], [_Term("name = ?", (text,))]]
    numbers = {n for half in halves for way in ways for n in _newest(store, [*terms, half, *way], limit)}
    return [
        unpack_row(RunRow, state)
        for number in sorted(numbers, reverse=True)[:limit]
        for (state,) in store.query("SELECT state FROM runs WHERE number = ?", (number,))
    ]


def _newest(store: Store, terms: Sequence[_Term], limit: int) -> list[int]:
    sql = f"SELECT number FROM runs WHERE {' AND '.join(t.sql for t in terms)} ORDER BY number DESC LIMIT ?"
    return [number for (number,) in store.query(sql, [*(p for term in terms for p in term.params), limit])]


def _are_few(store: Store, select: str, params: Sequence[object]) -> bool:
    return not store.query(f"{select} LIMIT 1 OFFSET {_FEW}", params)


def _attribute(store: Store, name: str, value: str) -> _Term:
    select, params = "SELECT run_id FROM attributes WHERE name = ? AND value = ?", (name, value)
    if _are_few(store, select, params):
        return _Term(f"number IN (SELECT number FROM runs WHERE id IN ({select}))", params)
    sql = "EXISTS (SELECT 1 FROM attributes a WHERE a.run_id = runs.id AND a.name = ? AND a.value = ?)"
    return _Term(sql, params)


def _id_prefix(store: Store, prefix: str) -> _Term:
    select, params = "SELECT number FROM runs WHERE id >= ? AND id < ?", (prefix, prefix + _LAST_CHARACTER)
    if _are_few(store, select, params):
        return _Term(f"number IN ({select})", params)
    return _Term("substr(id, 1, ?) = ?", (len(prefix), prefix))


def inbox(store: Store, limit: int, after: int) -> list[tuple[int, SuspensionRow, str]]:
    """Open suspensions, oldest first, each with its place in that order and its workflow's name."""
    sql = (
        "SELECT s.number, s.state, r.name FROM suspensions s JOIN runs r ON r.id = s.run_id"
        " WHERE s.status = 'open' AND s.number > ? ORDER BY s.number LIMIT ?"
    )
    rows = store.query(sql, (after, limit))
    return [(number, unpack_row(SuspensionRow, state), name) for number, state, name in rows]


def count_children(store: Store, run_id: str) -> int:
    count: int = store.query("SELECT count(*) FROM runs WHERE parent = ?", (run_id,))[0][0]
    return count
