"""Queries for people who look through a store. They stay quick among millions of runs."""

from collections.abc import Collection, Mapping, Sequence

from forerun.errors import NotFound
from forerun.storage.admin import queries
from forerun.storage.admin.search import Condition, Search
from forerun.storage.db.in_lists import in_lists
from forerun.storage.log import succession
from forerun.storage.log.store import Store
from forerun.storage.model.rows import RunRow, SuspensionRow

_FEW = 60_000
_RECENT_PAGES = 8  # A filter that one run in this many meets fills its page from the latest runs.
_ABOVE_ALL = 2**62


def find_runs(
    store: Store,
    status: str | None = None,
    workflow: str | Collection[str] | None = None,
    attributes: Mapping[str, str] | None = None,
    limit: int = 100,
    before: str | None = None,
) -> list[RunRow]:
    """`newest`, for the usual filters."""
    return newest(store, Search(status, workflow, attributes), limit, before)


def newest(store: Store, search: Search, limit: int = 100, before: str | None = None) -> list[RunRow]:
    """The matching runs, newest first. `before` is the id of the previous page's last run."""
    conditions = search.conditions()
    top = _ABOVE_ALL if before is None else _number(store, before)
    if search.text:
        prefix, other = search.readings()
        numbers = {
            *_newest(store, [*conditions, prefix], min(top, _last(store, prefix) + 1), limit),
            *_newest(store, [*conditions, other], top, limit),
        }
    else:
        numbers = {*_newest(store, conditions, top, limit)}
    page, rows = sorted(numbers, reverse=True)[:limit], []
    for marks, some in in_lists(page):
        rows += store.rows(RunRow, f"number IN ({marks}) ORDER BY number DESC", *some)
    return rows


def _newest(store: Store, conditions: Sequence[Condition], top: int, limit: int) -> list[int]:
    """Starts from a condition's index if it has few matches, and otherwise walks back in time.

    To tell which costs as much as those matches, so two cases that cost only a page come first.
    """
    if len(conditions) == 1 and conditions[0].is_in_order:
        return _walk(store, f"{conditions[0].numbers} AND", "number", [], conditions[0].params, top, limit)
    if conditions:
        latest = "(SELECT max(number) FROM runs WHERE number < ?)"
        recent = f"SELECT number FROM runs WHERE number > {latest} - ? AND"
        window = min(_RECENT_PAGES * limit, _FEW)
        if len(found := _walk(store, recent, "number", conditions, (top, window), top, limit)) == limit:
            return found
    if (rare := first_rare(store, conditions)) is None:
        return _walk(store, "SELECT number FROM runs WHERE", "number", conditions, (), top, limit)
    # `number + 0` keeps the database from walking back in time after all.
    others = [each for each in conditions if each is not rare]
    return _walk(store, f"{rare.numbers} AND", "number + 0", others, rare.params, top, limit)


def _walk(
    store: Store,
    source: str,
    order: str,
    tests: Sequence[Condition],
    params: Sequence[object],
    top: int,
    limit: int,
) -> list[int]:
    """`source` is the start of a query, and takes `params`."""
    terms = " AND ".join([f"{order} < ?", *(each.test for each in tests)])
    params = [*params, top, *(value for each in tests for value in each.params), limit]
    return [number for (number,) in store.query(f"{source} {terms} ORDER BY {order} DESC LIMIT ?", params)]


def first_rare(store: Store, conditions: Sequence[Condition]) -> Condition | None:
    """One that few runs meet. The database can't choose, as it doesn't know how common a value is."""
    for each in conditions:
        if not store.query(f"{each.matches or each.numbers} LIMIT 1 OFFSET {_FEW}", each.params):
            return each
    return None


def _last(store: Store, prefix: Condition) -> int:
    """Ids that begin alike are often of one period, which may be long ago."""
    return store.query(f"SELECT max(number + 0) FROM ({prefix.numbers}) AS found", prefix.params)[0][0] or 0


def _number(store: Store, run_id: str) -> int:
    for (number,) in store.query("SELECT number FROM runs WHERE id = ?", (run_id,)):
        return int(number)
    raise NotFound(f"there is no run {run_id!r}")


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


def count_inbox(store: Store) -> int:
    """How many suspensions are open."""
    count: int = store.query("SELECT count(*) FROM suspensions WHERE status = 'open'")[0][0]
    return count


def run_of(store: Store, run_id: str, generation: int) -> RunRow:
    """The run that had this id at that generation, which may be under another id by now."""

    def find(id: str) -> RunRow | None:
        return next(iter(store.rows(RunRow, "id = ?", id)), None)

    return succession.run_of(queries.get_run(store, run_id), generation, find)
