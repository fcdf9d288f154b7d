"""Reads the store into the views of `shapes.py`, for the command line and the web page.

Times are seconds since the epoch. Text is as users gave it, so whoever shows it must escape it.
"""

import json
from collections.abc import Iterator
from functools import partial
from itertools import islice
from typing import Any, cast

from forerun import checks
from forerun.client.setup import check_count
from forerun.storage.admin import browse, census, queries
from forerun.storage.admin.lease import live_lease
from forerun.storage.admin.routes import all_routes
from forerun.storage.admin.search import ENDED as ENDED
from forerun.storage.admin.search import STATUSES as STATUSES
from forerun.storage.admin.search import Search
from forerun.storage.codec import blobs
from forerun.storage.log.store import Store, get_blob, get_value
from forerun.storage.model import events as ev
from forerun.storage.model.info import info_of
from forerun.storage.model.requests import STALL, wait_id
from forerun.storage.model.rows import PARKED, RunRow, Status, SuspensionRow
from forerun.storage.model.unread import Unread
from forerun.views import queues, relatives, shapes
from forerun.views.export import plain_value, readable
from forerun.views.maps import Maps
from forerun.views.timeline import Timeline, error_view

CHILDREN_SHOWN = 100
UNREAD_SHOWN = 20


def summary(run: RunRow) -> shapes.RunSummary:
    """`detail` is one line: what it waits for, or why it stalled, failed or was cancelled."""
    return cast(shapes.RunSummary, vars(info_of(run)))


def search(
    store: Store, /, text: str | None = None, *, limit: int = 50, before: str | None = None, **filters: Any
) -> list[shapes.RunSummary]:
    """Summaries, newest first. The filters are those of `Search`, and `before` is a page's last id."""
    check_count(limit, "limit", least=0)
    if before is not None:
        checks.check_name(before, "before, a run's id,")
    return [
        summary(row) for row in browse.newest(store, Search(text=text, **filters).checked(), limit, before)
    ]


def counts(store: Store, /, **filters: Any) -> dict[Status, int]:
    """How many runs have each status, of those that `search` finds."""
    return census.runs_by_status(store, Search(**filters).checked())


def inbox(store: Store, limit: int = 50, after: int = 0) -> list[shapes.OpenSuspension]:
    """Every run's open suspensions, oldest first. `after` is the previous page's last `cursor`."""
    check_count(limit, "limit", least=0)
    rows = browse.inbox(store, limit, after)
    return [{**_suspension(row), "workflow": name, "cursor": number} for number, row, name in rows]


def engine(store: Store) -> shapes.Engine | None:
    """None if no engine is live. A private one ends with the process `pid`."""
    if (lease := live_lease(store)) is None:
        return None
    pid = lease.owner.pid if lease.private else None
    return {"namespace": lease.engine, "private": lease.private, "pid": pid, "dashboard": lease.dashboard}


def outcome(store: Store, run: RunRow, whole: bool = True) -> shapes.RunOutcome:
    """The summary, with `result` and `error`. Unless `whole`, a large value is `{"large_value": key}`."""
    ending = run.outcome
    result = _value(store, run.id, ending.value, whole) if ending and ending.status == "completed" else None
    return {**summary(run), "result": result, "error": error_view(ending.failure if ending else None)}


def detail(store: Store, run_id: str, spans: int | None = 200, whole: bool = False) -> shapes.RunDetail:
    """All about one run. `timeline` has its last `spans` spans, and `waits` is as `waits` gives it."""
    checks.check_name(run_id, "a run's id")
    return queries.read_run(store, run_id, lambda run: _detail(store, run, spans, whole))


def _detail(store: Store, run: RunRow, spans: int | None, whole: bool) -> shapes.RunDetail:
    events = queries.events_between(store, run.id, run.base, run.length)
    timeline = Timeline(events)
    if run.status in PARKED:
        timeline.settle_timers(run.due_at)
    started = events[0]
    assert isinstance(started, ev.Started)
    arguments = _value(store, run.id, started.args, whole)
    if isinstance(arguments, list):
        arguments = dict(zip(("args", "kwargs"), arguments, strict=True))
    unread = Unread(events, run.is_superseded) if run.outcome else None
    children = relatives.child_statuses(store, run)
    shown = timeline.spans(spans, partial(queries.small_value, store, run.id))
    shown = [
        {**span, "id": wait_id(span["id"], run.base)} if span["kind"] == "timer" else span for span in shown
    ]
    return {
        **outcome(store, run, whole),
        "arguments": arguments,
        "attributes": queries.attributes(store, run.id),
        "children": search(store, parent=run.id, limit=CHILDREN_SHOWN) if run.has_children else [],
        "child_count": sum(children.values()),
        "child_statuses": children,
        "caused_by": [summary(each) for each in relatives.causes(store, events)],
        "holder": run.holder if run.held else None,
        "cancelling": run.cancelling and not run.outcome,
        "continued": started.at > run.created_at,
        "retries": run.retries,
        "forked_from": run.forked_from,
        "forks": forks(store, run),
        "streams": run.streams,
        "engine": engine(store),
        "waits": waits(store, run, timeline),
        "maps": Maps(events).latest(),
        "timeline": relatives.with_statuses(store, shown),
        "span_count": len(timeline),
        "unread": [] if unread is None else _unread(store, run.id, unread, whole),
        "unread_count": 0 if unread is None else len(unread),
    }


