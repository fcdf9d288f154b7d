"""Counts a store's runs, from indexes alone where it can."""

from dataclasses import replace

from forerun.storage.admin.browse import first_rare
from forerun.storage.admin.search import IS_OPEN, IS_UNHAPPY, STATUSES, Condition, Search
from forerun.storage.log.store import Store
from forerun.storage.model.rows import Status

_BY_STATUS = "SELECT status, count(*) FROM runs WHERE {} GROUP BY status"


def runs_by_status(store: Store, search: Search = Search()) -> dict[Status, int]:  # noqa: B008
    """How many of the matching runs have each status, all at one moment."""
    conditions = (replace(search, status=None) if search.status == "completed" else search).conditions()
    if readings := search.readings():
        conditions.insert(0, _either(*readings))
    found = _count(store, conditions)
    return {status: found.get(status, 0) if search.status in (None, status) else 0 for status in STATUSES}


def _count(store: Store, conditions: list[Condition]) -> dict[str, int]:
    rare = first_rare(store, conditions)
    tests = [each.indexed if each is rare else each.test for each in conditions]
    params = [value for each in conditions for value in each.params]
    if rare:
        return dict(store.query(_BY_STATUS.format(" AND ".join(tests)), params))
    # Completed runs have no index of their own, so they are counted as the rest.
    queries = [_BY_STATUS.format(" AND ".join([indexed, *tests])) for indexed in (IS_OPEN, IS_UNHAPPY)]
    alone = conditions[0] if len(conditions) == 1 else None
    everything = f"SELECT 1 FROM runs {'WHERE' * bool(tests)} {' AND '.join(tests)}"
    source = (alone.matches or alone.numbers) if alone else everything
    queries.append(f"SELECT 'all', count(*) FROM ({source}) AS found")
    counts: dict[str, int] = dict(store.query(" UNION ALL ".join(queries), params * len(queries)))
    counts["completed"] = counts.pop("all") - sum(counts.values())
    return counts


def _either(one: Condition, other: Condition) -> Condition:
    indexed = f"number IN ({one.numbers} UNION ALL {other.numbers})"
    return Condition(indexed, f"({one.test} OR {other.test})", [*one.params, *other.params])
