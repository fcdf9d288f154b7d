"""Queries for people who look through a store. They stay quick among millions of runs."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple

from forerun.errors import NotFound
from forerun.storage.log.store import Store
from forerun.storage.model.rows import RunRow, SuspensionRow

ENDED = ("completed", "failed", "cancelled")
_FEW = 60_000
_ROWS_A_QUERY = 200
_ABOVE_ALL = 2**62
_LAST_CHARACTER = "\U0010ffff"


class _Filter(NamedTuple):
    numbers: str  # selects the matching runs through an index
    test: str  # says whether one run matches, in a form that no index serves
    params: Sequence[object]
    matches: str = ""  # a quicker way to count them


def find_runs(
    store: Store,
    status: str | None = None,
    workflow: str | None = None,
    attributes: Mapping[str, str] | None = None,
    limit: int = 100,
    before: str | None = None,
    *,
    parent: str | None = None,
    text: str | None = None,
) -> list[RunRow]:
    """Newest first. `text` is the start of an id, or a workflow's name."""
    filters = [_attribute(*pair) for pair in (attributes or {}).items()]
    filters += [_status(status)] if status else []
    filters += [_column(name, value) for name, value in (("name", workflow), ("parent", parent)) if value]
    top = _ABOVE_ALL if before is None else _number(store, before)
    if text:
        prefix = _id_prefix(text)
        numbers = {
            *_newest(store, [*filters, prefix], min(top, _last(store, prefix) + 1), limit),
            *_newest(store, [*filters, _column("name", text)], top, limit),
        }
    else:
        numbers = {*_newest(store, filters, top, limit)}
    newest, rows = sorted(numbers, reverse=True)[:limit], []
    for start in range(0, len(newest), _ROWS_A_QUERY):
        some = newest[start : start + _ROWS_A_QUERY]
        marks = ",".join("?" * len(some))
        rows += store.rows(RunRow, f"number IN ({marks}) ORDER BY number DESC", *some)
    return rows


def newest_first(store: Store, runs: Sequence[RunRow]) -> list[RunRow]:
    """In the order that `before` pages by. Their times won't do, since one commit's runs share a time."""
    numbers: dict[str, int] = {}
    for start in range(0, len(runs), _ROWS_A_QUERY):
        ids = [run.id for run in runs[start : start + _ROWS_A_QUERY]]
        numbers.update(
            store.query(f"SELECT id, number FROM runs WHERE id IN ({','.join('?' * len(ids))})", ids)
        )
    return sorted((run for run in runs if run.id in numbers), key=lambda run: -numbers[run.id])


def _newest(store: Store, filters: Sequence[_Filter], top: int, limit: int) -> list[int]:
    """Starts from a filter's index if it has few matches, and otherwise walks back in time.

    The database can't choose for itself, as it doesn't know how common a value is.
    """
    rare = next((each for each in filters if _has_few(store, each)), None)
    # `number + 0` keeps the database from walking back in time after all.
    source, order = (
        (f"{rare.numbers} AND", "number + 0") if rare else ("SELECT number FROM runs WHERE", "number")
    )
    others = [each for each in filters if each is not rare]
    terms = " AND ".join([f"{order} < ?", *(each.test for each in others)])
    params = [
        *(rare.params if rare else ()),
        top,
        *(value for each in others for value in each.params),
        limit,
    ]
    return [number for (number,) in store.query(f"{source} {terms} ORDER BY {order} DESC LIMIT ?", params)]


def _has_few(store: Store, filter: _Filter) -> bool:
    return not store.query(f"{filter.matches or filter.numbers} LIMIT 1 OFFSET {_FEW}", filter.params)


def _last(store: Store, filter: _Filter) -> int:
    """Ids that begin alike are often of one period, which may be long ago."""
    return store.query(f"SELECT max(number + 0) FROM ({filter.numbers}) AS found", filter.params)[0][0] or 0


def _number(store: Store, run_id: str) -> int:
    for (number,) in store.query("SELECT number FROM runs WHERE id = ?", (run_id,)):
        return int(number)
    raise NotFound(f"there is no run {run_id!r}")


def _column(name: str, value: str, index_condition: str = "") -> _Filter:
    numbers = f"SELECT number FROM runs WHERE {name} = ? {index_condition}"
    return _Filter(numbers, f"{name} || '' = ?", (value,))


def _status(status: str) -> _Filter:
    if status == "completed":
        return _column("status", status)
    unhappy = "AND status IN ('failed', 'cancelled')"
    return _column("status", status, unhappy if status in ENDED else "AND ended_at IS NULL")


def _attribute(name: str, value: str) -> _Filter:
    ids = "SELECT run_id FROM attributes WHERE name = ? AND value = ?"
    test = "(SELECT a.value FROM attributes a WHERE a.run_id = runs.id AND a.name = ?) = ?"
    return _Filter(f"SELECT number FROM runs WHERE id IN ({ids})", test, (name, value), ids)


def _id_prefix(prefix: str) -> _Filter:
    numbers = "SELECT number FROM runs WHERE id >= ? AND id < ?"
    return _Filter(numbers, "id || '' >= ? AND id || '' < ?", (prefix, prefix + _LAST_CHARACTER))


def inbox(store: Store, limit: int, after: int) -> list[tuple[int, SuspensionRow, str]]:
    """Open suspensions, oldest first, each with its place in that order and its workflow's name."""
    sql = (
        "SELECT s.number, s.id, s.state, r.name FROM suspensions s JOIN runs r ON r.id = s.run_id"
        " WHERE s.status = 'open' AND s.number > ? ORDER BY s.number LIMIT ?"
    )
    rows = store.query(sql, (after, limit))
    return [
        (number, row, name)
        for number, id, state, name in rows
        if (row := store.row(SuspensionRow, id, state))
    ]


def count_children(store: Store, run_id: str) -> int:
    """How many stored runs this one has started."""
    count: int = store.query("SELECT count(*) FROM runs WHERE parent = ?", (run_id,))[0][0]
    return count
