"""Calls, and a run's state."""

from typing import Annotated

from fastapi import APIRouter, Query

from forerun.client.runs import Run
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.values import encode
from forerun.web import pages
from forerun.web.parameters import JSON_BODY, Key, Payload, Recipient, RunId, segment
from forerun.web.replies import JsonReply, Problem

router = APIRouter(prefix="/api")


@router.post(
    "/runs/{run}/calls/{name}",
    tags=["writing"],
    response_model=pages.Reply,
    responses={504: {"model": Problem, "description": "No reply yet. Repeat it with the same key."}},
    openapi_extra=JSON_BODY,
)
async def call(
    recipient: Recipient,
    name: str,
    value: Payload,
    key: Key = None,
    timeout: Annotated[float, Query(gt=0, le=3600, description="How many seconds to wait.")] = 60,
) -> JsonReply:
    """Sends to a hook that has a reply type, and gives its `reply`. 409 if none will come."""
    return JsonReply({"reply": to_json(encode(await recipient.call.aio(segment(name), value, key, timeout)))})


@router.get("/runs/{run}/state", tags=["reading"], response_model=pages.State)
def state(run_id: RunId) -> JsonReply:
    """The latest committed `state` that the run has set, or null."""
    return JsonReply({"state": to_json(encode(Run[object](run_id).state()))})
