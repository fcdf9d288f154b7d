"""What a run's view says of other runs: its children, and those that made it fail."""

from collections.abc import Sequence

from forerun.storage.admin import census, queries
from forerun.storage.admin.search import Search
from forerun.storage.log.store import Store
from forerun.storage.model import events as ev
from forerun.storage.model.rows import RunRow
from forerun.storage.model.stretches import in_force
from forerun.views.shapes import Span
from forerun.views.timeline import error_view

_CAUSES_SHOWN = 10


def child_statuses(store: Store, run: RunRow) -> dict[str, int]:
    """How many of its children have each status that any has."""
    counts = census.runs_by_status(store, Search(parent=run.id)) if run.has_children else {}
    return {status: count for status, count in counts.items() if count}


def with_statuses(store: Store, spans: list[Span]) -> list[Span]:
    """A log says how a child ended only if the code waited for that. The others' rows have to say it."""
    unknown = [
        span for span in spans if span["kind"] == "run" and span["status"] in ("started", "left", "open")
    ]
    runs = {run.id: run for run in store.rows_by_id(RunRow, (span["run_id"] for span in unknown))}
    for span in unknown:
        if (run := runs.get(span["run_id"])) and run.outcome:
            span["status"], span["ended_at"] = run.status, run.ended_at
            span["error"] = error_view(run.outcome.failure)
        elif run and run.status == "stalled":
            span["status"] = run.status
    return spans


def causes(store: Store, events: Sequence[ev.AnyEvent]) -> list[RunRow]:
    """The run whose failure made this log's run fail, then the one that made that one fail, and so on."""
    chain: dict[str, RunRow] = {}
    while len(chain) < _CAUSES_SHOWN and (run := next(store.rows_by_id(RunRow, _blamed(events)), None)):
        if chain.setdefault(run.id, run) is not run or run.status != "failed" or not run.has_children:
            break
        entries = queries.entries_between(store, run.id, run.base, run.length)  # Damage ends only the chain.
        events = [event for _, entry in sorted(entries.items()) for event in entry or ()]
    return list(chain.values())


def _blamed(events: Sequence[ev.AnyEvent]) -> list[str]:
    """The id of the first run that the log's failure is traced to, if there is one."""
    if not any(isinstance(event, ev.Failed) for event in events):
        return []
    live = in_force(events)
    marks = {
        mark for each in live if isinstance(each, ev.Failed) and each.blame for mark in each.blame.causes
    }
    asked = {each.position: each.request.run_id for each in live if isinstance(each, ev.Requested)}
    replies = [each for each in live if isinstance(each, ev.Replied) and (each.position, each.at) in marks]
    # The runs that were cancelled on its account are marked too.
    replies.sort(key=lambda reply: reply.outcome.status != "failed")
    return [asked[each.position] for each in replies if each.outcome.status in ("failed", "cancelled")][:1]
