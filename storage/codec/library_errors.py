"""The parts of well-known libraries' exceptions that handlers read, but that aren't storable values."""

import sys
from collections.abc import Callable
from contextlib import suppress
from typing import Any
from urllib.parse import urlsplit

from forerun.storage.codec.classes import find

_HTTP_LIBRARIES = ("httpx", "httpx2", "requests")
_MAX_BODY = 32 * 1024
_MAX_VALIDATION_ERRORS = 200
# Cookies are credentials, and the stored body is already decoded.
_DROPPED_HEADERS = ("set-cookie", "content-encoding", "content-length", "transfer-encoding")


def is_validation_error(cls: type) -> bool:
    """Recognises pydantic's `ValidationError` without importing pydantic."""
    return cls.__name__ == "ValidationError" and cls.__module__.startswith("pydantic_core")


def dump_validation(error: Any, keep: Callable[[Any], Any], has_room: Callable[[], bool]) -> list[Any]:
    """Takes a `ValidationError` apart. `keep` makes each part storable, until `has_room` says to stop."""
    hidden = "input_value=" not in str(error)
    lines = []
    for line in error.errors(include_url=False)[:_MAX_VALIDATION_ERRORS]:
        context = {name: keep(value) for name, value in line.get("ctx", {}).items()}
        given = None if hidden else keep(line["input"])
        lines.append([keep(line["type"]), keep(line["loc"]), keep(line["msg"]), given, context])
        if not has_room():
            break
    return [error.title, hidden, lines]


def load_validation(stored: list[Any]) -> BaseException:
    """The reverse of `dump_validation`."""
    from pydantic_core import PydanticCustomError, PydanticKnownError, ValidationError

    title, hidden, lines = stored
    details: list[Any] = []
    for kind, location, message, given, context in lines:
        detail = {
            "type": PydanticCustomError(kind, message, context or None),
            "loc": location,
            "input": given,
        }
        with suppress(KeyError, TypeError):  # Only pydantic's own kinds of error are known.
            if PydanticKnownError(kind, context or None).message() == message:
                detail |= {"type": kind, "ctx": context} if context else {"type": kind}
        details.append(detail)
    return ValidationError.from_exception_data(title, details, hide_input=hidden)


def dump_http(value: Any) -> list[Any] | None:
    """A request as its method and bare address, or a response as its status, headers and body."""
    library, name = type(value).__module__.partition(".")[0], type(value).__name__
    if library not in _HTTP_LIBRARIES:
        return None
    if name in ("Request", "PreparedRequest"):
        url = urlsplit(str(value.url))
        bare = url._replace(netloc=url.netloc.rpartition("@")[2], query="", fragment="").geturl()
        return [library, "Request", value.method, bare]
    if name != "Response":
        return None
    request = None
    with suppress(RuntimeError):  # httpx raises this for a response that has no request.
        request = dump_http(value.request)
    headers = [[key, text] for key, text in value.headers.items() if key.lower() not in _DROPPED_HEADERS]
    body = vars(value).get("_content") or b""  # Asking for `content` could read from the network.
    return [library, "Response", value.status_code, headers, body[:_MAX_BODY], request]


def load_http(stored: list[Any], importing: bool) -> Any:
    """The reverse of `dump_http`. None if the HTTP library's class can't be found."""
    library, name, *parts = stored
    known = library in _HTTP_LIBRARIES and name in ("Request", "Response")
    cls = find(library, name, importing) if known else None
    if cls is None:
        return None
    if name == "Request":
        return cls(*parts)
    status, headers, body, request = parts
    request = request and load_http(request, importing)
    if library != "requests":
        raw_headers = [(key.encode(), text.encode()) for key, text in headers]
        return cls(status, headers=raw_headers, content=body, request=request)
    response = cls()
    response.headers.update(headers)
    vars(response).update(status_code=status, _content=body, request=request, url=request and request.url)
    return response


def without_live_call(error: BaseException) -> BaseException:
    """A blocking gRPC error is also its call, and keeps its status in that call's state, beside a lock.

    It is stored as gRPC's asyncio error, which is an `RpcError` too and keeps its status in plain fields.
    """
    call: Any = error
    if type(error).__module__ != "grpc._channel" or not hasattr(call, "_state"):
        return error
    plain: BaseException = sys.modules["grpc"].aio.AioRpcError(
        call.code(), None, None, call.details(), call.debug_error_string()
    )
    return plain
