"""A run's streams as server-sent events."""

import json
from collections.abc import AsyncIterator, Callable
from typing import Annotated, Any

from fastapi import APIRouter, Header, Query, Request
from fastapi.responses import StreamingResponse

from forerun.checks import check_name
from forerun.client.runs import Run, get_run
from forerun.errors import ForerunError, RunStalled, WaitTimeout
from forerun.storage.codec.json_view import to_json
from forerun.storage.codec.values import encode
from forerun.web.parameters import RunId, segment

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
    start: Annotated[int, Query(ge=0, le=_LAST_INDEX)] = 0,
    last_event_id: Annotated[int | None, Header(ge=0, le=_LAST_INDEX)] = None,
) -> _Events:
    """A message for each chunk, whose id is its index. The last event is `end`, or else `error`."""
    run, name = await get_run.aio(run_id), check_name(segment(name), "a stream's name")
    start = start if last_event_id is None else last_event_id + 1
    events = _events(run, name, start, request.app.state.stopping)
    return _Events(events, headers={"X-Accel-Buffering": "no"})


async def _events(run: Run[Any], name: str, index: int, stopping: Callable[[], bool]) -> AsyncIterator[str]:
    while not stopping():
        try:
            async for chunk in run.stream(name, index, _QUIET_SECONDS):
                if stopping():
                    return
                yield _event(f"id: {chunk.index}", {**vars(chunk), "value": to_json(encode(chunk.value))})
                index = chunk.index + 1
            yield _event("event: end", {"status": await run.status.aio()})
        except WaitTimeout:
            yield ":\n\n"  # An empty comment keeps proxies from closing the connection.
            continue
        except RunStalled:
            yield _event("event: end", {"status": "stalled"})
        except ForerunError as error:
            yield _event("event: error", {"error": str(error)})
        return


def _event(head: str, data: object) -> str:
    return f"{head}\ndata: {json.dumps(data)}\n\n"
