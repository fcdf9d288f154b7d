"""JSON replies, and the status code of each error."""

import json
from typing import Any

from fastapi import Request, Response
from fastapi.exceptions import RequestValidationError
from pydantic import BaseModel, Field
from starlette.exceptions import HTTPException

from forerun import errors
from forerun.views.shapes import Fault
from forerun.views.suspensions import faults_view

_STATUSES: tuple[tuple[type[Exception], int], ...] = (
    (errors.NotFound, 404),
    (errors.InvalidInput, 422),
    (errors.WaitTimeout, 504),
    (errors.StoreError, 503),
    (errors.EngineError, 503),
)


class Problem(BaseModel):
    error: str
    faults: list[Fault] = Field(description="Where a value fails its schema.")


class JsonReply(Response):
    media_type = "application/json"

    def render(self, content: Any) -> bytes:
        # The JSON is ASCII, since text may hold lone surrogates.
        return json.dumps(content, separators=(",", ":")).encode()


def problem(status: int, message: str, faults: list[Fault] | None = None) -> JsonReply:
    headers = {"WWW-Authenticate": "Bearer"} if status == 401 else None
    return JsonReply({"error": message, "faults": faults or []}, status, headers)


async def explain(request: Request, error: Exception) -> JsonReply:
    if isinstance(error, HTTPException):
        reply = problem(error.status_code, error.detail)
        reply.headers.update(error.headers or {})
        return reply
    if isinstance(error, RequestValidationError):
        return problem(422, "; ".join(f"{each['loc'][-1]}: {each['msg']}" for each in error.errors()))
    message = str(error)
    if isinstance(error, errors.AnswerRefused | errors.InvalidInput) and error.faults:
        return problem(422, message, faults_view(error.faults))
    return problem(next((status for kind, status in _STATUSES if isinstance(error, kind)), 409), message)
