"""A run's streams as server-sent events, or a batch at a time."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any, Literal

from fastapi import APIRouter, Header, Query, Request
from fastapi.responses import StreamingResponse
from pydantic import Field

from forerun.checks import check_name
from forerun.client.operations import ClientCall
from forerun.client.runs import Run, get_run
from forerun.client.streams import Chunk, Cursor, Retraction
from forerun.errors import ForerunError, RunStalled, WaitTimeout
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.values import encode
from forerun.web.pages import ChunkPage
from forerun.web.parameters import RunId, segment
from forerun.web.replies import JsonReply

router = APIRouter(prefix="/api", tags=["reading"])
_QUIET_SECONDS = 2.0  # This is also how long an open stream can delay the server's exit.
_LAST_INDEX = 2**31 - 2


class _Events(StreamingResponse):
    media_type = "text/event-stream"


@router.get("/runs/{run}/streams/{name}", response_class=_Events)
async def follow_stream(
    request: Request,
    run_id: RunId,
    name: str,
    start: Annotated[int, Field(ge=0, le=_LAST_INDEX)] | Literal["now"] = 0,
    last_event_id: Annotated[int | None, Header(ge=-1, le=_LAST_INDEX)] = None,
) -> _Events:
    """A message for each chunk, whose id is its index, and a `retraction` for chunks that became void.

    The last event is `end`, or else `error`.
    """
    run, name = await get_run.aio(run_id), check_name(segment(name), "a stream's name")
    start = start if last_event_id is None else last_event_id + 1
    stream = await run.stream.aio(name, start, _QUIET_SECONDS)
    # An id with no data tells the client where to resume, should it be cut off before the first chunk.
    opening = f"id: {stream.start - 1}\n\n" if start == "now" else ""
    events = _events(run, opening, Cursor(stream.with_retractions()), request.app.state.stopping)
    return _Events(events, headers={"X-Accel-Buffering": "no"})


@router.get("/runs/{run}/chunks/{name}", response_model=ChunkPage)
def read_chunks(
    run_id: RunId, name: str, start: Annotated[int, Query(ge=0, le=_LAST_INDEX)] = 0
) -> JsonReply:
    """Some of a stream's `chunks`, from `start` on. It doesn't wait, so it holds no connection open."""
    items = ClientCall(Cursor(get_run(run_id).stream(segment(name), start).with_retractions()).fetch)()
    chunks = [_chunk_view(each) for each in items if isinstance(each, Chunk)]
    abandoned = [each.execution for each in items if isinstance(each, Retraction)]
    return JsonReply({"chunks": chunks, "abandoned": abandoned})


async def _events(
    run: Run[Any], opening: str, cursor: Cursor, stopping: Callable[[], bool]
) -> AsyncIterator[str]:
    yield opening
    while not stopping():
        try:
            if items := await cursor.read.aio():
                yield "".join(map(_item, items))
                continue
            yield _event("event: end", {"status": await run.status.aio()})
        except WaitTimeout:
            yield ":\n\n"  # An empty comment keeps proxies from closing the connection.
            continue
        except RunStalled:
            yield _event("event: end", {"status": "stalled"})
        except ForerunError as error:
            yield _event("event: error", {"error": str(error)})
        return


def _item(item: Chunk | Retraction) -> str:
    if isinstance(item, Retraction):
        return _event("event: retraction", vars(item))
    return _event(f"id: {item.index}", _chunk_view(item))


def _chunk_view(chunk: Chunk) -> dict[str, Any]:
    return {**vars(chunk), "value": to_json(encode(chunk.value))}


def _event(head: str, data: object) -> str:
    return f"{head}\ndata: {json.dumps(data)}\n\n"
