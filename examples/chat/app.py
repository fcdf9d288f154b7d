"""A chat service that streams tokens, calls tools, waits for approvals and fails over between two providers.

The web workers keep nothing, so any of them serves any request. The conversations run in the engine:

    export PRIMARY_URL=http://127.0.0.1:11434/v1 PRIMARY_MODEL=llama3.2
    export BACKUP_URL=https://api.openai.com/v1 BACKUP_MODEL=gpt-4o-mini BACKUP_API_KEY=$OPENAI_API_KEY
    forerun up &
    uvicorn --app-dir examples chat.app:app --workers 2 &

    curl -X PUT localhost:8000/chats/ann
    curl -N localhost:8000/chats/ann/tokens &
    curl localhost:8000/chats/ann/messages --json '{"text": "Please refund order A-17."}' &
    curl localhost:8000/chats/ann/approval
    curl localhost:8000/chats/ann/approval/ITS_ID --json '{"approved": true}'

It needs `forerun[web,pydantic-ai]` and `openai`. It has no accounts, so add your own before you expose it.
"""

import json
from collections.abc import AsyncIterator
from contextlib import asynccontextmanager
from typing import Annotated, Any

from fastapi import Body, Depends, FastAPI, Header, Request
from fastapi.responses import JSONResponse, StreamingResponse

import forerun as fr
from chat.support import Turn, chat

LONG_POLL_SECONDS = 30
STATUSES = {fr.NotFound: 404, fr.AnswerRefused: 409, fr.RunEnded: 410, fr.InvalidInput: 422}


@asynccontextmanager
async def lifespan(app: FastAPI) -> AsyncIterator[None]:
    fr.init(start_engine=False)  # While the engine is down, messages and approvals wait in the store.
    yield
    fr.shutdown()


app = FastAPI(lifespan=lifespan)


@app.exception_handler(fr.ForerunError)
async def refuse(request: Request, error: fr.ForerunError) -> JSONResponse:
    status = next((status for kind, status in STATUSES.items() if isinstance(error, kind)), 503)
    return JSONResponse({"detail": str(error)}, status)


async def find(id: str) -> fr.Run[None]:
    return await chat.get.aio(id)


Chat = Annotated[fr.Run[None], Depends(find)]


@app.put("/chats/{id}", status_code=204)
async def open_chat(id: str) -> None:
    await chat.options(id=id).start.aio()


@app.get("/chats/{id}")
async def transcript(run: Chat) -> list[Turn]:
    return await run.state.aio() or []


@app.post("/chats/{id}/messages")
async def say(
    run: Chat, text: Annotated[str, Body(embed=True)], idempotency_key: Annotated[str | None, Header()] = None
) -> dict[str, str]:
    """A message that is sent again under its `Idempotency-Key` is read once, and gets the same answer."""
    return {"answer": await run.call.aio("say", text, key=idempotency_key)}


@app.get("/chats/{id}/tokens")
async def tokens(run: Chat, last_event_id: Annotated[int | None, Header()] = None) -> StreamingResponse:
    """Server-sent events, from now on. A `retraction` voids the tokens of a model call that broke off."""
    stream = await run.stream.aio("tokens", start="now" if last_event_id is None else last_event_id + 1)

    async def events() -> AsyncIterator[str]:
        async for item in stream.with_retractions():
            if isinstance(item, fr.Retraction):
                yield f"event: retraction\ndata: {json.dumps({'call': item.execution})}\n\n"
            elif not item.abandoned:
                token = {"call": item.execution, "text": item.value}
                yield f"id: {item.index}\ndata: {json.dumps(token)}\n\n"

    return StreamingResponse(events(), media_type="text/event-stream")


@app.get("/chats/{id}/approval")
async def next_approval(run: Chat) -> dict[str, Any] | None:
    """Waits for a tool call that needs approval. It gives null if none comes for a while."""
    try:
        wait = await run.next_suspension.aio(timeout=LONG_POLL_SECONDS)
    except fr.WaitTimeout:
        return None
    return {"id": wait.id, "tool": wait.request["tool"], "arguments": wait.request["arguments"]}


@app.post("/chats/{id}/approval/{approval}", status_code=204)
async def decide(run: Chat, approval: str, approved: Annotated[bool, Body(embed=True, strict=True)]) -> None:
    await run.answer.aio(approval, approved)
