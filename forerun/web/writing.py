"""The requests that write. Each replies once its write is stored, whether or not an engine is live."""

import asyncio

from fastapi import APIRouter

from forerun.checks import check_name
from forerun.client import repair, runs, waking
from forerun.client.operations import ClientCall
from forerun.client.runs import Run
from forerun.client.sending import Verdict
from forerun.client.setup import current
from forerun.errors import NotFound, RunEnded
from forerun.storage.admin import queries
from forerun.storage.codec import blobs
from forerun.storage.codec.values import encode
from forerun.storage.log import commands
from forerun.storage.log.store import Store
from forerun.storage.model.requests import Send
from forerun.views import reports
from forerun.views.shapes import RunSummary
from forerun.web.pages import Stored
from forerun.web.parameters import JSON_BODY, AnswerPayload, Key, Payload, Recipient, RunId, segment
from forerun.web.replies import JsonReply

router = APIRouter(tags=["writing"])


@router.post("/hooks/{token}", status_code=202, response_model=Stored, openapi_extra=JSON_BODY)
async def send_to_token(token: str, value: Payload, key: Key = None) -> JsonReply:
    """A webhook. A generated token is enough by itself. A chosen one needs the server's token too."""
    token = check_name(segment(token), "a hook's token")
    # A large value is stored ahead of its message. Nobody may fill the store by making tokens up.
    if len(encode(value)) > blobs.INLINE_BYTES:
        await asyncio.to_thread(current().access.call, _check_token, Send("", "", token, b"", key or ""))
    return _stored(await runs.send.aio(token, value, key))


def _check_token(store: Store, send: Send) -> None:
    if not store.transact(lambda tx: bool(tx.tokens.get(send.token)) or commands.is_repeat(tx, send)):
        raise NotFound("no open hook has that token")


@router.post("/api/runs/{run}/hooks/{name}", status_code=202, response_model=Stored, openapi_extra=JSON_BODY)
async def send(recipient: Recipient, name: str, value: Payload, key: Key = None) -> JsonReply:
    """Sends to the run's hook of that name. It is kept even if the hook doesn't exist yet."""
    return _stored(await recipient.send.aio(segment(name), value, key))


@router.post(
    "/api/runs/{run}/suspensions/{suspension}",
    status_code=202,
    response_model=Stored,
    openapi_extra=JSON_BODY,
)
async def answer(run_id: RunId, suspension: str, value: AnswerPayload) -> JsonReply:
    """Answers a suspension. The same answer again succeeds and changes nothing."""
    return _stored(await Run(run_id).answer.aio(segment(suspension), value))


@router.post("/api/runs/{run}/wake", status_code=202, response_model=Stored)
async def wake(run_id: RunId, only: str | None = None, key: Key = None) -> JsonReply:
    """Ends its sleeps and retry delays now, or `only` the wait with that id. A stalled run is tried again."""
    await _unfinished(run_id)
    await ClientCall(waking.wake).aio(current(), run_id, only, key)
    return _stored()


@router.post("/api/runs/{run}/cancel", status_code=202, response_model=Stored)
async def cancel(run_id: RunId) -> JsonReply:
    """Raises `CancelledError` in the workflow. Its clean-up steps still run."""
    await (await _unfinished(run_id)).cancel.aio()
    return _stored()


@router.post("/api/runs/{run}/kill", status_code=202, response_model=Stored)
async def kill(run_id: RunId) -> JsonReply:
    """Ends it at once, with no clean-up."""
    await (await _unfinished(run_id)).kill.aio()
    return _stored()


@router.post("/api/runs/{run}/delete", response_model=Stored)
async def delete(run_id: RunId) -> JsonReply:
    """Erases an ended run and its descendants for good."""
    await Run[object](run_id).delete.aio()
    return JsonReply({"stored": True})


@router.post("/api/runs/{run}/retry", status_code=202, response_model=Stored)
async def retry(run_id: RunId, force: bool = False, key: Key = None) -> JsonReply:
    """A failed or cancelled run goes on in place. 409 if completed steps followed from the failure."""
    await ClientCall(repair.retry).aio(current(), run_id, force, key)
    return _stored()


@router.post("/api/runs/{run}/fork", status_code=201, response_model=RunSummary)
async def fork(
    run_id: RunId, from_step: str | None = None, force: bool = False, key: Key = None
) -> JsonReply:
    """Makes a new run that goes on from that step. With none, it keeps and refuses what a retry does."""
    id = await ClientCall(repair.fork_once).aio(current(), run_id, from_step, force, key)
    row = await asyncio.to_thread(current().access.call, queries.get_run, id)
    return JsonReply(reports.summary(row), 201)


async def _unfinished(run_id: str) -> Run[object]:
    run = Run[object](run_id)
    if (status := await run.status.aio()) in reports.ENDED:
        raise RunEnded(f"the run {run_id!r} has ended: it is {status}")
    return run


def _stored(verdict: Verdict = "accepted") -> JsonReply:
    return JsonReply({"stored": True, "pending": True} if verdict == "pending" else {"stored": True}, 202)
