"""The requests that read the store. They need no engine."""

import hashlib
import time
from typing import Annotated

from fastapi import APIRouter, Header, Query, Response

from forerun.checks import check_name
from forerun.client.setup import current
from forerun.storage.admin import browse, queries
from forerun.storage.log.store import Store
from forerun.views import relatives, reports, shapes, suspensions
from forerun.views.export import export, large_value
from forerun.web import pages
from forerun.web.parameters import Filters, Limit, RunId, segment
from forerun.web.replies import JsonReply

router = APIRouter(prefix="/api", tags=["reading"])


@router.get("/engine", response_model=pages.EngineState)
def engine() -> JsonReply:
    """The live `engine`, or null, and the server's time as `now`."""
    return JsonReply({"engine": current().access.call(reports.engine), "now": time.time()})


@router.get("/runs", response_model=pages.RunPage)
def list_runs(
    filters: Filters,
    limit: Limit = 50,
    before: Annotated[str | None, Query(description="The previous page's `next`.")] = None,
) -> JsonReply:
    """`runs`, newest first. `next` is null on the last page."""
    runs = current().access.call(reports.search, limit=limit + 1, before=before, **filters)
    return JsonReply({"runs": runs[:limit], "next": runs[limit - 1]["id"] if runs[limit:] else None})


@router.get("/counts", response_model=pages.RunCounts)
def count_runs(filters: Filters) -> JsonReply:
    """The `counts` of the matching runs, with an entry for every status."""
    return JsonReply({"counts": current().access.call(reports.counts, **filters)})


@router.get("/runs/{run}/info", response_model=shapes.RunSummary)
def run_info(run_id: RunId) -> JsonReply:
    """Its workflow, version, parent, status and times. This reads none of its log."""
    return JsonReply(reports.summary(current().access.call(queries.get_run, run_id)))


@router.get(
    "/runs/{run}",
    response_model=shapes.RunDetail,
    responses={304: {"description": "Nothing has changed since that ETag."}},
)
def show_run(
    run_id: RunId,
    spans: Annotated[int, Query(ge=0, description="How many of the timeline's last spans to give.")] = 200,
    whole: Annotated[bool, Query(description="Includes large arguments and results.")] = False,
    if_none_match: Annotated[str | None, Header()] = None,
) -> Response:
    """Its status, result or error, `waits` and `timeline`."""
    access = current().access
    headers = {"ETag": access.call(_version, run_id, spans, whole)}
    if if_none_match == headers["ETag"]:
        return Response(status_code=304, headers=headers)
    return JsonReply(access.call(reports.detail, run_id, spans, whole), headers=headers)


def _version(store: Store, run_id: str, *options: object) -> str:
    """Changes whenever the detail does, and reads none of the log."""
    run = queries.get_run(store, run_id)
    children = reports.search(store, parent=run_id, limit=reports.CHILDREN_SHOWN) if run.has_children else []
    family = children, relatives.child_statuses(store, run), reports.forks(store, run)
    state = run, queries.attributes(store, run_id), family, reports.engine(store), options
    return f'"{hashlib.blake2b(ascii(state).encode(), digest_size=16).hexdigest()}"'


@router.get("/runs/{run}/history", response_model=shapes.History)
def history(run_id: RunId) -> JsonReply:
    """Its log, as `forerun history --json` prints it."""
    return JsonReply(current().access.call(export, run_id))


@router.get("/runs/{run}/values/{key}")
def show_value(run_id: RunId, key: str) -> JsonReply:
    """The value that its log's `{"large_value": key}` stands for."""
    return JsonReply(current().access.call(large_value, run_id, key))


@router.get("/runs/{run}/suspensions/{suspension}", response_model=shapes.SuspensionState)
def show_suspension(run_id: RunId, suspension: str) -> JsonReply:
    """Whether it is still open, and which `answer` it took."""
    id = check_name(segment(suspension), "a suspension's id")
    return JsonReply(current().access.call(suspensions.state, run_id, id))


@router.get("/inbox", response_model=pages.InboxPage)
def inbox(limit: Limit = 50, after: Annotated[int, Query(ge=0, lt=2**63)] = 0) -> JsonReply:
    """Every run's open `suspensions`, oldest first. Give `next` as `after` for the next page."""
    found = current().access.call(reports.inbox, limit + 1, after)
    total = current().access.call(browse.count_inbox)
    last = found[limit - 1]["cursor"] if found[limit:] else None
    return JsonReply({"suspensions": found[:limit], "next": last, "total": total})


@router.get("/routes", response_model=pages.RouteHealth)
def route_health() -> JsonReply:
    """The health of each route's `candidates`."""
    return JsonReply({"candidates": current().access.call(reports.routes)})
