"""What handlers take from a request."""

from collections.abc import Callable
from typing import Annotated, Any
from urllib.parse import unquote

from fastapi import Depends, Header, HTTPException, Path, Query, Request
from starlette.requests import ClientDisconnect

from forerun.checks import check_name
from forerun.client.runs import Run
from forerun.client.workflow import Workflow
from forerun.errors import InvalidInput, NotFound
from forerun.inputs import in_a_message, parse_json, read_pairs, read_time, with_all_digits
from forerun.storage.admin.search import STATUSES

_TIME = "ISO 8601, seconds since the epoch, or a duration ago such as `2h`."
# For OpenAPI, as `Payload` reads the body itself.
JSON_BODY = {"requestBody": {"description": "Any JSON.", "content": {"application/json": {"schema": {}}}}}


def segment(text: str) -> str:
    try:
        return unquote(text, errors="strict")
    except UnicodeDecodeError:
        raise InvalidInput("the path is not UTF-8") from None


async def _run_id(
    run: Annotated[str, Path(description="The run's id, percent-encoded.")],
    id: Annotated[str | None, Query(description="The id, if `run` is `-`. For `.` and `..`.")] = None,
) -> str:
    # A sender may add an `id` of its own to a URL, which must not turn the request to another run.
    return check_name(id if id and run == "-" else segment(run), "a run's id")


async def _recipient(
    request: Request,
    run_id: Annotated[str, Depends(_run_id)],
    start: Annotated[
        str | None,
        Query(description="A workflow of `serve --workflow`, to start if no run of that id is open."),
    ] = None,
) -> Run[Any] | Workflow[..., Any]:
    if start is None:
        return Run(run_id)
    workflows: dict[str, Workflow[..., Any]] = request.app.state.workflows
    if start not in workflows:
        known = ", ".join(workflows) or "none"
        raise NotFound(f"this server can't start {start!r}. It has {known}. See --workflow")
    return workflows[start].options(id=run_id)


async def _message(request: Request) -> Any:
    return await _json_body(request, in_a_message)


async def _answer(request: Request) -> Any:
    return await _json_body(request, with_all_digits)


async def _json_body(request: Request, number: Callable[[str], float]) -> Any:
    limit: int = request.app.state.max_body
    too_large = HTTPException(413, f"a body can have {limit:,} bytes. See --max-body")
    if int(request.headers.get("content-length", 0)) > limit:
        raise too_large
    body = bytearray()
    try:
        async for part in request.stream():
            body += part
            if len(body) > limit:
                raise too_large
        return parse_json(bytes(body), "the body", number) if body else None
    except (InvalidInput, ClientDisconnect) as error:
        raise HTTPException(400, str(error)) from None


async def _filters(
    q: Annotated[str | None, Query(description="An id's start, a workflow's name, or `name=value`.")] = None,
    status: Annotated[str | None, Query(description=", ".join(STATUSES))] = None,
    workflow: str | None = None,
    attribute: Annotated[list[str] | None, Query(description="`name=value`")] = None,
    parent: str | None = None,
    version: str | None = None,
    since: Annotated[str | None, Query(description=f"Started at or after this. {_TIME}")] = None,
    until: Annotated[str | None, Query(description=f"Started before this. {_TIME}")] = None,
) -> dict[str, Any]:
    times = {name: read_time(word) for name, word in (("since", since), ("until", until)) if word is not None}
    words = {"text": q, "status": status, "workflow": workflow, "parent": parent, "version": version}
    return {**words, **times, "attributes": read_pairs(attribute or ())}


Filters = Annotated[dict[str, Any], Depends(_filters)]
RunId = Annotated[str, Depends(_run_id)]
Recipient = Annotated[Run[Any] | Workflow[..., Any], Depends(_recipient)]
Payload = Annotated[Any, Depends(_message)]
AnswerPayload = Annotated[Any, Depends(_answer)]
Key = Annotated[
    str | None, Header(alias="Idempotency-Key", description="A request with a repeated key acts once.")
]
Limit = Annotated[int, Query(ge=1, le=1000)]
