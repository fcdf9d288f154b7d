"""Listing and counting runs."""

import sys
from collections.abc import Mapping
from datetime import datetime, timedelta
from typing import Any

from forerun import checks
from forerun.client.operations import Operation, call_store, function, list_from_store, outside_workflow
from forerun.client.runs import Run
from forerun.client.setup import check_count, mode_for
from forerun.errors import InvalidInput, NotFound
from forerun.storage.admin import browse, census
from forerun.storage.admin.search import STATUSES, Search
from forerun.storage.model.rows import Status
from forerun.workflows.define.definition import Definition, under_decorators

Moment = datetime | float  # A number is seconds since the epoch, as in `RunInfo`.


@function
def list_runs(
    status: Status | None = None,
    workflow: Any = None,
    attributes: Mapping[str, str] | None = None,
    limit: int | None = 100,
    before: str | None = None,
    *,
    since: Moment | None = None,
    until: Moment | None = None,
    version: str | None = None,
    parent: Run[Any] | str | None = None,
) -> Operation[list[Run[Any]]]:
    """Newest first. `workflow` is a workflow or its name, and `before` the previous page's last id.

    With `since` and `until`, a run was started at or after the one, and before the other.
    """
    search = _search(status, workflow, attributes, since, until, version, parent)
    check_count(limit := 2**31 - 1 if limit is None else limit, "limit", least=0)
    before = None if before is None else checks.check_name(before, "before, a run's id,")
    client = outside_workflow(mode_for())
    rows = yield from list_from_store(client, browse.newest, search, limit, before)
    return [Run(row.id, client.address) for row in rows]


@function
def count_runs(
    status: Status | None = None,
    workflow: Any = None,
    attributes: Mapping[str, str] | None = None,
    *,
    since: Moment | None = None,
    until: Moment | None = None,
    version: str | None = None,
    parent: Run[Any] | str | None = None,
) -> Operation[dict[Status, int]]:
    """How many of the runs that `list_runs` would find have each status. Every status has an entry."""
    search = _search(status, workflow, attributes, since, until, version, parent)
    try:
        return (yield from call_store(mode_for(), census.runs_by_status, search))
    except NotFound:  # There is no store yet.
        return dict.fromkeys(STATUSES, 0)


def _search(
    status: Status | None,
    workflow: Any,
    attributes: Mapping[str, str] | None,
    since: Moment | None,
    until: Moment | None,
    version: str | None,
    parent: Run[Any] | str | None,
) -> Search:
    if not isinstance(under_decorators(workflow), str | Definition | None):
        raise InvalidInput(f"workflow must be a workflow or its name: got {workflow!r}")
    return Search(
        status,
        getattr(under_decorators(workflow), "references", workflow),
        attributes,
        parent.id if isinstance(parent, Run) else parent,
        version,
        _timestamp(since, "since"),
        _timestamp(until, "until"),
    ).checked()


def _timestamp(moment: Moment | None, what: str) -> float | None:
    if moment is None:
        return None
    if isinstance(moment, datetime):
        return moment.timestamp()
    if (
        isinstance(moment, bool)
        or not isinstance(moment, int | float)
        or not abs(moment) <= sys.float_info.max
    ):
        advice = ". Subtract it from datetime.now()" if isinstance(moment, timedelta) else ""
        raise InvalidInput(f"{what} must be a datetime or seconds since the epoch: got {moment!r}{advice}")
    return moment
