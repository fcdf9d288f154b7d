"""Lists, pauses and resumes queues."""

from typing import Annotated

from fastapi import APIRouter, Query

from forerun.client.queues import Queue
from forerun.client.setup import current
from forerun.views import queues, shapes
from forerun.web import pages
from forerun.web.parameters import Limit, segment
from forerun.web.replies import JsonReply

router = APIRouter(prefix="/api/queues", tags=["queues"])


@router.get("", response_model=pages.QueuePage)
def list_queues(
    limit: Limit = 50, after: Annotated[str | None, Query(description="The previous page's `next`.")] = None
) -> JsonReply:
    """`queues`, by name. `next` is null on the last page."""
    found = current().access.call(queues.listing, limit + 1, after)
    return JsonReply({"queues": found[:limit], "next": found[limit - 1]["name"] if found[limit:] else None})


@router.post("/{name}/pause", response_model=shapes.QueueState)
def pause_queue(name: str) -> JsonReply:
    """It admits nothing until it is resumed. What is under way goes on."""
    (queue := _existing(name)).pause()
    return JsonReply(current().access.call(queues.state, queue.name))


@router.post("/{name}/resume", response_model=shapes.QueueState)
def resume_queue(name: str) -> JsonReply:
    """It admits again, within its limits."""
    (queue := _existing(name)).resume()
    return JsonReply(current().access.call(queues.state, queue.name))


def _existing(name: str) -> Queue:
    """A typing error must not pass for a pause."""
    return Queue(current().access.call(queues.state, segment(name))["name"])