def forks(store: Store, run: RunRow) -> list[shapes.RunSummary]:
    """The run's forks, newest first."""
    ids = [run.forked_to, *reversed(run.earlier_forks)] if run.forked_to else []
    return [summary(fork) for id in ids for fork in store.rows(RunRow, "id = ?", id)]


def _unread(store: Store, run_id: str, unread: Unread, whole: bool) -> list[shapes.Message]:
    return [
        {"name": each.name, "sent_at": each.at, "value": _value(store, run_id, each.value, whole)}
        for each in islice(unread.messages(partial(get_blob, store)), None if whole else UNREAD_SHOWN)
    ]


def damaged(store: Store, run_id: str) -> shapes.DamagedRun:
    """A timeline needs a whole log, so of a damaged one this lists the events that can be read."""
    run = queries.get_run(store, run_id)
    entries = queries.entries_between(store, run_id, run.base, run.length)
    return {
        **outcome(store, run, whole=False),
        "attributes": queries.attributes(store, run_id),
        "damaged_entries": [seq for seq in range(run.base, run.length) if entries.get(seq) is None],
        "events": [readable(event) for events in entries.values() for event in events or ()],
    }


def waits(store: Store, run: RunRow, timeline: Timeline) -> list[shapes.Wait]:
    """What stands between the run and its end. Each has a `kind`, and a `text` that says it in words.

    The kinds are `stalled`, `engine`, `queue`, `backlog`, `crashes`, `suspension`, `hook`, `timer`, `retry`,
    `resources`, `step` and `run`.
    """
    if run.outcome:
        return []
    found = list(_obstacles(store, run))
    for row in queries.open_suspensions(store, run.id):
        found.append(cast(shapes.Wait, {"kind": "suspension", "text": "an answer", **_suspension(row)}))
    found += filter(None, (_open_span(run, span) for span in timeline.open.values()))
    return found


def _obstacles(store: Store, run: RunRow) -> Iterator[shapes.Wait]:
    if run.status == "stalled":
        yield {"kind": "stalled", "id": STALL, "text": f"a repair: {run.detail}"}
    if live_lease(store) is None:
        yield {"kind": "engine", "text": "an engine: none is running on this store"}
    elif run.status == "running" and not run.held:
        needs = run.options.resources
        wanted = f" with {json.dumps(needs)}" if needs else ""
        yield {"kind": "backlog", "text": f"a run actor{wanted}: none has taken it yet", "resources": needs}
    yield from queues.waits(store, run)
    if run.alone and run.status == "running":
        yield {"kind": "crashes", "text": "progress on an actor of its own, as it has lost its actor before"}


def _open_span(run: RunRow, span: shapes.Span) -> shapes.Wait | None:
    kind, name = span["kind"], span["name"]
    wait: shapes.Wait = {
        "kind": kind,
        "id": span["id"],
        "name": name,
        "since": span["started_at"],
        "text": "",
    }
    wakeable: shapes.Wait = {**wait, "id": wait_id(span["id"], run.base)}
    if kind == "hook":
        text = f"a message for the hook {name!r}"
        return {
            **wait,
            "text": text,
            "token": span["token"],
            "schema": span["schema"],
            "replies": span["replies"],
        }
    if kind == "timer" and run.status in PARKED and span["due"] == run.due_at:
        # Only the next timer is known to be kept: see `Timeline.settle_timers`.
        return {**wakeable, "text": f"the end of a {name}", "due": span["due"]}
    if kind == "step" and span["status"] == "retrying":
        text, error = f"try {span['attempts'] + 1} of the step {name}", span["tries"][-1]["error"]
        return {**wakeable, "kind": "retry", "text": text, "due": span["retry_at"], "error": error}
    if kind == "step" and (needs := span.get("unmet")):
        text = f"a node with {json.dumps(needs)} for the step {name}: the cluster has none"
        return {**wait, "kind": "resources", "text": text, "resources": needs}
    if kind == "step":
        errors = (each["error"] for each in reversed(span["tries"]))
        return {**wait, "text": f"the step {name}", "error": next(filter(None, errors), None)}
    if kind == "run":
        return {**wait, "text": f"the run {span['run_id']!r}", "run_id": span["run_id"]}
    return None


def _suspension(row: SuspensionRow) -> shapes.Question:
    wait = row.wait
    return {
        "run_id": row.run_id,
        "id": wait.suspension_id,
        "since": wait.at,
        "request": json.loads(wait.request),
        "schema": json.loads(wait.schema),
        "fingerprint": wait.fingerprint,
    }


def _value(store: Store, run_id: str, data: bytes, whole: bool) -> Any:
    if whole:
        return plain_value(blobs.expand(data, partial(get_value, store, run_id)))
    return plain_value(queries.small_value(store, run_id, data))


def routes(store: Store) -> list[shapes.CandidateHealth]:
    """The saved health of each route's candidates."""
    now = store.clock()
    saved = cast(dict[str, dict[str, shapes.SavedHealth]], all_routes(store))
    return [
        {"route": route, "key": key, "state": _health_state(health, now), **health}
        for route, keys in saved.items()
        for key, health in keys.items()
    ]


def _health_state(health: shapes.SavedHealth, now: float) -> shapes.CircuitState:
    if (health["open_until"] or 0) > now:
        return "open"
    if (health["cooldown_until"] or 0) > now:
        return "cooling"
    return "half-open" if health["open_until"] else "failing" if health["streak"] else "healthy"
